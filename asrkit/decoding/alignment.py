"""Forced alignment: the Viterbi path of one utterance's frames through given tokens."""

import numpy as np
import torch
from torch import Tensor

from asrkit.nn.heads import Transducer
from asrkit.types import Hypothesis

NODES_AT_ONCE = 4096


def align_ctc(log_probs: Tensor, tokens: list[int]) -> Hypothesis | None:
    """`log_probs` is (T, classes). None if there are too few frames."""
    labels = np.full(2 * len(tokens) + 1, log_probs.shape[1] - 1)  # a blank around each token
    labels[1::2] = tokens
    emitted = log_probs[:, labels].double().numpy(force=True)
    may_skip = np.concatenate([[False, False], labels[2:] != labels[:-2]])[: len(labels)]
    best = np.full(len(labels) + 2, -np.inf)  # the first two are for looking back past the start
    best[2], moves = 0.0, np.zeros(emitted.shape, np.int8)
    for frame, row in enumerate(emitted):
        ways = np.stack([best[2:], best[1:-1], np.where(may_skip, best[:-2], -np.inf)])
        moves[frame], best[2:] = ways.argmax(0), ways.max(0) + row
    place = len(labels) - 1 - int(best[-2] > best[-1])
    if (score := best[place + 2]) == -np.inf:
        return None
    frames = [0] * len(tokens)
    for frame in reversed(range(len(emitted))):
        if place % 2:
            frames[place // 2] = frame
        place -= int(moves[frame, place])
    return Hypothesis(tokens, frames, emitted[frames, range(1, len(labels), 2)].tolist(), score)


def align_transducer(
    transducer: Transducer, encoded: Tensor, tokens: list[int]
) -> Hypothesis | None:
    """`encoded` is (T, dim). None if there is no frame."""
    if not (count := len(encoded)):
        return None if tokens else Hypothesis([], [], [], 0.0)
    blanks, labels, by_duration = _arc_scores(transducer, encoded, tokens)
    durations = transducer.joint.durations
    # Each arc: whether it emits, by how many frames it moves, and its log-probabilities (T, U + 1).
    arcs = [(0, d, blanks + by_duration[..., i]) for i, d in enumerate(durations) if d]
    arcs += [(1, d, labels + by_duration[..., i]) for i, d in enumerate(durations)]
    arcs = arcs or [(0, 1, blanks), (1, 0, labels)]
    [staying] = [scores for _, jump, scores in arcs if not jump]

    best = np.full((count + 1, len(tokens) + 1), -np.inf)
    best[0, 0] = 0.0
    for frame in range(count):
        cumulative = np.concatenate([[0], staying[frame, :-1].cumsum()])
        best[frame] = cumulative + np.maximum.accumulate(best[frame] - cumulative)
        for emits, jump, scores in arcs:
            if 0 < jump <= count - frame - emits:  # a path ends with a blank
                reached = best[frame + jump, emits:]
                np.maximum(reached, (best[frame] + scores[frame])[: len(reached)], out=reached)

    frame, place, frames = count, len(tokens), [0] * len(tokens)
    while frame or place:
        _, emits, jump = max(
            (best[frame - j, place - e] + scores[frame - j, place - e], e, j)
            for e, j, scores in arcs
            if j <= frame and e <= place and not (e and frame == count)
        )
        frame, place = frame - jump, place - emits
        if emits:
            frames[place] = frame
    return Hypothesis(tokens, frames, labels[frames, range(len(tokens))].tolist(), best[-1, -1])


def _arc_scores(transducer: Transducer, encoded: Tensor, tokens: list[int]) -> list[np.ndarray]:
    """Log-probabilities of blank and the next token (T, U + 1), and of durations (T, U + 1, D)."""
    joint = transducer.joint
    following = torch.tensor([*tokens, joint.blank], device=encoded.device)
    [states], [prefixes] = transducer(encoded[None], following[None, :-1])
    parts = []
    for some in states.split(max(1, NODES_AT_ONCE // len(following))):
        logits = joint(some[:, None], prefixes)
        classes, durations = (x.log_softmax(-1) for x in logits.tensor_split([joint.blank + 1], -1))
        parts.append(
            (classes[..., -1].clone(), classes[:, range(len(following)), following], durations)
        )
    return [torch.cat(column).double().numpy(force=True) for column in zip(*parts, strict=True)]
