"""The level of audio over time, and automatic gain control (AGC) by it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

HOP = 0.01  # seconds, of each level
QUIETEST = -90.0  # dB of full scale; 16 bits hold next to nothing below it
SYLLABLE = 11  # hops, over which levels are smoothed
SHORTEST_TURN, SHORTEST_WORD, RAMP = 110, 15, 5  # hops
# In dB: the range that one voice keeps, and the most by which a quieter one is raised.
NATURAL_RANGE, MAX_GAIN = 10.0, 40.0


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


def with_agc(samples: np.ndarray, rate: int) -> np.ndarray:
    """Raise quiet turns, which features that are normalised over a loud turn too would bury."""
    if len(levels := levels_of(samples, rate)) <= SHORTEST_TURN:
        return samples
    levels = smoothed(levels, SYLLABLE)
    # A morphological closing: it fills the dips that are shorter than a turn, and moves no edge.
    peaks = np.pad(sliding_window_view(levels, SHORTEST_TURN).max(1), SHORTEST_TURN - 1, "edge")
    envelope = sliding_window_view(peaks, SHORTEST_TURN).min(1)
    # The gain changes only at the dips between words, so that a loud word's decay is not raised.
    nearby = sliding_window_view(np.pad(levels, SHORTEST_WORD, "edge"), 2 * SHORTEST_WORD + 1)
    dips = np.union1d(0, np.flatnonzero(levels <= nearby.min(1)))
    of_words = np.maximum.reduceat(envelope, dips)
    gains = np.clip(levels.max() - NATURAL_RANGE - of_words, 0, MAX_GAIN)
    if not gains.any():
        return samples
    gains = smoothed(np.repeat(gains, np.diff(dips, append=len(levels))), RAMP)
    centres = (np.arange(len(levels)) + 0.5) * HOP * rate
    factors = np.interp(np.arange(len(samples)), centres, 10 ** (gains / 20))
    offset = samples.mean()  # a DC offset would become a step at each change of gain
    return ((samples - offset) * factors + offset).astype(np.float32)
