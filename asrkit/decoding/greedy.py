"""Batched greedy searches. Tests hold each equal to a plain loop over one utterance."""

import torch
from torch import Tensor
from torch.nn import functional

from asrkit.nn.heads import Transducer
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
    longest transcript, not once a frame.
    """
    joint, device = transducer.joint, encoded.values.device
    states = joint.project_encoder(encoded.values)  # (B, T, H)
    lengths = encoded.lengths.to(device)
    rows = torch.arange(len(encoded), device=device)
    frames = torch.zeros_like(rows)
    tokens_on_frame = torch.zeros_like(rows)
    tokens = torch.full_like(rows, joint.blank)
    log_probs = torch.zeros(len(encoded), device=device)
    scores = torch.zeros_like(log_probs)
    predictor_state = None
    rounds = []
    while True:
        predicted, predictor_state = transducer.step(tokens, predictor_state)
        seeking = frames < lengths
        emitted = torch.zeros_like(seeking)
        while seeking.any():
            logits = joint(states[rows, frames.clamp(max=states.shape[1] - 1)], predicted)
            best, classes = logits.float().log_softmax(-1).max(-1)
            scores = scores + best.where(seeking, 0.0)
            found = seeking & (classes != joint.blank)
            tokens, log_probs = classes.where(found, tokens), best.where(found, log_probs)
            emitted = emitted | found
            moving = seeking & ~found
            frames, tokens_on_frame = frames + moving, tokens_on_frame.masked_fill(moving, 0)
            seeking = moving & (frames < lengths)
        rounds.append((emitted, tokens, frames, log_probs))
        if not emitted.any():
            break
        tokens_on_frame = tokens_on_frame + emitted
        full = tokens_on_frame == MAX_TOKENS_A_FRAME
        frames, tokens_on_frame = frames + full, tokens_on_frame.masked_fill(full, 0)
    emitted, tokens, frames, log_probs = (torch.stack(c, dim=1) for c in zip(*rounds, strict=True))
    return collect(emitted, tokens, frames, log_probs, scores)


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
