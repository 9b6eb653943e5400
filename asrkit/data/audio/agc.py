"""Automatic gain control (AGC) for a quiet speaker's turns.

Features that are normalised over a loud turn too would bury them.
"""

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from asrkit.data.audio.levels import HOP, SYLLABLE, levels_of, smoothed

SHORTEST_TURN, SHORTEST_WORD, RAMP = 110, 15, 5  # hops
# In dB below the loudest: what counts as a quiet turn, and the level to which words are raised.
QUIET, NATURAL_RANGE = 20.0, 13.0
MAX_GAIN, ABOVE_FLOOR = 40.0, 8.0  # dB
VOICED_IN_A_TURN, VOICED_IN_A_WORD = 50, 4  # hops
# Pitch is looked for from 60 to 400 Hz, in frames of 40 ms. These are samples at PITCH_RATE.
PITCH_RATE, PITCH_FRAME, PERIODS = 4000, 160, range(10, 67)
APERIODIC = 0.3  # YIN's threshold


def with_agc(samples: np.ndarray, rate: int) -> np.ndarray:
    """`samples` themselves, unless a turn with voiced speech is far below the loudest."""
    if len(levels := levels_of(samples, rate)) <= SHORTEST_TURN:
        return samples
    levels = smoothed(levels, SYLLABLE)
    # A morphological closing: it fills the dips that are shorter than a turn, and moves no edge.
    peaks = np.pad(sliding_window_view(levels, SHORTEST_TURN).max(1), SHORTEST_TURN - 1, "edge")
    envelope = sliding_window_view(peaks, SHORTEST_TURN).min(1)
    # The gain changes only at the dips between words, so that a loud word's decay is not raised.
    is_dip = levels <= np.minimum(*_lowest_beside(levels, SHORTEST_WORD))
    starts = np.union1d(0, np.flatnonzero(is_dip))
    sizes = np.diff(starts, append=len(levels))
    below = levels.max() - np.maximum.reduceat(envelope, starts)
    is_quiet = np.repeat(below >= QUIET, sizes)
    # Speech rises above what comes both before and after it, unlike hum.
    is_voiced = levels > np.maximum(*_lowest_beside(levels, SHORTEST_TURN)) + ABOVE_FLOOR
    if (is_voiced & is_quiet).sum() >= VOICED_IN_A_TURN:  # most audio is spared the pitch search
        is_voiced &= _is_periodic(samples, rate, len(levels))
    if (is_voiced & is_quiet).sum() < VOICED_IN_A_TURN:
        return samples
    is_speech = np.add.reduceat(is_voiced, starts, dtype=int) >= VOICED_IN_A_WORD
    is_speech[below.argmin()] = True
    gains = _gains_of_words(np.clip(below - NATURAL_RANGE, 0, MAX_GAIN), is_speech)
    gains = smoothed(np.repeat(gains, sizes), RAMP)
    centres = (np.arange(len(levels)) + 0.5) * HOP * rate
    factors = np.interp(np.arange(len(samples)), centres, 10 ** (gains / 20))
    offset = samples.mean()  # a DC offset would become a step at each change of gain
    return ((samples - offset) * factors + offset).astype(np.float32)


def _gains_of_words(wanted: np.ndarray, is_speech: np.ndarray) -> np.ndarray:
    """Noise is raised no more than the speech on either side, or a model would make words of it."""
    speech, places = np.flatnonzero(is_speech), np.arange(len(wanted))
    before = speech[np.maximum(np.searchsorted(speech, places, "right") - 1, 0)]
    after = speech[np.minimum(np.searchsorted(speech, places), len(speech) - 1)]
    return np.minimum.reduce([wanted, wanted[before], wanted[after]])


def _lowest_beside(levels: np.ndarray, hops: int) -> tuple[np.ndarray, np.ndarray]:
    """For each hop, the lowest level from `hops` before up to it, and from it to `hops` after."""
    lowest = sliding_window_view(np.pad(levels, hops, "edge"), hops + 1).min(1)
    return lowest[:-hops], lowest[hops:]


def _is_periodic(samples: np.ndarray, rate: int, hops: int) -> np.ndarray:
    """For each hop, by YIN's cumulative mean normalised difference."""
    step, size = round(HOP * PITCH_RATE), PITCH_FRAME + PERIODS.stop
    padded = np.pad(soxr.resample(samples, rate, PITCH_RATE), ((size - step) // 2, size))
    frames = sliding_window_view(padded, size)[::step][:hops]
    lags = np.arange(1, PERIODS.stop)
    changes = (frames[:, lag : lag + PITCH_FRAME] - frames[:, :PITCH_FRAME] for lag in lags)
    differences = np.stack([np.square(change).sum(1) for change in changes], axis=1)
    is_dip = differences * lags < APERIODIC * differences.cumsum(1)
    return is_dip[:, PERIODS.start - 1 :].any(1)
