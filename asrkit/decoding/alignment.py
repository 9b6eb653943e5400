"""Forced alignment: the Viterbi path of one utterance's frames through given tokens."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from asrkit.errors import UserError
from asrkit.nn.heads import Joint, Transducer
from asrkit.types import Hypothesis

NODES_AT_ONCE = 4096


def align_ctc(log_probs: Tensor, tokens: list[int]) -> Hypothesis | None:
    """`log_probs` is (T, classes). None if there are too few frames."""
    labels = np.full(2 * len(tokens) + 1, log_probs.shape[1] - 1)  # a blank around each token
    labels[1::2] = tokens
    emitted = log_probs.float().numpy(force=True)
    may_skip = np.concatenate([[False, False], labels[2:] != labels[:-2]])[: len(labels)]
    best = np.full(len(labels) + 2, -np.inf)  # the first two are for looking back past the start
    best[2], moves = 0.0, np.zeros((len(emitted), len(labels)), np.int8)
    for frame, row in enumerate(emitted):
        ways = np.stack([best[2:], best[1:-1], np.where(may_skip, best[:-2], -np.inf)])
        moves[frame], best[2:] = ways.argmax(0), ways.max(0) + row[labels]
    place = len(labels) - 1 - int(best[-2] > best[-1])
    if (score := best[place + 2]) == -np.inf:
        return None
    frames = [0] * len(tokens)
    for frame in reversed(range(len(emitted))):
        if place % 2:
            frames[place // 2] = frame
        place -= int(moves[frame, place])
    return Hypothesis(tokens, frames, emitted[frames, tokens].tolist(), score)


def align_transducer(
    transducer: Transducer, encoded: Tensor, tokens: list[int]
) -> Hypothesis | None:
    """`encoded` is (T, dim). None if there is no frame. Only a byte is kept of each node."""
    if not (count := len(encoded)):
        return None if tokens else Hypothesis([], [], [], 0.0)
    joint = transducer.joint
    following = torch.tensor([*tokens, joint.blank], device=encoded.device)
    [states], [prefixes] = transducer(encoded[None], following[None, :-1])
    # Each arc: whether it emits, and by how many frames it moves.
    arcs = [(0, jump) for jump in joint.durations if jump] + [(1, jump) for jump in joint.durations]
    arcs = arcs or [(0, 1), (1, 0)]
    staying = arcs.index((1, 0))

    # The best scores of this frame and of those that an arc from it reaches, as a ring buffer.
    best = np.full((1 + max(jump for _, jump in arcs), len(following)), -np.inf)
    best[0, 0], arrivals = 0.0, np.zeros((count + 1, len(following)), np.uint8)
    for frame, scores in enumerate(_arc_scores(joint, states, prefixes, following, arcs)):
        cumulative = np.concatenate([[0], scores[staying, :-1].cumsum()])
        entering = best[frame % len(best)] - cumulative
        so_far = np.maximum.accumulate(entering)
        arrivals[frame, so_far > entering] = staying
        best[frame % len(best)] = -np.inf
        for arc, (emits, jump) in enumerate(arcs):
            if 0 < jump <= count - frame - emits:  # a path ends with a blank
                reached = best[(frame + jump) % len(best), emits:]
                offered = (cumulative + so_far + scores[arc])[: len(reached)]
                arrivals[frame + jump, emits:][offered > reached] = arc
                np.maximum(reached, offered, out=reached)
    if not np.isfinite(score := best[count % len(best), -1]):
        raise UserError("The alignment's score is not finite. The model's head is damaged.")

    frame, place, frames = count, len(tokens), [0] * len(tokens)
    while frame or place:
        emits, jump = arcs[arrivals[frame, place]]
        frame, place = frame - jump, place - emits
        if emits:
            frames[place] = frame
    on_path = joint(states[frames], prefixes[:-1])[:, : joint.blank + 1].log_softmax(-1)
    return Hypothesis(tokens, frames, on_path[range(len(tokens)), tokens].tolist(), score)


def _arc_scores(
    joint: Joint, states: Tensor, prefixes: Tensor, following: Tensor, arcs: list[tuple[int, int]]
) -> Iterator[np.ndarray]:
    """For each frame, the log-probability of each arc after each prefix: (arcs, U + 1)."""
    for some in states.split(max(1, NODES_AT_ONCE // len(following))):
        logits = joint(some[:, None], prefixes)
        classes, durations = (x.log_softmax(-1) for x in logits.tensor_split([joint.blank + 1], -1))
        blanks, labels = classes[..., -1], classes[:, range(len(following)), following]
        scores = torch.stack([labels if emits else blanks for emits, _ in arcs], dim=1)
        if joint.durations:
            scores += durations[..., [joint.durations.index(jump) for _, jump in arcs]].mT
        yield from scores.double().numpy(force=True)
