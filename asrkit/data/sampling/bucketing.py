"""Group rows of similar length into batches, with lhotse's sampler."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from lhotse.dataset.sampling import DynamicBucketingSampler
from lhotse.dataset.sampling.base import SamplingConstraint


def bucket(
    order: np.ndarray, *, durations: np.ndarray, batch_duration: float, buckets: int
) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """Batch the rows in `order`. Returns the full batches' rows and bounds, and the other rows."""
    # An overlong utterance is a batch of its own either way; capped, it draws no warning.
    capped = np.minimum(durations[order], batch_duration)
    # A bucket that cannot fill a batch would give its rows the same neighbours in every epoch.
    buckets = min(buckets, int(capped.sum() / batch_duration))
    sampler = DynamicBucketingSampler(
        _CutProxies(order, capped),
        constraint=PaddedSeconds(batch_duration),
        num_buckets=buckets,
        duration_bins=None if buckets > 1 else [],  # it cannot estimate a single bucket
        sync_buckets=True,  # without it, the sampler loses rows at the end
        world_size=1,
        rank=0,
    )
    batched, bounds, left = [], [0], []
    for batch in sampler:
        rows, longest = [row.id for row in batch], max(row.duration for row in batch)
        if (len(rows) + 1) * longest <= batch_duration:  # what remained of a bucket
            left += rows
            continue
        if len(rows) * longest > batch_duration:
            # lhotse checks the limit only after adding an utterance, so the last can break it.
            left.append(rows.pop())
        batched += rows
        bounds.append(len(batched))
    return (np.array(batched, np.int64), np.array(bounds, np.int64)), np.array(left, np.int64)


@dataclass(slots=True)
class _CutProxy:
    """All that lhotse's sampler touches of a cut."""

    id: int
    duration: float
    dataloading_info: object = None


@dataclass(frozen=True)
class _CutProxies(Iterable[_CutProxy]):
    """A lazy iterable and not an iterator, since the sampler goes over its input twice."""

    rows: np.ndarray
    durations: np.ndarray

    def __iter__(self) -> Iterator[_CutProxy]:
        return map(_CutProxy, map(int, self.rows), map(float, self.durations))


@dataclass(slots=True)
class PaddedSeconds(SamplingConstraint):
    """What lhotse's `TimeConstraint(max_duration=limit)` decides, in two thirds of the time."""

    limit: float
    count: int = 0
    longest: float = 0.0

    def add(self, example: _CutProxy) -> None:
        self.count += 1
        if example.duration > self.longest:
            self.longest = example.duration

    def exceeded(self) -> bool:
        return self.count * self.longest > self.limit

    def close_to_exceeding(self) -> bool:
        return (self.count + 1) * self.longest > self.limit

    def reset(self) -> None:
        self.count, self.longest = 0, 0.0

    def measure_length(self, example: _CutProxy) -> float:
        return example.duration

    def select_bucket(self, buckets: list[float], example: _CutProxy) -> int:
        return bisect_left(buckets, example.duration)

    def copy(self) -> Self:
        return type(self)(self.limit, self.count, self.longest)
