"""Transcripts as graphs in CTC's topology, with OTC's star arcs and a lexicon's alternatives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy import ndarray

from asrkit.types import Pronunciations

BLANK, TOKEN, SILENCE, BYPASS, SELF_LOOP = range(5)  # the kinds of state
NO_STATE = -1
LOG_HALF = math.log(0.5)


class StarWeights(NamedTuple):
    """What a path's log score gains each time that it takes such an arc. -inf leaves it out."""

    bypass: float = -math.inf
    self_loop: float = -math.inf
    per_token: float = 0.0  # a bypass gains this too, for each token that spells its word


NO_STARS = StarWeights()


@dataclass(frozen=True)
class Graphs:
    """The graphs of a batch, whose S states lie one utterance after the other.

    A graph of tokens has nodes and arcs, and each becomes a state: a node's emits blank, and an
    arc's its label. A path is in an utterance's first state before the first frame. At each frame
    it stays where it is, or moves to a state of which that is one of the `predecessors`.
    """

    bounds: ndarray  # (B + 1,) the first state of each utterance
    labels: ndarray  # (S,) the class that a state emits. Star follows blank, the last output
    kinds: ndarray  # (S,)
    words: ndarray  # (S,) a token's or a bypass's word; otherwise the word that comes next
    sources: ndarray  # (S,) the node that an arc leaves, as its state; a node's is itself
    targets: ndarray  # (S,) likewise, the node that it reaches
    weights: ndarray  # (S,) float64, for entering a state
    finals: ndarray  # (S,) float64, for ending in it

    @classmethod
    def of(cls, transcripts: Sequence[Pronunciations], blank: int, stars: StarWeights) -> Self:
        builder, bounds = _Builder(blank, stars), [0]
        ends: dict[int, float] = {}
        for transcript in transcripts:
            ends |= builder.add(transcript)
            bounds.append(len(builder.states))
        labels, kinds, words, sources, targets = np.array(builder.states, np.int64).T.copy()
        weights, finals = np.zeros(len(labels)), np.full(len(labels), -np.inf)
        weights[[*builder.weights]] = [*builder.weights.values()]
        finals[[*ends]] = [*ends.values()]
        columns = labels, kinds, words, sources, targets, weights, finals[targets]
        return cls(np.array(bounds), *columns)

    @cached_property
    def predecessors(self) -> ndarray:
        """(S, K), with `NO_STATE` in the places that a state does not need."""
        return _neighbours(self.labels, self.sources, self.targets)

    @cached_property
    def successors(self) -> ndarray:
        """As `predecessors`, the other way."""
        return _neighbours(self.labels, self.targets, self.sources)

    @cached_property
    def utterances(self) -> ndarray:
        """(S,) to which each state belongs."""
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))

    @cached_property
    def rows(self) -> ndarray:
        """(B, the most states): each utterance's states, padded with `NO_STATE`."""
        places = self.bounds[:-1, None] + np.arange(np.diff(self.bounds).max())
        return np.where(places < self.bounds[1:, None], places, NO_STATE)


def _neighbours(labels: ndarray, own_nodes: ndarray, their_nodes: ndarray) -> ndarray:
    """The states that meet each one at its node. Equal labels need a blank between them."""
    order = np.argsort(their_nodes, kind="stable")
    nodes = their_nodes[order]
    places = np.arange(len(nodes)) - np.searchsorted(nodes, nodes)
    at_node = np.full((len(nodes), places.max() + 1), NO_STATE)
    at_node[nodes, places] = order
    met = at_node[own_nodes]
    return np.where(labels[met] == labels[:, None], NO_STATE, met)


class _Builder:
    def __init__(self, blank: int, stars: StarWeights) -> None:
        self.blank, self.star, self.stars = blank, blank + 1, stars
        self.states: list[tuple[int, int, int, int, int]] = []
        self.weights: dict[int, float] = {}

    def add(self, transcript: Pronunciations) -> dict[int, float]:
        """Add one utterance's states, and return the weight of each node at which it may end."""
        # To take a silence and to skip it are equally likely, at the start and after each word.
        choice = 0.0 if transcript.silence is None else LOG_HALF
        bypass, self_loop = self.stars.bypass + choice, self.stars.self_loop + choice
        starts = self.boundary(self.node(0), 0, transcript.silence, self_loop)
        for word, alternatives in enumerate(transcript.words):
            end = self.node(word + 1)
            for tokens in alternatives:
                sources, weight = starts, choice
                for token in tokens[:-1]:
                    self.arcs(token, TOKEN, word, sources, inner := self.node(word), weight)
                    sources, weight = [inner], 0.0
                self.arcs(tokens[-1], TOKEN, word, sources, end, weight)
            length = min(sum(x not in transcript.spaces for x in tokens) for tokens in alternatives)
            weight = bypass + self.stars.per_token * max(1, length)
            self.arcs(self.star, BYPASS, word, starts, end, weight)
            starts = self.boundary(end, word + 1, transcript.silence, self_loop)
        return dict.fromkeys(starts, choice)

    def boundary(self, node: int, word: int, silence: int | None, self_loop: float) -> list[int]:
        """The nodes from which `word` may start: `node`, and the one after a silence."""
        starts = [node]
        if silence is not None:
            starts.append(self.node(word))
            self.arcs(silence, SILENCE, word, [node], starts[1], 0.0)
        self.arcs(self.star, SELF_LOOP, word, starts, node, self_loop)
        return starts

    def node(self, word: int) -> int:
        node = len(self.states)
        self.states.append((self.blank, BLANK, word, node, node))
        return node

    def arcs(
        self, label: int, kind: int, word: int, sources: list[int], target: int, weight: float
    ) -> None:
        for source in sources if weight > -math.inf else ():
            if weight:
                self.weights[len(self.states)] = weight
            self.states.append((label, kind, word, source, target))
