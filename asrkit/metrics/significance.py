"""Whether two systems' WERs on the same utterances differ, by a paired bootstrap."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

from asrkit.metrics.analysis import resampled_rates

RESAMPLES = 2000
LEVEL = 0.05


@dataclass(frozen=True)
class Difference:
    value: float  # the second WER less the first
    interval: tuple[float, float] | None  # 95%; None with one block, which shows no variation
    p_value: float  # two-sided, and below LEVEL just when the interval leaves out 0
    blocks: int  # how many were resampled

    @property
    def is_significant(self) -> bool:
        return self.p_value < LEVEL


def paired_bootstrap(
    extra_errors: Sequence[int], words: Sequence[int], blocks: Sequence[Hashable]
) -> Difference:
    """For each utterance: the second system's errors less the first's, its words, and its block.

    A block, such as a speaker, is drawn whole. The bootstrap gives the standard error, and
    Student's t the interval: with few blocks, the bootstrap's own percentiles are far too close.
    """
    numbers = {block: n for n, block in enumerate(dict.fromkeys(blocks))}
    places, count = [numbers[block] for block in blocks], len(numbers)
    extra, sizes = (np.bincount(places, x).astype(int) for x in (extra_errors, words))
    total = max(int(sizes.sum()), 1)
    value = int(extra.sum()) / total
    if count < 2:
        return Difference(value, None, 1.0, count)
    if not any(extra_errors):
        return Difference(0.0, (0.0, 0.0), 1.0, count)
    # The order of the rows and of the two systems must not change the draws.
    counts = max(sorted(zip(x.tolist(), sizes.tolist(), strict=True)) for x in (extra, -extra))
    variance = resampled_rates(counts, RESAMPLES).var() * count / (count - 1)
    # A few small counts often agree by chance. McNemar's variance, a coin for each, is the least.
    error = math.sqrt(max(variance, max(np.abs(extra).sum(), 1) / total**2))
    # Unequal blocks count as fewer: Kish's effective sample size.
    freedom = max(total**2 / max(float(np.square(sizes).sum()), 1) - 1, 1)
    margin = float(stdtrit(freedom, 1 - LEVEL / 2)) * error
    p_value = 2 * float(stdtr(freedom, -abs(value) / error))
    return Difference(value, (value - margin, value + margin), p_value, count)
