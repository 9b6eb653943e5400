"""Greedy searches as plain loops over one utterance's encoder states (T, dim)."""

import torch

from asrkit.decoding.greedy import MAX_TOKENS_A_FRAME
from asrkit.types import Hypothesis


def greedy_ctc(log_probs):
    blank = log_probs.shape[1] - 1
    tokens, frames, token_log_probs, score, previous = [], [], [], 0.0, blank
    for frame, row in enumerate(log_probs):
        best = int(row.argmax())
        score += float(row[best])
        if best not in (blank, previous):
            tokens.append(best)
            frames.append(frame)
            token_log_probs.append(float(row[best]))
        previous = best
    return Hypothesis(tokens, frames, token_log_probs, score)


def greedy_transducer(transducer, encoded):
    """It keeps no predictor state: each prefix is run from the start, as in training."""
    joint, tokens, frames, token_log_probs, score, frame = transducer.joint, [], [], [], 0.0, 0
    while frame < len(encoded):
        states, prefixes = transducer(encoded[None], torch.tensor([tokens], dtype=torch.int64))
        logits = joint(states[0, frame], prefixes[0, -1])
        row, jumps = (part.log_softmax(-1) for part in logits.tensor_split([joint.blank + 1]))
        best, duration = int(row.argmax()), 0
        score += float(row[best])
        if joint.durations:
            duration = joint.durations[jumps.argmax()]
            score += float(jumps.max())
        if best != joint.blank:
            tokens.append(best)
            frames.append(frame)
            token_log_probs.append(float(row[best]))
        must_move = best == joint.blank or frames.count(frame) == MAX_TOKENS_A_FRAME
        frame += max(duration, must_move)
    return Hypothesis(tokens, frames, token_log_probs, score)
