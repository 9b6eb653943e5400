"""Batched greedy searches. Tests hold each equal to a plain loop over one utterance."""

import torch
from torch import Tensor
from torch.nn import functional

from asrkit.nn.heads import Joint, Transducer
from asrkit.types import Hypothesis, Padded

MAX_TOKENS_A_FRAME = 10


def greedy_ctc(log_probs: Padded) -> list[Hypothesis]:
    """Take the best class of each frame, merge repeats and drop blanks."""
    blank = log_probs.values.shape[-1] - 1
    best, classes = log_probs.values.max(-1)  # (B, T)
    valid = log_probs.mask()
    previous = functional.pad(classes, (1, 0), value=blank)[:, :-1]
    emitted = valid & (classes != blank) & (classes != previous)
    frames = torch.arange(classes.shape[1]).expand_as(classes)
    return collect(emitted, classes, frames, best, best.masked_fill(~valid, 0.0).sum(1))


def greedy_transducer(transducer: Transducer, encoded: Padded) -> list[Hypothesis]:
    """Label-looping search: each round finds one more token for every utterance.

    Utterances skip their blanks at their own pace, so the predictor runs once a token of the
    longest transcript, not once a frame. A TDT's tokens and blanks also skip frames.
    """
    joint, device = transducer.joint, encoded.values.device
    states = joint.project_encoder(encoded.values)  # (B, T, H)
    lengths = encoded.lengths.to(device)
    rows = torch.arange(len(encoded), device=device)
    frames = torch.zeros_like(rows)
    tokens_on_frame = torch.zeros_like(rows)
    durations = torch.tensor(joint.durations, dtype=torch.int64, device=device)
    tokens = torch.full_like(rows, joint.blank)
    log_probs = torch.zeros(len(encoded), device=device)
    scores = torch.zeros_like(log_probs)
    predictor_state = None
    rounds = []
    while True:
        predicted, predictor_state = transducer.step(tokens, predictor_state)
        seeking = frames < lengths
        emitted, token_jumps = torch.zeros_like(seeking), torch.zeros_like(frames)
        while seeking.any():
            logits = joint(states[rows, frames.clamp(max=states.shape[1] - 1)], predicted)
            classes, best, jumps, arc_scores = best_arcs(joint, logits.float(), durations)
            scores = scores + arc_scores.where(seeking, 0.0)
            found = seeking & (classes != joint.blank)
            tokens, log_probs = classes.where(found, tokens), best.where(found, log_probs)
            emitted, token_jumps = emitted | found, jumps.where(found, token_jumps)
            moving = seeking & ~found
            frames = frames + moving * jumps.clamp(min=1)
            tokens_on_frame = tokens_on_frame.masked_fill(moving, 0)
            seeking = moving & (frames < lengths)
        rounds.append((emitted, tokens, frames, log_probs))
        if not emitted.any():
            break
        tokens_on_frame = tokens_on_frame + emitted
        token_jumps = token_jumps.maximum(tokens_on_frame == MAX_TOKENS_A_FRAME)
        frames = frames + token_jumps
        tokens_on_frame = tokens_on_frame.masked_fill(token_jumps > 0, 0)
    emitted, tokens, frames, log_probs = (torch.stack(c, dim=1) for c in zip(*rounds, strict=True))
    return collect(emitted, tokens, frames, log_probs, scores)


def best_arcs(joint: Joint, logits: Tensor, durations: Tensor) -> tuple[Tensor, ...]:
    """Each row's best class and its log-probability; its duration, and that of the two together."""
    best, classes = logits[:, : joint.blank + 1].log_softmax(-1).max(-1)
    if not joint.durations:
        return classes, best, torch.zeros_like(classes), best
    best_duration, choices = logits[:, joint.blank + 1 :].log_softmax(-1).max(-1)
    return classes, best, durations[choices], best + best_duration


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
