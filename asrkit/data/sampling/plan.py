"""Decide a whole epoch's batches ahead, so that it has a length and a position to seek to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, starmap
from typing import Self, overload

import numpy as np

from asrkit.data.workers import map_on_cores

ROWS_PER_BLOCK = 100_000  # of the shuffled epoch, which one process buckets
SORT_WINDOW_STEPS = 64


@dataclass(frozen=True, eq=False)
class Plan(Sequence[np.ndarray]):
    """Batches in order, each an int64 array of rows."""

    rows: np.ndarray  # (N,) int64, one batch after another
    bounds: np.ndarray  # (batches + 1,) int64, where each batch starts in `rows`

    @classmethod
    def of(cls, batches: Sequence[np.ndarray]) -> Self:
        rows = np.concatenate([np.zeros(0, np.int64), *batches])
        return cls(rows, np.cumsum([0, *map(len, batches)], dtype=np.int64))

    @classmethod
    def join(cls, plans: Sequence[Self]) -> Self:
        sizes = np.concatenate([[0], *(plan.sizes for plan in plans)])
        return cls(np.concatenate([plan.rows for plan in plans]), sizes.cumsum())

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.bounds)

    def take(self, numbers: np.ndarray) -> Self:
        """The batches with these numbers, in that order."""
        sizes = self.sizes[numbers]
        bounds = np.concatenate([[0], sizes.cumsum()])
        shifts = np.repeat(self.bounds[numbers] - bounds[:-1], sizes)
        return type(self)(self.rows[np.arange(bounds[-1]) + shifts], bounds)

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
            return self.take(np.array(chosen, np.int64))
        return self.rows[self.bounds[chosen] : self.bounds[chosen + 1]]


def plan_epoch(
    durations: np.ndarray,
    *,
    batch_duration: float,
    buckets: int,
    seed: int,
    epoch: int,
    windows: np.ndarray | None = None,
) -> Plan:
    """Shuffled batches of similar lengths that hold each row once. A pure function.

    A batch's count times its longest is at most `batch_duration`, unless it is one utterance.
    `windows` (N, 2) keeps each row within some parts of the epoch; see `shuffled_windows`.
    """
    # Imported here, so that evaluating and transcribing need not wait for lhotse.
    from asrkit.data.sampling.bucketing import bucket

    durations = np.asarray(durations, np.float64)
    rng = np.random.default_rng([seed % 2**64, epoch])
    keys = rng.random(len(durations))  # the whole number is the row's part of the epoch
    if windows is not None:
        keys += rng.integers(windows[:, 0], windows[:, 1])
    order = np.argsort(keys)
    parts = np.split(order, np.flatnonzero(np.diff(keys[order] // 1)) + 1)
    blocks = [np.array_split(part, max(1, len(part) // ROWS_PER_BLOCK)) for part in parts]
    work = partial(bucket, durations=durations, batch_duration=batch_duration, buckets=buckets)
    bucketed = map_on_cores(work, chain(*blocks), 0 if len(order) < ROWS_PER_BLOCK else None)
    plans = []
    for own in blocks:  # a batch never spans two parts
        batches, leftovers = zip(*islice(bucketed, len(own)), strict=True)
        rest = np.concatenate(leftovers)
        packed = plan_in_length_order(durations[rest], batch_duration=batch_duration)
        plans += [*starmap(Plan, batches), Plan(rest[packed.rows], packed.bounds)]
    plan = Plan.join(plans)
    # lhotse visits the buckets in the same order whatever the seed and the epoch.
    return plan.take(np.argsort(keys[plan.rows[plan.bounds[:-1]]], kind="stable"))


def shard_across_ranks(
    plan: Plan, durations: np.ndarray, ranks: int, first_parts: np.ndarray | None = None
) -> Plan:
    """Order the batches so that each `ranks` in a row are alike in length, and so in cost.

    Empty batches fill the last round, so all ranks take as many steps and no row comes twice.
    `first_parts` is where each row's window begins, before which its batch is not moved.
    """
    plan = plan.take(np.flatnonzero(plan.sizes))
    if ranks == 1 or not len(plan):
        return plan
    longest = np.maximum.reduceat(durations[plan.rows], plan.bounds[:-1])
    numbers, spare = np.arange(len(plan)), len(plan) % ranks
    whole = numbers[: len(plan) - spare]
    # Batches are sorted only among neighbours, which read the same few shards.
    starts = whole % (ranks * SORT_WINDOW_STEPS) == 0
    if first_parts is not None:
        parts = np.maximum.accumulate(np.maximum.reduceat(first_parts[plan.rows], plan.bounds[:-1]))
        by_round = parts[whole].reshape(-1, ranks)
        starts[ranks::ranks] |= np.diff(by_round, axis=0).any(axis=1)
    rounds = np.lexsort((longest[whole], starts.cumsum())).reshape(-1, ranks)
    # A round goes where its earliest batch stood, which keeps the rounds shuffled.
    order = np.concatenate([rounds[np.argsort(rounds.min(axis=1))].ravel(), numbers[len(whole) :]])
    return Plan.join([plan.take(order), Plan.of([plan.rows[:0]] * (-spare % ranks))])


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


def plan_by_windows(durations: np.ndarray, windows: np.ndarray, *, batch_duration: float) -> Plan:
    """As `plan_in_length_order`, for the rows of one window of shards after another."""
    order, plans = np.argsort(windows, kind="stable"), []
    for rows in np.split(order, np.flatnonzero(np.diff(windows[order])) + 1):
        own = plan_in_length_order(durations[rows], batch_duration=batch_duration)
        plans.append(Plan(rows[own.rows], own.bounds))
    return Plan.join(plans)
