"""Which words of a transcript were spoken, allowing for the recogniser's own errors."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from more_itertools import split_when
from rapidfuzz.distance import Levenshtein

from asrkit.inference.transcript import Word
from asrkit.text.matching import letters_of, match_words, substitutions

LONGEST_ERROR = 4  # words in a row, on either side
LEAST_CONFIDENCE = 0.6  # or an unsure "uh" could stand for any word, such as a heading
# A transcript is of its recording if this share of the shorter side agrees, in runs of so many
# words. Shorter runs agree by chance.
LEAST_SHARE, CONVINCING_RUN = 0.1, 6


class Agreement(NamedTuple):
    """Written words, and the words that the recogniser made of them."""

    written: range
    heard: range
    errors: int = 0  # in characters


def agreements(written: Sequence[str], heard: Sequence[Word], tolerance: float) -> list[Agreement]:
    """In order. A word that is in none was not spoken, or was not written."""
    matches = match_words(written, [word.word for word in heard])
    found = [Agreement(*match) for match in matches]
    for ours, theirs in substitutions(matches, len(written), len(heard), LONGEST_ERROR):
        text, words = [written[n] for n in ours], [heard[n] for n in theirs]
        if is_misrecognised(text, words, tolerance):
            found.append(Agreement(ours, theirs, _distance(text, [x.word for x in words])))
    return sorted(found, key=lambda agreement: agreement.heard.start)


def is_misrecognised(written: list[str], words: list[Word], tolerance: float) -> bool:
    """The surer the recogniser is, the closer its spelling must be to the transcript's."""
    heard = [word.word for word in words]
    ours, theirs, distance = letters_of(written), letters_of(heard), _distance(written, heard)
    if any(map(str.isdigit, ours + theirs)):  # a near number is another number
        return False
    for side, other in ((written, heard), (heard, written)):
        shorter = (side[:n] + side[n + 1 :] for n in range(len(side)) if len(side) > len(other))
        if any(_distance(rest, other) < distance for rest in shorter):
            return False  # one side has a word that the other lacks
    similarity = Levenshtein.normalized_similarity(ours, theirs)
    confidence = fmean(word.confidence for word in words)
    return similarity + tolerance >= max(confidence, LEAST_CONFIDENCE)


def follows(before: Agreement, after: Agreement) -> bool:
    """Whether no word lies between them, on either side."""
    return (before.written.stop, before.heard.stop) == (after.written.start, after.heard.start)


def is_same_speech(found: list[Agreement], written: int, heard: int) -> bool:
    """Of a transcript and a hypothesis with so many words, either of which may cover far more."""
    shorter = min(written, heard)
    runs = split_when(found, lambda before, after: not follows(before, after))
    lengths = (sum(len(agreement.written) for agreement in run) for run in runs)
    least = min(CONVINCING_RUN, shorter / 3)
    return sum(length for length in lengths if length >= least) > LEAST_SHARE * shorter


def _distance(first: Sequence[str], second: Sequence[str]) -> int:
    return Levenshtein.distance(letters_of(first), letters_of(second))
