"""Energy-based voice activity detection (VAD): cut long audio into chunks at its pauses."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from asrkit.data.audio.levels import HOP, QUIETEST, SYLLABLE, levels_of, smoothed
from asrkit.data.audio.loading import load_blocks, native_rate
from asrkit.data.records import Utterance

RATE = 8000  # at which levels are measured, unless the file's own has whole hops
# In dB. Silence varies by less than STEADY, as no speech does at any level. Steady sound that is
# not far below the loudest may have speech under it.
STEADY, BELOW_LOUDEST = 6.0, 20.0
SHORTEST_SILENCE, MARGIN = 100, 20  # hops: of a silence that is left out, and kept at its ends
PAUSES = (SYLLABLE, 41)  # hops. A cut must be quiet over both: so it prefers a long pause to a stop


def chunks_of(utterance: Utterance, window: float, differing: set[str]) -> list[Utterance]:
    """The utterance's chunks, each of at most `window` seconds. Bad audio raises `RowError`."""
    levels = measure_levels(utterance, differing)
    return [utterance.part(start, end) for start, end in find_chunks(levels, window)]


def measure_levels(utterance: Utterance, differing: set[str] | None = None) -> np.ndarray:
    """Of each hop, without holding all the samples. Bad audio raises `RowError`."""
    rate = native_rate(utterance)
    rate = rate if rate % 100 == 0 and utterance.speed == 1 else RATE
    blocks = load_blocks(utterance, rate, differing)
    return np.concatenate([levels_of(block, rate) for block in blocks])


def find_chunks(levels: np.ndarray, window: float) -> list[tuple[float, float]]:
    """Each chunk's start and end, in seconds."""
    if not len(levels):
        return []
    longest = int(window / HOP + 1e-6)
    loudness = np.add(*(smoothed(levels, hops) for hops in PAUSES))
    chunks = []
    for start, end in _speech_regions(levels):
        while end - start > longest:
            # Neither this chunk nor the last is left with less than a third of the window.
            first, last = start + longest // 3, min(start + longest, end - longest // 3)
            cut = last - int(loudness[first : last + 1][::-1].argmin())
            chunks.append((start * HOP, cut * HOP))
            start = cut
        chunks.append((start * HOP, end * HOP))
    return chunks


def _speech_regions(levels: np.ndarray) -> Iterator[tuple[int, int]]:
    """In hops. Silence is left out, since feature normalisation would turn it into loud noise."""
    smooth, span = smoothed(levels, SYLLABLE), min(SHORTEST_SILENCE, len(levels))
    spans = sliding_window_view(smooth, span)
    highest, loudest_silence = spans.max(1), max(QUIETEST, smooth.max() - BELOW_LOUDEST) + 1e-6
    starts_silence = (highest - spans.min(1) < STEADY) & (highest < loudest_silence)
    sound = np.flatnonzero(np.convolve(starts_silence, np.ones(span)) == 0)
    for run in np.split(sound, np.flatnonzero(np.diff(sound) > 1) + 1):
        if len(run) > SYLLABLE or (len(run) and not _is_step(smooth, run[0], run[-1])):
            yield max(0, int(run[0]) - MARGIN), min(len(levels), int(run[-1]) + 1 + MARGIN)


def _is_step(levels: np.ndarray, first: int, last: int) -> bool:
    """Whether these hops only lead from one noise floor to another."""
    is_inside = first > 0 and last + 1 < len(levels)
    return is_inside and levels[first : last + 1].max() <= max(levels[first - 1], levels[last + 1])
