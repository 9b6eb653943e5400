"""Where a recording may be cut between two words, and how much of the pause each side keeps.

A timestamp is that of a token's frame, and a word may go on for half a second after its last. So
the times only say where to look, and the audio's level says where the speech ends.
"""

from typing import NamedTuple

import numpy as np

from asrkit.data.audio.levels import HOP
from asrkit.segmentation.options import SegmentOptions

CONTEXT = 500  # hops on each side, in which the levels of speech and of the background are found
QUIET = 0.4  # of the way from the background's level to that of speech, in dB
SHORTEST_QUIET = 10  # hops of smoothed levels. The closure of a stop is quiet too, but more briefly
# In seconds. Under music no pause is quiet, but no word lasts for CERTAIN after its timestamps.
CERTAIN, LONGEST_ENDING, LONGEST_ONSET = 0.7, 0.5, 0.25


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
    low, high = round(last / HOP), round(first / HOP)
    if not len(around := levels[max(0, low - CONTEXT) : high + CONTEXT]):
        return None
    background, speech = np.percentile(around, [2, 90])
    quiet = low + np.flatnonzero(levels[low:high] <= background + QUIET * (speech - background))
    run = max(np.split(quiet, np.flatnonzero(np.diff(quiet) > 1) + 1), key=len)
    if len(run) >= SHORTEST_QUIET:
        begins, ends = float(run[0] * HOP), float((run[-1] + 1) * HOP)
    elif first - last >= CERTAIN:
        begins = ends = last + (first - last) * LONGEST_ENDING / (LONGEST_ENDING + LONGEST_ONSET)
    else:
        return None
    middle = (begins + ends) / 2
    end = min(begins, last + LONGEST_ENDING) + options.padding
    start = max(ends, first - LONGEST_ONSET) - options.padding
    return Pause(min(end, middle), max(start, middle), ends - begins)


def outer_pauses(
    first: float, last: float, duration: float, options: SegmentOptions
) -> tuple[Pause, Pause]:
    """Before a recording's first word, which starts at `first`, and after its last one."""
    start = max(0.0, first - LONGEST_ONSET - options.padding)
    end = min(duration, last + LONGEST_ENDING + options.padding)
    return Pause(0.0, start, first), Pause(end, duration, duration - last)
