"""Decide a whole epoch's batches ahead, so that it has a length and a position to seek to."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self, overload

import numpy as np

from asrkit.data.corpus import NO_SHARD

SHARDS_OPEN_AT_ONCE = 16  # few enough for the page cache, and enough to mix speakers


@dataclass(frozen=True, eq=False)
class Plan(Sequence[np.ndarray]):
    """Batches in order, each an int64 array of rows."""

    rows: np.ndarray  # (N,) int64, one batch after another
    bounds: np.ndarray  # (batches + 1,) int64, where each batch starts in `rows`

    @classmethod
    def of(cls, batches: Sequence[np.ndarray]) -> Self:
        rows = np.concatenate([np.zeros(0, np.int64), *batches])
        return cls(rows, np.cumsum([0, *map(len, batches)], dtype=np.int64))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @overload
    def __getitem__(self, index: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> np.ndarray | Self:
        chosen = range(len(self))[index]
        if isinstance(chosen, range) and chosen.step == 1 and chosen:
            bounds = self.bounds[chosen.start : chosen.stop + 1]
            return type(self)(self.rows[bounds[0] : bounds[-1]], bounds - bounds[0])
        if isinstance(chosen, range):
            return self.of([self[batch] for batch in chosen])
        return self.rows[self.bounds[chosen] : self.bounds[chosen + 1]]


def plan_epoch(
    durations: np.ndarray,
    *,
    batch_duration: float,
    buckets: int,
    seed: int,
    epoch: int,
    shards: np.ndarray | None = None,
) -> Plan:
    """Shuffled batches of similar lengths that hold each row once. A pure function.

    A batch's count times its longest is at most `batch_duration`, unless it is one utterance.
    `shards` numbers each row's tar, so that the epoch can go through a few tars at a time.
    """
    durations = np.asarray(durations, np.float64)
    rng = np.random.default_rng([seed % 2**64, epoch])
    turns = _draw_turns(rng, np.full(len(durations), NO_SHARD) if shards is None else shards)
    batches, leftovers = [], []
    for rows in _sample(durations, np.argsort(turns), batch_duration, buckets):
        longest = durations[rows].max()
        if (len(rows) + 1) * longest <= batch_duration:  # what remained of a bucket
            leftovers.extend(rows.tolist())
        elif len(rows) * longest > batch_duration and len(rows) > 1:
            # lhotse checks the limit only after adding an utterance, so the last can break it.
            batches.append(rows[:-1])
            leftovers.append(rows[-1])
        else:
            batches.append(rows)
    rest = np.array(leftovers, np.int64)
    packed = plan_in_length_order(durations[rest], batch_duration=batch_duration)
    batches += [rest[positions] for positions in packed]
    # lhotse visits the buckets in the same order whatever the seed and the epoch.
    return Plan.of(sorted(batches, key=lambda rows: turns[rows[0]]))


def _draw_turns(rng: np.random.Generator, shards: np.ndarray) -> np.ndarray:
    """When each row comes, from 0 to 1: at random, or for a tar's rows, within that tar's time."""
    turns = rng.random(len(shards))
    if count := int(shards.max(initial=NO_SHARD)) + 1:
        tarred, open_at_once = shards != NO_SHARD, min(count, SHARDS_OPEN_AT_ONCE)
        # The time of the last tars wraps around, so that the mix is even from end to end.
        opens = rng.permutation(count)[shards[tarred]]
        turns[tarred] = (opens + open_at_once * turns[tarred]) / count % 1
    return turns


def plan_in_length_order(durations: np.ndarray, *, batch_duration: float) -> Plan:
    """Batches with the least padding, longest first, so that a lack of memory shows at once."""
    durations = np.asarray(durations, np.float64)
    rows = np.argsort(-durations, kind="stable").astype(np.int64)
    bounds = [0]
    while (remaining := len(rows) - bounds[-1]) > 0:
        longest = float(durations[rows[bounds[-1]]])
        fits = remaining if remaining * longest <= batch_duration else batch_duration // longest
        bounds.append(bounds[-1] + max(1, int(fits)))
    return Plan(rows, np.array(bounds, np.int64))


@dataclass(slots=True)
class _StandIn:
    """All that lhotse's sampler touches of a cut."""

    id: int
    duration: float
    dataloading_info: object = None


@dataclass(frozen=True)
class _StandIns(Iterable[_StandIn]):
    """Made as they are needed, and anew each time: the sampler goes over its input twice."""

    rows: np.ndarray
    durations: np.ndarray

    def __iter__(self) -> Iterator[_StandIn]:
        return map(_StandIn, map(int, self.rows), map(float, self.durations))


def _sample(
    durations: np.ndarray, order: np.ndarray, batch_duration: float, buckets: int
) -> Iterator[np.ndarray]:
    """Run lhotse's sampler over the rows in `order`."""
    # Imported here, so that evaluating and transcribing need not wait for it.
    from lhotse.dataset.sampling import DynamicBucketingSampler
    from lhotse.dataset.sampling.base import TimeConstraint

    # An overlong utterance is a batch of its own either way; capped, it draws no warning.
    capped = np.minimum(durations[order], batch_duration)
    # A bucket that cannot fill a batch would give its rows the same neighbours in every epoch.
    buckets = min(buckets, int(capped.sum() / batch_duration))
    sampler = DynamicBucketingSampler(
        _StandIns(order, capped),
        constraint=TimeConstraint(max_duration=batch_duration),
        num_buckets=buckets,
        duration_bins=None if buckets > 1 else [],  # it cannot estimate a single bucket
        sync_buckets=True,  # without it, the sampler loses rows at the end
        world_size=1,
        rank=0,
    )
    for batch in sampler:
        yield np.array([stand_in.id for stand_in in batch], np.int64)
