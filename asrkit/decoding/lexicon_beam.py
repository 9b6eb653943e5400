"""CTC prefix beam search over the words of a pronunciation lexicon."""

import heapq
import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from asrkit.decoding.greedy import greedy_ctc, non_blank_log_probs
from asrkit.decoding.lm.fusion import Fusion
from asrkit.types import Hypothesis, Padded

if TYPE_CHECKING:
    from asrkit.text.lexicon import Lexicon

DEFAULT_BEAM = 16
PRIOR_WEIGHT = 0.5
NO_PHONE = -1


class Trie:
    """A lexicon's pronunciations by prefix, with each word's weighted unigram log-probability."""

    def __init__(self, lexicon: "Lexicon") -> None:
        self.words, self.silence = [*lexicon.entries], lexicon.silence
        # Witten-Bell smoothing, so that a word which training never saw can still be recognised.
        counts = np.array([lexicon.counts.get(word, 0) for word in self.words], float)
        counts += max(len(lexicon.counts), 1) / len(counts)
        priors = PRIOR_WEIGHT * np.log(counts / counts.sum())
        self.priors: list[float] = priors.tolist()
        self.sorted = sorted(
            (phones, word)
            for word, own in enumerate(lexicon.entries.values())
            for phones in own
            if phones != [self.silence]  # Kaldi's !SIL is no word
        )
        self.sorted_priors = priors[[word for _, word in self.sorted]]
        self.root = Node(self, 0, len(self.sorted), 0)
        self.after_silence = Node(self, 0, len(self.sorted), 0)  # where no second one may follow


@lru_cache(maxsize=1)  # each validation asks for it again
def trie_of(lexicon: "Lexicon") -> Trie:
    return Trie(lexicon)


class Node:
    """A run of `Trie.sorted` that shares its first `depth` phones. It grows when it is visited."""

    def __init__(self, trie: Trie, start: int, stop: int, depth: int) -> None:
        self.trie, self.depth = trie, depth
        longer = bisect_left(trie.sorted, True, start, stop, key=lambda x: len(x[0]) > depth)
        self.words = [word for _, word in trie.sorted[start:longer]]  # that end here
        self.longer = range(longer, stop)
        # The best prior still to come, so that unfinished words compete fairly with whole ones.
        self.lookahead = (
            float(trie.sorted_priors[longer:stop].max(initial=-math.inf)) if depth else 0.0
        )

    @cached_property
    def children(self) -> dict[int, "Node"]:
        found, start, stop, entries = {}, self.longer.start, self.longer.stop, self.trie.sorted
        while start < stop:
            phone = entries[start][0][self.depth]
            end = bisect_right(entries, phone, start, stop, key=lambda x: x[0][self.depth])
            found[phone], start = Node(self.trie, start, end, self.depth + 1), end
        return found


class Emission(NamedTuple):
    """A phone, in a list that is linked backwards."""

    before: "Emission | None"
    phone: int
    frame: int
    word: int | None  # that it ends


@dataclass(slots=True)
class Prefix:
    """All paths with the same whole words, place in the trie, and last phone."""

    history: int  # the same number for the same words
    lm_states: tuple[int, ...]
    lm_score: float  # of its whole words, with their priors
    node: Node
    last: int
    path: Emission | None  # from the likeliest way to it, for the timestamps
    path_score: float = -math.inf
    in_blank: float = -math.inf
    in_phone: float = -math.inf
    total: float = -math.inf


def beam_lexicon(
    log_probs: Padded, trie: Trie, width: int, count: int = 1, fusion: Fusion | None = None
) -> list[Hypothesis]:
    """The best `count` word sequences for each of (B, T, V + 1), from a beam of `width`.

    A sequence sums its paths over all pronunciations and optional silences. `fusion` is over words.
    """
    found = []
    for values, greedy in zip(log_probs.unbind(), greedy_ctc(log_probs), strict=True):
        best, *others = LexiconSearch(trie, width, count, fusion).run(values.cpu())
        found.append(replace(best, runners_up=others, greedy=greedy))
    return found


class LexiconSearch:
    """The search of one utterance."""

    def __init__(self, trie: Trie, width: int, count: int, fusion: Fusion | None) -> None:
        self.trie, self.width, self.count, self.fusion = trie, width, count, fusion
        # By history and word: the longer history, its language model's states, and its score.
        self.histories: dict[tuple[int, int], tuple[int, tuple[int, ...], float]] = {}

    def run(self, log_probs: Tensor) -> list[Hypothesis]:
        """Best first, for (T, V + 1)."""
        states = tuple(part.start for part, _ in self.fusion.parts) if self.fusion else ()
        beam = [Prefix(0, states, 0.0, self.trie.root, NO_PHONE, None, in_blank=0.0, total=0.0)]
        by_probability = log_probs[:, :-1].argsort(descending=True).tolist()
        for frame, (row, phones) in enumerate(zip(log_probs.tolist(), by_probability, strict=True)):
            beam = self.pruned(self.advanced(beam, frame, row, phones))
        ends: dict[int, tuple[float, Emission | None]] = {}
        for prefix in (x for x in beam if not x.node.depth):  # the best of a history comes first
            ending = self.fusion.step(prefix.lm_states, None)[0] if self.fusion else 0.0
            score, path = ends.get(prefix.history, (-math.inf, prefix.path))
            ends[prefix.history] = log_add(score, prefix.total + prefix.lm_score + ending), path
        of_phones = non_blank_log_probs(log_probs, log_probs.shape[1] - 1).tolist()
        best = heapq.nlargest(self.count, ends.values(), key=itemgetter(0))
        return [self.hypothesis(path, score, of_phones) for score, path in best]

    def advanced(
        self, beam: list[Prefix], frame: int, row: list[float], phones: list[int]
    ) -> list[Prefix]:
        """The prefixes after one more frame, whose `phones` are in order of probability."""
        trie, found = self.trie, {}
        floor = Floor(self.width)
        for old in beam:
            repeats = old.in_phone + row[old.last]
            new = Prefix(old.history, old.lm_states, old.lm_score, old.node, old.last, old.path)
            new.in_blank, new.in_phone = old.total + row[-1], repeats
            new.total = new.path_score = log_add(new.in_blank, repeats)
            found[old.history, old.node, old.last] = new
            floor.add(new)

        def reach(old: Prefix, phone: int, score: float, node: Node, word: int | None) -> None:
            words = (old.history, old.lm_states, old.lm_score)
            history, states, lm_score = words if word is None else self.followed(old, word)
            if (new := found.get((history, node, phone))) is None:
                if node.depth and score + lm_score + node.lookahead < floor.score:
                    return
                new = found[history, node, phone] = Prefix(
                    history, states, lm_score, node, phone, None
                )
            new.in_phone, new.total = log_add(new.in_phone, score), log_add(new.total, score)
            if score > new.path_score:
                new.path, new.path_score = Emission(old.path, phone, frame, word), score
            floor.add(new)

        for old in beam:
            children, best_case = old.node.children, old.total + old.lm_score + old.node.lookahead
            for phone in phones:
                if best_case + row[phone] < floor.score:
                    break
                # The same phone twice needs a blank between.
                score = (old.in_blank if phone == old.last else old.total) + row[phone]
                if score == -math.inf:
                    continue
                if phone == trie.silence and old.node is trie.root:
                    reach(old, phone, score, trie.after_silence, None)
                if child := children.get(phone):
                    if child.longer:
                        reach(old, phone, score, child, None)
                    for word in child.words:
                        reach(old, phone, score, trie.root, word)
        return [*found.values()]

    def followed(self, prefix: Prefix, word: int) -> tuple[int, tuple[int, ...], float]:
        if (key := (prefix.history, word)) not in self.histories:
            score, states = self.fusion.step(prefix.lm_states, word) if self.fusion else (0.0, ())
            score += prefix.lm_score + self.trie.priors[word]
            self.histories[key] = len(self.histories) + 1, states, score
        return self.histories[key]

    def pruned(self, prefixes: list[Prefix]) -> list[Prefix]:
        """The best `width` states, and the best one between words, so that the search can end.

        Prefixes in one state have the same future, so only `count` are kept. Homophones early in
        an utterance would otherwise fill the beam.
        """
        kept: list[Prefix] = []
        in_state: dict[object, int] = {}
        can_end = False
        for prefix in sorted(prefixes, key=rank, reverse=True):
            state, is_between_words = state_of(prefix), not prefix.node.depth
            has_room = len(in_state) < self.width or (is_between_words and not can_end)
            if in_state[state] < self.count if state in in_state else has_room:
                in_state[state] = in_state.get(state, 0) + 1
                kept.append(prefix)
                can_end |= is_between_words
        return kept

    def hypothesis(
        self, last: Emission | None, score: float, log_probs: list[list[float]]
    ) -> Hypothesis:
        path = []
        while last:
            path.append(last)
            last = last.before
        path.reverse()
        words, start = [], 0
        for stop, emission in enumerate(path, start=1):
            if emission.word is not None:
                start += stop - start > 1 and path[start].phone == self.trie.silence
                words.append((self.trie.words[emission.word], slice(start, stop)))
                start = stop
        of_phones = [log_probs[x.frame][x.phone] for x in path]
        frames = [x.frame for x in path]
        return Hypothesis([x.phone for x in path], frames, of_phones, score, words=words)


class Floor:
    """A score that `width` states have reached in this frame. A prefix under it would be pruned."""

    def __init__(self, width: int) -> None:
        self.width, self.score = width, -math.inf
        self.best: list[float] = []
        self.states: set[object] = set()

    def add(self, prefix: Prefix) -> None:
        if (own := rank(prefix)) > self.score and (state := state_of(prefix)) not in self.states:
            self.states.add(state)
            push = heapq.heappush if len(self.best) < self.width else heapq.heappushpop
            push(self.best, own)
            if len(self.best) == self.width:
                self.score = self.best[0]


def rank(prefix: Prefix) -> float:
    return prefix.total + prefix.lm_score + prefix.node.lookahead


def state_of(prefix: Prefix) -> object:
    return prefix.lm_states, prefix.node, prefix.last


def log_add(a: float, b: float) -> float:
    low, high = (a, b) if a < b else (b, a)
    return high if low == -math.inf else high + math.log1p(math.exp(low - high))
