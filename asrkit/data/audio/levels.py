"""The level of audio over time."""

import numpy as np

HOP = 0.01  # seconds, of each level
QUIETEST = -90.0  # dB of full scale; 16 bits hold next to nothing below it
SYLLABLE = 11  # hops, over which levels are smoothed


def levels_of(samples: np.ndarray, rate: int) -> np.ndarray:
    """Each hop's energy in dB, about its own mean so that a DC offset is not taken for sound."""
    starts = (np.arange(round(len(samples) / rate / HOP)) * (rate * HOP)).round().astype(np.int64)
    if not len(starts):
        return np.zeros(0)
    sizes = np.diff(starts, append=len(samples))
    sums = (np.add.reduceat(x, starts, dtype=np.float64) for x in (samples, np.square(samples)))
    mean, mean_square = (total / sizes for total in sums)
    return 10 * np.log10(np.maximum(mean_square - mean**2, 10 ** (QUIETEST / 10)))


def smoothed(levels: np.ndarray, hops: int) -> np.ndarray:
    return np.convolve(np.pad(levels, hops // 2, "edge"), np.ones(hops) / hops, "valid")
