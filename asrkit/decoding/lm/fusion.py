"""Shallow fusion. An n-gram model and a list of boosted phrases are both a weighted automaton."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

ROOT = 0


@dataclass(frozen=True)
class Automaton:
    """A state has arcs for a few symbols, and backs off for the others. The root has them all."""

    first_arcs: Tensor  # (states + 1,)
    symbols: Tensor  # (arcs,)
    weights: Tensor  # (arcs,)
    targets: Tensor  # (arcs,)
    backoff_weights: Tensor  # (states,)
    backoff_targets: Tensor  # (states,)
    symbol_of: Tensor  # (V + 1,): of each token, and last of the utterance's end
    start: int
    depth: int  # the most back-offs from any state to the root

    @classmethod
    def of(
        cls,
        arcs: tuple[Sequence[int], Sequence[int], Sequence[float], Sequence[int]],
        backoffs: tuple[Sequence[float], Sequence[int]],
        symbol_of: Sequence[int],
        start: int = ROOT,
    ) -> Self:
        """`arcs` are sources, symbols, weights and targets; `backoffs`, weights and targets."""
        sources, symbols, weights, targets = map(np.asarray, arcs)
        order = np.lexsort((symbols, sources))
        parents = states = np.asarray(backoffs[1], np.int64)
        depth = int(len(parents) > 1)
        while states.any():
            states, depth = parents[states], depth + 1
        return cls(
            torch.tensor(np.searchsorted(sources[order], np.arange(len(parents) + 1))),
            torch.tensor(symbols[order], dtype=torch.int64),
            torch.tensor(weights[order], dtype=torch.float32),
            torch.tensor(targets[order], dtype=torch.int64),
            torch.tensor(np.asarray(backoffs[0]), dtype=torch.float32),
            torch.tensor(parents),
            torch.tensor(symbol_of),
            start,
            depth,
        )

    def to(self, device: torch.device) -> Self:
        moved = {k: x.to(device) for k, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]

    def follow(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """From n states, the weight and the target of every token and the end: (n, V + 1)."""
        chain, backoff = [], torch.zeros_like(states, dtype=torch.float32)
        for _ in range(self.depth):
            chain.append((states, backoff))
            states, backoff = self.backoff_targets[states], backoff + self.backoff_weights[states]
        of_root = slice(int(self.first_arcs[1]))
        weights = backoff[:, None] + self.weights[of_root]
        targets = self.targets[of_root].repeat(len(states), 1)
        for states, backoff in reversed(chain):  # the longest context is written last, and wins
            first = self.first_arcs[states]
            counts = (self.first_arcs[states + 1] - first) * (states != ROOT)
            rows = torch.repeat_interleave(counts)
            offsets = first - counts.cumsum(0) + counts
            arcs = torch.arange(len(rows), device=rows.device) + offsets[rows]
            weights[rows, self.symbols[arcs]] = backoff[rows] + self.weights[arcs]
            targets[rows, self.symbols[arcs]] = self.targets[arcs]
        return weights[:, self.symbol_of], targets[:, self.symbol_of]

    @cached_property
    def _views(self) -> dict[str, memoryview]:
        """Single elements are far quicker to read from these than from tensors."""
        return {k: x.cpu().numpy().data for k, x in vars(self).items() if isinstance(x, Tensor)}

    def step(self, state: int, token: int) -> tuple[float, int]:
        """One entry of `follow`, for a vocabulary of words, which is too large to score whole."""
        own, backoff = self._views, 0.0
        symbol = own["symbol_of"][token]
        while True:
            first, stop = own["first_arcs"][state : state + 2]
            arc = bisect_left(own["symbols"], symbol, first, stop)
            if arc < stop and own["symbols"][arc] == symbol:
                return backoff + own["weights"][arc], own["targets"][arc]
            backoff += own["backoff_weights"][state]
            state = own["backoff_targets"][state]


@dataclass(frozen=True)
class Fusion:
    """What a search adds to its scores. A hypothesis has one state in each automaton."""

    parts: Sequence[tuple[Automaton, float]]  # each with its weight
    token_bonus: float = 0.0  # offsets what a language model charges for every token

    def start(self, count: int, device: torch.device) -> Tensor:
        return torch.tensor([part.start for part, _ in self.parts], device=device).repeat(count, 1)

    def follow(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """For states (n, parts): scores (n, V + 1), the end's last; states (n, V + 1, parts)."""
        found = [part.follow(own) for (part, _), own in zip(self.parts, states.T, strict=True)]
        scaled = [weight * own for (_, weight), (own, _) in zip(self.parts, found, strict=True)]
        scores = sum(scaled[1:], scaled[0])
        scores[:, :-1] += self.token_bonus
        return scores, torch.stack([targets for _, targets in found], dim=-1)

    def step(self, states: tuple[int, ...], token: int | None) -> tuple[float, tuple[int, ...]]:
        """One entry of `follow`. None is the end."""
        score, targets = 0.0 if token is None else self.token_bonus, []
        for (part, weight), state in zip(self.parts, states, strict=True):
            own, target = part.step(state, -1 if token is None else token)
            score += weight * own
            targets.append(target)
        return score, tuple(targets)


def phrase_automaton(phrases: Sequence[Sequence[int]], vocabulary_size: int) -> Automaton:
    """Phrase boosting: each token earns 1 at once, which is taken back if its phrase breaks off."""
    children: list[dict[int, int]] = [{}]
    ends = set()
    for phrase in phrases:
        state = ROOT
        for token in phrase:
            if token not in children[state]:
                children[state][token] = len(children)
                children.append({})
            state = children[state][token]
        ends.add(state)

    # Aho-Corasick failure links: back off to the longest suffix that starts another phrase.
    depth, owed, fallback = ([0] * len(children) for _ in range(3))
    waiting = deque([ROOT])
    while waiting:
        for token, child in children[state := waiting.popleft()].items():
            depth[child], owed[child] = depth[state] + 1, 0 if child in ends else owed[state] + 1
            shorter = fallback[state]
            while shorter != ROOT and token not in children[shorter]:
                shorter = fallback[shorter]
            fallback[child] = children[shorter].get(token, ROOT) if state != ROOT else ROOT
            waiting.append(child)
    refunds = [
        max(owed[to], min(depth[to], own)) - own for to, own in zip(fallback, owed, strict=True)
    ]
    symbols = range(vocabulary_size + 1)
    arcs = [(ROOT, symbol, 0.0, ROOT) for symbol in symbols if symbol not in children[ROOT]]
    for state, own in enumerate(children):
        arcs += [(state, token, 1.0, child) for token, child in own.items()]
    return Automaton.of(tuple(zip(*arcs, strict=True)), (refunds, fallback), symbols)  # type: ignore[arg-type]
