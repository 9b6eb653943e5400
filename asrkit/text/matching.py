"""Find the words that a hypothesis shares with a loose transcript of the same speech.

Either may lack long passages of the other. One edit distance over the whole would then pair
common words at random, so it is only taken between anchors: n-grams that each side has once.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import regex
from rapidfuzz.distance import Levenshtein

from asrkit.cjk import UNSPACED
from asrkit.text.normalization import FOR_SCORES, english, normalized_words

ANCHOR_LENGTHS = (3, 6, 12)  # the longer are for a small vocabulary, in which few trigrams are rare
LONGEST_RESPELLING = 12  # words, such as those of a number that is read out
_TOKEN = regex.compile(rf"(?={UNSPACED.pattern})\X|(?:(?!{UNSPACED.pattern})\S)+")
_NO_BRACKETS = str.maketrans("", "", "()[]<>")

Pair = tuple[int, int]  # a place in the reference, and one in the hypothesis


class Match(NamedTuple):
    """The places of words that agree. Most are one of each, but "twenty-one" may be two or "21"."""

    reference: range
    hypothesis: range


@lru_cache(maxsize=2**16)
def tokens_of(word: str) -> tuple[str, ...]:
    """What is compared of a word: its normalised parts, or in an unspaced script characters."""
    parts = normalized_words(word, ("unicode", "case", "punctuation"), FOR_SCORES)
    # Case folding cannot tell from one word whether it is Turkish, where I is a dotless i.
    text = " ".join(parts).replace("'", "").replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")
    return tuple(_TOKEN.findall(text))


def match_words(reference: Sequence[str], hypothesis: Sequence[str]) -> list[Match]:
    """The matches of two lists of words as they are written, in the order of both.

    Common words also match by chance, so only a run of several matches shows the same speech.
    """
    matches = [*_whole_words(reference, hypothesis)]
    for gap in substitutions(matches, len(reference), len(hypothesis), LONGEST_RESPELLING):
        written, heard = [reference[n] for n in gap[0]], [hypothesis[n] for n in gap[1]]
        if _is_respelling(written, heard):
            matches.append(gap)
    return sorted(matches, key=lambda match: match.reference.start)


def between(before: Match, after: Match) -> Match:
    """The words of each side that lie between two matches."""
    return Match(*(range(a.stop, b.start) for a, b in zip(before, after, strict=True)))


def substitutions(matches: list[Match], written: int, heard: int, longest: int) -> list[Match]:
    """Of two texts with so many words, the gaps in which each has from one to `longest`."""
    first, last = Match(range(0), range(0)), Match(range(written, written), range(heard, heard))
    gaps = map(between, [first, *matches], [*matches, last])
    return [gap for gap in gaps if all(0 < len(side) <= longest for side in gap)]


def letters_of(words: Sequence[str]) -> str:
    """Normalised and without spaces."""
    return "".join(token for word in words for token in tokens_of(word))


def _is_respelling(written: Sequence[str], heard: Sequence[str]) -> bool:
    """Whether they differ only in spaces, or in English in numbers, titles and British spelling."""
    if letters_of(written) == letters_of(heard):
        return bool(letters_of(written))
    # The normaliser would delete what is in brackets, and fillers such as "um".
    sides = [" ".join(words).translate(_NO_BRACKETS) for words in (written, heard)]
    first, second = (english(side).replace(" ", "") for side in sides)
    words = filter(tokens_of, " ".join(sides).split())
    return bool(first) and first == second and all(map(english, words))


def _whole_words(reference: Sequence[str], hypothesis: Sequence[str]) -> Iterator[Match]:
    """The smallest groups of words all of whose tokens are paired with each other's."""
    numbers: dict[str, int] = {}
    ours, theirs = (
        [numbers.setdefault(token, len(numbers)) for word in words for token in tokens_of(word)]
        for words in (reference, hypothesis)
    )
    # The word of each token. The last item stands both before the first token and after the last.
    our_words, their_words = (
        [*(n for n, word in enumerate(words) for _ in tokens_of(word)), -1]
        for words in (reference, hypothesis)
    )

    def starts_words(i: int, j: int) -> bool:
        return our_words[i - 1] != our_words[i] and their_words[j - 1] != their_words[j]

    start, expected = None, (0, 0)
    for i, j in _equal_tokens(ours, theirs):
        if starts_words(i, j):
            start = our_words[i], their_words[j]
        elif (i, j) != expected:
            start = None
        expected = i + 1, j + 1
        if start and starts_words(*expected):
            yield Match(range(start[0], our_words[i] + 1), range(start[1], their_words[j] + 1))


def _equal_tokens(ours: list[int], theirs: list[int]) -> list[Pair]:
    """In order. An n-gram that is not unique in the whole may be so between two anchors."""
    pairs: list[Pair] = []
    gaps = [(0, 0, len(ours), len(theirs))]
    while gaps:
        i, j, our_end, their_end = gaps.pop()
        # A run of equal tokens that has an anchor is trusted to its ends.
        while i and i < our_end and j < their_end and ours[i] == theirs[j]:
            pairs.append((i, j))
            i, j = i + 1, j + 1
        is_anchored = our_end < len(ours)
        while is_anchored and i < our_end and j < their_end:
            if ours[our_end - 1] != theirs[their_end - 1]:
                break
            our_end, their_end = our_end - 1, their_end - 1
            pairs.append((our_end, their_end))
        first, second = ours[i:our_end], theirs[j:their_end]
        if anchors := [(i + a, j + b) for a, b in _longest_chain(_anchors(first, second))]:
            pairs += anchors
            for (a, b), (c, d) in pairwise([(i - 1, j - 1), *anchors, (our_end, their_end)]):
                if c - a > 1 and d - b > 1:
                    gaps.append((a + 1, b + 1, c, d))
        else:
            for a, b, size in Levenshtein.opcodes(first, second).as_matching_blocks():
                pairs += [(i + a + n, j + b + n) for n in range(size)]
    return sorted(pairs)


def _anchors(ours: list[int], theirs: list[int]) -> set[Pair]:
    """The starts of the n-grams that each side has once."""
    anchors: set[Pair] = set()
    for length in ANCHOR_LENGTHS:
        first, second = _unique_ngrams(ours, length), _unique_ngrams(theirs, length)
        anchors.update((first[ngram], second[ngram]) for ngram in first.keys() & second.keys())
    return anchors


def _unique_ngrams(tokens: list[int], length: int) -> dict[tuple[int, ...], int]:
    starts: dict[tuple[int, ...], int] = {}
    for start, ngram in enumerate(zip(*(tokens[n:] for n in range(length)), strict=False)):
        starts[ngram] = -1 if ngram in starts else start
    return {ngram: start for ngram, start in starts.items() if start >= 0}


def _longest_chain(pairs: set[Pair]) -> list[Pair]:
    """The most pairs that rise on both sides: a longest increasing subsequence."""
    ends: list[Pair] = []  # for each length, the lowest end of a chain of that length
    previous: dict[Pair, Pair] = {}
    for pair in sorted(pairs, key=lambda pair: (pair[0], -pair[1])):
        length = bisect_left(ends, pair[1], key=lambda end: end[1])
        if length:
            previous[pair] = ends[length - 1]
        ends[length : length + 1] = [pair]
    chain = ends[-1:]
    while chain and chain[-1] in previous:
        chain.append(previous[chain[-1]])
    return chain[::-1]
