"""Batched greedy searches. Tests hold each equal to a plain loop over one utterance."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from asrkit.limits import MAX_SYMBOLS_PER_STEP
from asrkit.nn.heads import OWN_PREDICTORS, Joint, Transducer
from asrkit.types import Hypothesis, Padded

FRAMES_AT_ONCE = 8  # most frames are blank, and one product over several costs little more


def among_tokens(scores: Tensor, blank: int) -> Tensor:
    """Log-probabilities without blank, whose share says only that the token's time is unsure."""
    return scores[..., :blank].log_softmax(-1)


def greedy_ctc(log_probs: Padded) -> list[Hypothesis]:
    """Take the best class of each frame, merge repeats and drop blanks."""
    blank = log_probs.values.shape[-1] - 1
    best, classes = log_probs.values.max(-1)  # (B, T)
    valid = log_probs.mask()
    previous = functional.pad(classes, (1, 0), value=blank)[:, :-1]
    emitted = valid & (classes != blank) & (classes != previous)
    frames = torch.arange(classes.shape[1]).expand_as(classes)
    sure = among_tokens(log_probs.values, blank).amax(-1)
    return collect(emitted, classes, frames, sure, best.masked_fill(~valid, 0.0).sum(1))


def greedy_transducer(transducer: Transducer, encoded: Padded) -> list[Hypothesis]:
    loop = LabelLoop(transducer, encoded.values)
    return loop.run(encoded, loop.seek, loop.predict_and_seek)


class LabelLoop:
    """Each round finds one more token for every utterance.

    Utterances skip their blanks at their own pace, so the predictor runs once a token of the
    longest transcript, not once a frame. The two steps have fixed shapes, write only to the
    buffers made here and never wait for the device, so a CUDA graph can replay them.
    """

    def __init__(self, transducer: Transducer, like: Tensor) -> None:
        """`like` has the buffers' device, and starts with their sizes (B, T)."""
        (batch, frames), device = like.shape[:2], like.device
        self.transducer, joint = transducer, transducer.joint

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.states = zeros(batch, frames, joint.project_encoder.out_features, dtype=torch.float32)
        self.rows = torch.arange(batch, device=device)[:, None]
        # Where a TDT goes next depends on each frame's own duration.
        self.ahead = torch.arange(1 if joint.durations else FRAMES_AT_ONCE, device=device)
        self.durations = torch.tensor(joint.durations, dtype=torch.int64, device=device)
        self.lengths, self.frame, self.on_frame, self.count, self.token = zeros(5, batch)
        self.score = zeros(batch, dtype=torch.float32)
        self.seeking = zeros(batch, dtype=torch.bool)
        self.flags = zeros(2, dtype=torch.bool)  # whether any is seeking; and any has frames left
        room = frames * MAX_SYMBOLS_PER_STEP + 1
        self.tokens, self.token_frames = zeros(2, batch, room)
        self.log_probs = zeros(batch, room, dtype=torch.float32)
        self.predicted, self.memory = self.first_step()

    def run(
        self, encoded: Padded, seek: Callable[[], None], predict_and_seek: Callable[[], None]
    ) -> list[Hypothesis]:
        """`encoded` may be smaller than the buffers."""
        batch, frames = encoded.values.shape[:2]
        self.states[:batch, :frames] = self.transducer.joint.project_encoder(encoded.values)
        for buffer in (self.lengths, self.frame, self.on_frame, self.count, self.score):
            buffer.zero_()
        self.lengths[:batch] = encoded.lengths
        self.remember(*self.first_step())
        is_seeking = has_frames = True
        while has_frames:
            (seek if is_seeking else predict_and_seek)()
            is_seeking, has_frames = self.flags.tolist()
        used = slice(batch), slice(int(self.count.max()))
        emitted = torch.arange(used[1].stop) < self.count[:batch, None].cpu()
        found = self.tokens[used], self.token_frames[used], self.log_probs[used]
        return collect(emitted, *found, self.score[:batch])

    def first_step(self) -> tuple[Tensor, Any]:
        # A copy, here and below, since a predictor may keep its input as its state.
        return self.transducer.step(self.token.fill_(self.transducer.joint.blank).clone())

    def remember(self, predicted: Tensor, memory: Any) -> None:
        self.predicted.copy_(predicted)
        if isinstance(self.transducer.predictor, OWN_PREDICTORS):
            torch._foreach_copy_(self.memory, memory)
        else:  # a user's own may hold anything, and gets no graph
            self.memory = memory
        torch.lt(self.frame, self.lengths, out=self.seeking)

    def predict_and_seek(self) -> None:
        self.remember(*self.transducer.step(self.token.clone(), self.memory))
        self.seek()

    def seek(self) -> None:
        """Those that are seeking look at their next frames, and stop at the first token."""
        joint, places = self.transducer.joint, self.frame[:, None] + self.ahead  # (B, W)
        states = self.states[self.rows, places.clamp(max=self.states.shape[1] - 1)]
        logits = joint(states, self.predicted[:, None])
        classes, jumps, arc_scores = best_arcs(joint, logits, self.durations)
        looked_at = self.seeking[:, None] & (places < self.lengths[:, None])
        blanks = ((looked_at & (classes != joint.blank)).cumsum(1) == 0).sum(1)
        self.score += arc_scores.where(looked_at & (self.ahead <= blanks[:, None]), 0.0).sum(1)

        found = blanks < len(self.ahead)
        stop = blanks.clamp(max=len(self.ahead) - 1)[:, None]
        token, jump = classes.gather(1, stop), jumps.gather(1, stop)[:, 0]
        self.frame += blanks * self.seeking
        slot = self.count[:, None]  # a row that has found nothing will write there again
        self.tokens.scatter_(1, slot, token)
        self.token_frames.scatter_(1, slot, self.frame[:, None])
        self.log_probs.scatter_(
            1, slot, among_tokens(logits[self.rows, stop], joint.blank).amax(-1)
        )
        self.count += found
        self.token.copy_(token[:, 0].where(found, self.token))

        on_frame = self.on_frame * (~self.seeking | (blanks == 0)) + found
        after_token, after_blank = (
            jump.maximum(on_frame == MAX_SYMBOLS_PER_STEP),
            jump.clamp(min=1) - 1,
        )
        jump = after_token.where(found, after_blank) * self.seeking
        self.frame += jump
        self.on_frame.copy_(on_frame * (jump == 0))
        has_frames = self.frame < self.lengths
        self.seeking &= has_frames & ~found
        self.flags.copy_(torch.stack([self.seeking.any(), has_frames.any()]))


def best_arcs(joint: Joint, logits: Tensor, durations: Tensor) -> tuple[Tensor, ...]:
    """The best class, the best duration, and the log-probability of the two together."""
    best, classes = logits[..., : joint.blank + 1].log_softmax(-1).max(-1)
    if not joint.durations:
        return classes, torch.zeros_like(classes), best
    best_duration, choices = logits[..., joint.blank + 1 :].log_softmax(-1).max(-1)
    return classes, durations[choices], best + best_duration


def collect(
    emitted: Tensor, tokens: Tensor, frames: Tensor, log_probs: Tensor, scores: Tensor
) -> list[Hypothesis]:
    """One hypothesis a row, from the entries of three (B, N) tensors that `emitted` marks."""
    emitted, tokens, frames, log_probs = (x.cpu() for x in (emitted, tokens, frames, log_probs))
    return [
        Hypothesis(
            tokens[row, kept].tolist(),
            frames[row, kept].tolist(),
            log_probs[row, kept].tolist(),
            score,
        )
        for row, (kept, score) in enumerate(zip(emitted, scores.tolist(), strict=True))
    ]
