"""Several corpora in one epoch, each with the fraction of its audio that the user chose."""

import math
from collections.abc import Sequence

import numpy as np

MIX_STREAM = 3  # keeps these draws apart from the plan's and the augmentation's


def passes_per_epoch(
    seconds: Sequence[float], weights: Sequence[float] | None, temperature: float
) -> np.ndarray:
    """How often an epoch goes through each corpus. It has as much audio as all of them together."""
    sizes = np.array(seconds)
    if weights is None and temperature == 1:
        return np.ones(len(sizes))
    parts = (sizes / sizes.max()) ** (1 / temperature) if weights is None else np.array(weights)
    return parts / parts.sum() * sizes.sum() / sizes


def mixed_rows(
    corpora: Sequence[np.ndarray], passes: np.ndarray, seed: int, epoch: int
) -> np.ndarray:
    """An epoch's rows, in ascending order, from each corpus's usable rows.

    A corpus is an endless run of shuffled passes, of which each epoch takes the next slice. So no
    utterance comes again before all the others of its corpus have come.
    """
    chosen = [np.zeros(0, np.int64)]
    for number, (rows, rate) in enumerate(zip(corpora, passes, strict=True)):
        size = len(rows)
        start, stop = (math.ceil(edge * rate * size - 1e-6) for edge in (epoch, epoch + 1))
        for run in range(start // size, -(-stop // size)):
            part = range(size)[max(0, start - run * size) : stop - run * size]
            random = np.random.default_rng([seed, run, MIX_STREAM, number])
            chosen.append(rows if len(part) == size else random.permutation(rows)[part])
    return np.sort(np.concatenate(chosen))
