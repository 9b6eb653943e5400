"""Forced alignment: the Viterbi path of one utterance's frames through given tokens."""

import math
from collections.abc import Iterator
from itertools import accumulate, groupby, pairwise, starmap
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asrkit.errors import UserError
from asrkit.losses.otc.graph import BYPASS, NO_STARS, SELF_LOOP, TOKEN, Graphs, StarWeights
from asrkit.losses.otc.loss import best_paths
from asrkit.losses.otc.pytorch import TorchBackend
from asrkit.nn.heads import Joint, Transducer
from asrkit.types import Hypothesis, Padded, Pronunciations

NODES_AT_ONCE = 4096


class WordAlignment(NamedTuple):
    """A bypassed word keeps its first pronunciation, with log-probabilities of -inf."""

    path: Hypothesis  # without silence
    spans: list[slice]  # each word's, of the path's tokens
    self_loops: list[range]  # at each boundary that has any, from the first's frame to the last's


def align_ctc(log_probs: Tensor, tokens: list[int]) -> Hypothesis | None:
    """`log_probs` is (T, classes). None if there are too few frames."""
    found = align_graph(log_probs, Pronunciations([[tokens]] if tokens else []), NO_STARS)
    return found.path if found else None


def align_graph(
    log_probs: Tensor, transcript: Pronunciations, stars: StarWeights
) -> WordAlignment | None:
    """As `align_ctc`, through any of each word's pronunciations and OTC's star arcs."""
    emitted = log_probs.detach().float().cpu()
    graphs = Graphs.of([transcript], emitted.shape[1] - 1, stars)
    # Plain torch, since one utterance does not repay a kernel's compilation and self-test.
    [score], [states] = best_paths(Padded.stack([emitted]), graphs, TorchBackend())
    if score == -math.inf:
        return None
    words: list[list[tuple[int, int, float]]] = [[] for _ in transcript.words]
    self_loops: dict[int, range] = {}
    frame = 0
    for state, run in groupby(states.tolist()):
        first, frame = frame, frame + len([*run])
        kind, word, token = (int(x[state]) for x in (graphs.kinds, graphs.words, graphs.labels))
        if kind == TOKEN:
            words[word].append((token, first, float(emitted[first, token])))
        elif kind == BYPASS:
            words[word] = [(token, first, -math.inf) for token in transcript.words[word][0]]
        elif kind == SELF_LOOP:
            self_loops[word] = range(self_loops[word].start if word in self_loops else first, frame)
    said = [each for word in words for each in word]
    tokens, frames, scores = [x[0] for x in said], [x[1] for x in said], [x[2] for x in said]
    spans = [*starmap(slice, pairwise(accumulate(map(len, words), initial=0)))]
    path = Hypothesis(tokens, frames, scores, float(score))
    return WordAlignment(path, spans, [*self_loops.values()])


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
