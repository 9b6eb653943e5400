"""Batched greedy search for CTC, and by label-looping for RNN-T and TDT."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from asrkit.limits import MAX_SYMBOLS_PER_STEP
from asrkit.nn.heads import OWN_PREDICTORS, Joint, Transducer
from asrkit.types import Hypothesis, Padded

FRAMES_AT_ONCE = 8  # most frames are blank, and one product over several costs little more


def non_blank_log_probs(scores: Tensor, blank: int) -> Tensor:
    """Renormalised without blank, whose probability says only that a token's time is unsure."""
    return scores[..., :blank].log_softmax(-1)


def greedy_ctc(log_probs: Padded) -> list[Hypothesis]:
    """Take the best class of each frame of (B, T, V + 1), merge repeats and drop blanks."""
    blank = log_probs.values.shape[-1] - 1
    best, classes = log_probs.values.max(-1)  # (B, T)
    valid = log_probs.mask()
    previous = functional.pad(classes, (1, 0), value=blank)[:, :-1]
    emitted = valid & (classes != blank) & (classes != previous)
    frames = torch.arange(classes.shape[1]).expand_as(classes)
    token_log_probs = non_blank_log_probs(log_probs.values, blank).amax(-1)
    return collect(emitted, classes, frames, token_log_probs, best.masked_fill(~valid, 0.0).sum(1))


def greedy_transducer(transducer: Transducer, encoded: Padded) -> list[Hypothesis]:
    loop = LabelLoop(transducer, encoded.values)
    return loop.run(encoded, loop.scan, loop.predict_and_scan)


class LabelLoop:
    """Label-looping: each round finds one more token for every utterance.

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
        self.scanning = zeros(batch, dtype=torch.bool)
        self.flags = zeros(2, dtype=torch.bool)  # any row is scanning; any has frames left
        capacity = frames * MAX_SYMBOLS_PER_STEP + 1
        self.tokens, self.token_frames = zeros(2, batch, capacity)
        self.log_probs = zeros(batch, capacity, dtype=torch.float32)
        self.predicted, self.predictor_state = self.first_step()

    def run(
        self, encoded: Padded, scan: Callable[[], None], predict_and_scan: Callable[[], None]
    ) -> list[Hypothesis]:
        """`encoded` may be smaller than the buffers."""
        batch, frames = encoded.values.shape[:2]
        self.states[:batch, :frames] = self.transducer.joint.project_encoder(encoded.values)
        for buffer in (self.lengths, self.frame, self.on_frame, self.count, self.score):
            buffer.zero_()
        self.lengths[:batch] = encoded.lengths
        self.set_prediction(*self.first_step())
        is_scanning = has_frames = True
        while has_frames:
            (scan if is_scanning else predict_and_scan)()
            is_scanning, has_frames = self.flags.tolist()
        used = slice(batch), slice(int(self.count.max()))
        emitted = torch.arange(used[1].stop) < self.count[:batch, None].cpu()
        found = self.tokens[used], self.token_frames[used], self.log_probs[used]
        return collect(emitted, *found, self.score[:batch])

    def first_step(self) -> tuple[Tensor, Any]:
        # A copy, here and below, since a predictor may keep its input as its state.
        return self.transducer.step(self.token.fill_(self.transducer.joint.blank).clone())

    def set_prediction(self, predicted: Tensor, state: Any) -> None:
        self.predicted.copy_(predicted)
        if isinstance(self.transducer.predictor, OWN_PREDICTORS):
            torch._foreach_copy_(self.predictor_state, state)
        else:  # a user's predictor may have any state, and gets no CUDA graph
            self.predictor_state = state
        torch.lt(self.frame, self.lengths, out=self.scanning)

    def predict_and_scan(self) -> None:
        self.set_prediction(*self.transducer.step(self.token.clone(), self.predictor_state))
        self.scan()

    def scan(self) -> None:
        """Each row that is scanning skips its next blank frames, and stops at the first token."""
        joint, places = self.transducer.joint, self.frame[:, None] + self.ahead  # (B, W)
        states = self.states[self.rows, places.clamp(max=self.states.shape[1] - 1)]
        logits = joint(states, self.predicted[:, None])
        classes, jumps, arc_scores = best_arcs(joint, logits, self.durations)
        looked_at = self.scanning[:, None] & (places < self.lengths[:, None])
        blanks = ((looked_at & (classes != joint.blank)).cumsum(1) == 0).sum(1)
        self.score += arc_scores.where(looked_at & (self.ahead <= blanks[:, None]), 0.0).sum(1)

        found = blanks < len(self.ahead)
        stop = blanks.clamp(max=len(self.ahead) - 1)[:, None]
        token, jump = classes.gather(1, stop), jumps.gather(1, stop)[:, 0]
        self.frame += blanks * self.scanning
        slot = self.count[:, None]  # a row that has found nothing will write there again
        self.tokens.scatter_(1, slot, token)
        self.token_frames.scatter_(1, slot, self.frame[:, None])
        log_probs = non_blank_log_probs(logits[self.rows, stop], joint.blank)
        self.log_probs.scatter_(1, slot, log_probs.amax(-1))
        self.count += found
        self.token.copy_(token[:, 0].where(found, self.token))

        on_frame = self.on_frame * (~self.scanning | (blanks == 0)) + found
        after_token = jump.maximum(on_frame == MAX_SYMBOLS_PER_STEP)
        after_blank = jump.clamp(min=1) - 1
        jump = after_token.where(found, after_blank) * self.scanning
        self.frame += jump
        self.on_frame.copy_(on_frame * (jump == 0))
        has_frames = self.frame < self.lengths
        self.scanning &= has_frames & ~found
        self.flags.copy_(torch.stack([self.scanning.any(), has_frames.any()]))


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
    rows = zip(*(x.cpu() for x in (emitted, tokens, frames, log_probs, scores)), strict=True)
    return [
        Hypothesis(ids[mask].tolist(), times[mask].tolist(), logs[mask].tolist(), score.item())
        for mask, ids, times, logs, score in rows
    ]
