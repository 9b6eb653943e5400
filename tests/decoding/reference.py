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
    tokens, frames, token_log_probs, score = [], [], [], 0.0
    for frame in range(len(encoded)):
        for _ in range(MAX_TOKENS_A_FRAME):
            states, prefixes = transducer(encoded[None], torch.tensor([tokens], dtype=torch.int64))
            row = transducer.joint(states[0, frame], prefixes[0, -1]).log_softmax(-1)
            best = int(row.argmax())
            score += float(row[best])
            if best == transducer.joint.blank:
                break
            tokens.append(best)
            frames.append(frame)
            token_log_probs.append(float(row[best]))
    return Hypothesis(tokens, frames, token_log_probs, score)
