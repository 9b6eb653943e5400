"""Where a recording may be cut between two words, and how much of the pause each side keeps.

A timestamp is that of a token's frame, and a word may go on for half a second after its last. So
the times only say where to look, and the audio's level says where the speech ends.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import regex

from asrkit.data.audio.levels import HOP
from asrkit.inference.subtitles import Part
from asrkit.segmentation.options import SegmentOptions

CONTEXT = 500  # hops on each side, in which the levels of speech and of the background are found
QUIET = 0.4  # of the way from the background's level to that of speech, in dB
SHORTEST_QUIET = 10  # hops of smoothed levels. The closure of a stop is quiet too, but more briefly
# In seconds. Under music no pause is quiet, but no word lasts for CERTAIN after its timestamps.
CERTAIN, LONGEST_ENDING, LONGEST_ONSET = 0.7, 0.5, 0.25
LONG_WORD, LONGEST_CLOSURE = 0.5, 0.2  # seconds: of timestamps that may span a pause, and of quiet
_PLAIN_WORD = regex.compile(r"\p{P}*[\p{L}\p{M}']+\p{P}*")


class Pause(NamedTuple):
    end: float  # of a segment that comes before it, in seconds
    start: float  # of one that comes after it
    length: float


def pause_between(
    last: float, first: float, levels: np.ndarray, options: SegmentOptions
) -> Pause | None:
    """Between a word's end at `last` and the next one's start at `first`, given smoothed levels."""
    if round(first - last, 3) < options.min_pause:
        return None
    if quiet := _longest_quiet(last, first, levels):
        begins, ends = quiet
    elif first - last >= CERTAIN:
        begins = ends = last + (first - last) * LONGEST_ENDING / (LONGEST_ENDING + LONGEST_ONSET)
    else:
        return None
    middle = (begins + ends) / 2
    end = min(begins, last + LONGEST_ENDING) + options.padding
    start = max(ends, first - LONGEST_ONSET) - options.padding
    return Pause(min(end, middle), max(start, middle), ends - begins)


def without_pause(word: Part, levels: np.ndarray) -> Part:
    """A small model may emit a word's last token after the pause that follows, or its first before.

    A number or a compound may truly hold a pause, as may a word with a syllable on each side of it.
    """
    if word.end - word.start < LONG_WORD or not _PLAIN_WORD.fullmatch(word.word):
        return word
    begins, ends = _longest_quiet(word.start, word.end, levels) or (0.0, 0.0)
    before, after = begins - word.start, word.end - ends
    is_one_sided = min(before, after) <= LONGEST_ONSET and max(before, after) > HOP
    if ends - begins < LONGEST_CLOSURE or not is_one_sided:
        return word
    return replace(word, end=begins) if before > after else replace(word, start=ends)


def outer_pauses(
    first: float, last: float, duration: float, options: SegmentOptions
) -> tuple[Pause, Pause]:
    """Before a recording's first word, which starts at `first`, and after its last one."""
    start = max(0.0, first - LONGEST_ONSET - options.padding)
    end = min(duration, last + LONGEST_ENDING + options.padding)
    return Pause(0.0, start, first), Pause(end, duration, duration - last)


def _longest_quiet(start: float, end: float, levels: np.ndarray) -> tuple[float, float] | None:
    """The start and end of the longest quiet stretch between these times, unless it is brief."""
    low, high = round(start / HOP), round(end / HOP)
    if not len(around := levels[max(0, low - CONTEXT) : high + CONTEXT]):
        return None
    background, speech = np.percentile(around, [2, 90])
    quiet = low + np.flatnonzero(levels[low:high] <= background + QUIET * (speech - background))
    run = max(np.split(quiet, np.flatnonzero(np.diff(quiet) > 1) + 1), key=len)
    return (float(run[0] * HOP), float((run[-1] + 1) * HOP)) if len(run) >= SHORTEST_QUIET else None
