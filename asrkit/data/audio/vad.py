"""Energy-based voice activity detection (VAD): cut long audio into chunks at its pauses."""

from collections.abc import Iterator

import numpy as np

from asrkit.data.audio.loading import load_blocks, native_rate
from asrkit.data.records import Utterance

HOP = 0.01  # seconds, of each level
RATE = 8000  # at which levels are measured
QUIETEST = -90.0  # dB of full scale; 16 bits hold next to nothing below it
SILENT_BELOW_LOUDEST = 60.0  # dB
# Steady noise is silence too, if it is this near the noise floor and this far below the peak (dB).
ABOVE_FLOOR, NOISE_BELOW_LOUDEST, FLOOR_QUANTILE = 6.0, 20.0, 0.2
SHORTEST_SILENCE, MARGIN = 100, 20  # hops: of a silence that is left out, and kept at its ends
PAUSES = (11, 41)  # hops. A cut must be quiet over both: so it prefers a long pause to a stop


def chunks_of(utterance: Utterance, window: float) -> list[Utterance]:
    """The utterance's chunks, each of at most `window` seconds. Bad audio raises `RowError`."""
    rate = native_rate(utterance)
    rate = rate if rate % 100 == 0 and utterance.speed == 1 else RATE
    levels = np.concatenate([levels_of(block, rate) for block in load_blocks(utterance, rate)])
    return [utterance.part(start, end) for start, end in find_chunks(levels, window)]


def levels_of(samples: np.ndarray, rate: int) -> np.ndarray:
    """Each hop's energy in dB, about its own mean so that a DC offset is not taken for sound."""
    starts = (np.arange(round(len(samples) / rate / HOP)) * (rate * HOP)).round().astype(np.int64)
    if not len(starts):
        return np.zeros(0)
    sizes = np.diff(starts, append=len(samples))
    sums = (np.add.reduceat(x, starts, dtype=np.float64) for x in (samples, np.square(samples)))
    mean, mean_square = (total / sizes for total in sums)
    return 10 * np.log10(np.maximum(mean_square - mean**2, 10 ** (QUIETEST / 10)))


def find_chunks(levels: np.ndarray, window: float) -> list[tuple[float, float]]:
    """Each chunk's start and end, in seconds."""
    if not len(levels):
        return []
    longest = int(window / HOP + 1e-6)
    loudness = np.add(*(_smoothed(levels, hops) for hops in PAUSES))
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
    smooth = _smoothed(levels, PAUSES[0])
    is_loud = levels > max(QUIETEST, smooth.max() - SILENT_BELOW_LOUDEST) + 1e-6
    if is_loud.any():
        floor = np.quantile(levels[is_loud], FLOOR_QUANTILE)
        is_loud &= np.maximum(smooth, levels - ABOVE_FLOOR) > min(
            floor + ABOVE_FLOOR, smooth.max() - NOISE_BELOW_LOUDEST
        )
    loud = np.flatnonzero(is_loud)
    for run in np.split(loud, np.flatnonzero(np.diff(loud) > SHORTEST_SILENCE) + 1):
        if len(run):
            yield max(0, int(run[0]) - MARGIN), min(len(levels), int(run[-1]) + 1 + MARGIN)


def _smoothed(levels: np.ndarray, hops: int) -> np.ndarray:
    return np.convolve(np.pad(levels, hops // 2, "edge"), np.ones(hops) / hops, "valid")
