"""Batched alignment-length synchronous beam search (ALSD) for RNN-T and TDT."""

import math

import torch
from torch import Tensor

from asrkit.decoding.backpointers import NO_TOKEN, Backpointers, extended
from asrkit.decoding.greedy import non_blank_log_probs
from asrkit.decoding.lm.fusion import Fusion
from asrkit.errors import UserError
from asrkit.limits import MAX_SYMBOLS_PER_STEP
from asrkit.nn.heads import Transducer
from asrkit.types import Hypothesis, Padded


def beam_transducer(
    transducer: Transducer,
    encoded: Padded,
    width: int,
    count: int = 1,
    fusion: Fusion | None = None,
) -> list[Hypothesis]:
    """At each step every hypothesis takes one arc, so the beam compares equally many arcs.

    Hypotheses with the same tokens and frame are merged. One that has ended waits in the beam.
    """
    joint, device = transducer.joint, encoded.values.device
    batch, blank, classes = len(encoded), joint.blank, joint.blank + 1
    states, lengths = joint.project_encoder(encoded.values), encoded.lengths.to(device)[:, None]
    durations = torch.tensor(joint.durations or [0], device=device)
    rows, backpointers = torch.arange(batch, device=device)[:, None], Backpointers()
    scores = torch.full((batch, width), -math.inf, device=device)
    scores[:, 0] = 0.0
    frames, on_frame, hashes = torch.zeros(3, batch, width, dtype=torch.int64, device=device)
    predictions = Predictions(transducer, batch * width, device)
    contexts = fusion.start(batch * width, device) if fusion else torch.empty(0)
    is_earlier = torch.ones(width, width, dtype=torch.bool, device=device).tril(-1)

    while True:
        is_live = (frames < lengths) & (scores > -math.inf)
        if backpointers.steps and not is_live.any():
            break
        at = states[rows, frames.clamp(max=states.shape[1] - 1)]
        logits = joint(at, predictions.outputs.view_as(at))
        arcs = logits[..., :classes].log_softmax(-1)
        if fusion:
            bonuses, targets = fusion.follow(contexts)
            arcs[..., :blank] += bonuses[:, :blank].view(batch, width, blank)
        arcs.masked_fill_(~is_live[..., None], -math.inf)
        arcs[..., blank].masked_fill_(~is_live, 0.0)

        if joint.durations:
            by_duration = logits[..., classes:].log_softmax(-1)
            by_duration[~is_live] = torch.eye(len(durations), device=device)[0].log()
            best, chosen, jumps = best_with_durations(scores, arcs, by_duration, durations)
        else:
            best, chosen = (scores[..., None] + arcs).flatten(1).topk(width)
            jumps = torch.zeros_like(chosen)
        source, token = chosen // classes, chosen % classes
        emits, before = token != blank, frames[rows, source]
        log_probs = non_blank_log_probs(logits, blank)[rows, source, token.clamp(max=blank - 1)]
        backpointers.add(source, token.where(emits, NO_TOKEN), before, log_probs)

        on_frame = on_frame[rows, source] + 1
        jumps = jumps.maximum(~emits | (on_frame == MAX_SYMBOLS_PER_STEP))
        frames, on_frame = (before + jumps).minimum(lengths), on_frame * (jumps == 0)
        hashes = hashes[rows, source]
        hashes = extended(hashes, token).where(emits, hashes)
        same = (hashes[..., None] == hashes[:, None]) & (frames[..., None] == frames[:, None])
        scores = best[:, None].where(same, -math.inf).logsumexp(2)
        scores.masked_fill_((same & is_earlier).any(2), -math.inf)  # the likeliest stands for all

        flat = (rows * width + source).flatten()
        predictions.follow(flat, token.flatten(), (emits & (scores > -math.inf)).flatten())
        if fusion:
            contexts = targets[flat, token.flatten()].where(emits.view(-1, 1), contexts[flat])
    ending = fusion.follow(contexts)[0][:, -1].view_as(scores) if fusion else 0.0
    return backpointers.best(scores + ending, count)


def best_with_durations(
    scores: Tensor, arcs: Tensor, by_duration: Tensor, durations: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The best K of (hypothesis, class, duration): scores, places in (K, classes), durations."""
    _, width, classes = arcs.shape
    # Of one hypothesis, only its best K classes can be among them.
    own, own_classes = arcs.topk(min(width, classes))
    combined = (scores[..., None] + own)[..., None] + by_duration[:, :, None]
    best, chosen = combined.flatten(1).topk(width)
    pair = chosen // len(durations)
    place = pair // own.shape[2] * classes + own_classes.flatten(1).gather(1, pair)
    return best, place, durations[chosen % len(durations)]


class Predictions:
    """The predictor's output and state for each hypothesis. It runs only where one emits."""

    def __init__(self, transducer: Transducer, count: int, device: torch.device) -> None:
        self.transducer = transducer
        start = torch.full((count,), transducer.joint.blank, device=device)
        self.outputs, state = transducer.step(start)
        if not isinstance(state, tuple) or any(x.shape[1:2] != (count,) for x in state):
            raise UserError(
                "Beam search needs a predictor whose state is a tuple of tensors with the batch as "
                "their second axis, as an LSTM's is. Use decoding.beam=1, without fusion."
            )
        self.state: tuple[Tensor, ...] = state

    def follow(self, sources: Tensor, tokens: Tensor, emits: Tensor) -> None:
        self.outputs = self.outputs.index_select(0, sources)
        self.state = tuple(x.index_select(1, sources) for x in self.state)
        if len(rows := emits.nonzero()[:, 0]):
            before = tuple(x.index_select(1, rows) for x in self.state)
            self.outputs[rows], after = self.transducer.step(tokens[rows], before)
            for whole, part in zip(self.state, after, strict=True):  # type: ignore[call-overload]
                whole.index_copy_(1, rows, part)
