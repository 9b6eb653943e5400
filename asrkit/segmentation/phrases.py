"""A recording as phrases: the speech between two pauses, with its text if that agrees."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile

import numpy as np

from asrkit.inference.formats import with_times
from asrkit.inference.subtitles import Part, parts_of
from asrkit.inference.transcript import Transcript
from asrkit.segmentation.agreement import Agreement, follows
from asrkit.segmentation.loose_text import LooseText
from asrkit.segmentation.options import SegmentOptions
from asrkit.segmentation.pauses import outer_pauses, pause_between, without_pause
from asrkit.segmentation.tally import Reason
from asrkit.text.matching import tokens_of

MOST_MISSED = 2  # words in a row that a recogniser may pass over, with no gap in its timestamps


@dataclass(frozen=True)
class Phrase:
    start: float  # in seconds, with padding
    end: float
    pause: float  # the seconds of quiet after it
    heard: range
    written: range = range(0)
    errors: int = 0  # in characters
    fault: Reason | None = None


def timed_words(hypothesis: Transcript, duration: float) -> list[Part]:
    """Punctuation that stands alone joins the word before it, since its time means nothing."""
    words: list[Part] = []
    for part in parts_of(with_times(hypothesis, duration), channel=1):
        if tokens_of(part.word):
            words.append(part)
        elif words:
            words[-1] = replace(words[-1], word=words[-1].word + part.gap + part.word)
    return words


def find_phrases(
    words: Sequence[Part],
    found: list[Agreement],
    levels: np.ndarray,
    duration: float,
    options: SegmentOptions,
) -> list[Phrase]:
    """Words that are one written word, as those of a number are, stay in one phrase."""
    words = [without_pause(word, levels) for word in words]
    inside = {place for agreement in found for place in agreement.heard[1:]}
    first, last = outer_pauses(words[0].start, words[-1].end, duration, options)
    pauses = [(0, first)]
    for place, (before, after) in enumerate(pairwise(words), start=1):
        pause = None if place in inside else pause_between(before.end, after.start, levels, options)
        if pause:
            pauses.append((place, pause))
    return [
        Phrase(before.start, after.end, after.length, range(start, stop))
        for (start, before), (stop, after) in pairwise([*pauses, (len(words), last)])
    ]


def with_text(phrases: list[Phrase], found: list[Agreement], text: LooseText) -> Iterator[Phrase]:
    """Each phrase with its written words, or with the reason why it has none."""
    count, place = len(text.spans), 0
    for phrase in phrases:
        first = place
        while place < len(found) and found[place].heard.start < phrase.heard.stop:
            place += 1
        own = found[first:place]
        agreed = sum(len(agreement.heard) for agreement in own)
        if agreed < len(phrase.heard) or not all(map(follows, own, own[1:])):
            is_written = 2 * agreed >= len(phrase.heard)
            yield replace(phrase, fault=Reason.DIFFERS if is_written else Reason.UNWRITTEN)
            continue
        written = range(own[0].written.start, own[-1].written.stop)
        before = range(written.start, found[first - 1].written.stop if first else 0, -1)
        after = range(written.stop, found[place].written.start if place < len(found) else count)
        if _may_be_missed(text, before) or _may_be_missed(text, after):
            yield replace(phrase, fault=Reason.DIFFERS)
        else:
            yield replace(phrase, written=written, errors=sum(x.errors for x in own))


def _may_be_missed(text: LooseText, unheard: range) -> bool:
    """Whether a few words of a phrase's own sentence were not heard, and may be in its audio.

    `unheard` has the places between words, from the phrase's edge to the next word that agrees.
    """
    return (
        0 < len([*takewhile(lambda word: not text.starts_sentence(word), unheard)]) <= MOST_MISSED
    )
