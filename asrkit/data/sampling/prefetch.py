"""Follow a plan as it is loaded: keep the shards that it still needs, and fetch its next ones."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, Generic, TypeVar

import numpy as np
from torch.utils.data import DataLoader

from asrkit.data.corpus import NO_SHARD
from asrkit.data.sampling.plan import Plan
from asrkit.data.sampling.windows import EVALUATION_SHARE, ShardedCorpora
from asrkit.data.storage.cache import NoRoom, ShardCache, current_cache, use_cache
from asrkit.data.storage.shards import Shard
from asrkit.data.workers import stop_only_with_parent
from asrkit.distributed.signals import signals_blocked

log = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")

DOWNLOADS_AT_ONCE = 4
POLL_SECONDS = 0.05


class Schedule:
    """When the ranks use each shard of the cache, in the order of their first use."""

    def __init__(
        self, data: ShardedCorpora, plan: Plan, ranks: int, lead: int, share: float
    ) -> None:
        """`plan` is of all `ranks`, whose workers load up to `lead` steps ahead.

        `share` is the fraction of the cache that one of its windows may take.
        """
        steps = np.repeat(np.arange(len(plan)) // ranks, plan.sizes)
        numbers = data.of_rows[plan.rows]
        used, first = np.unique(numbers, return_index=True)
        last = len(numbers) - 1 - np.unique(numbers[::-1], return_index=True)[1]
        kept = [
            n for n in np.argsort(first) if used[n] != NO_SHARD and data.shards[used[n]].is_cached
        ]
        self.shards, self.sizes = [data.shards[n] for n in used[kept]], data.sizes[used[kept]]
        self.opens, self.closes = steps[first[kept]] - lead, steps[last[kept]] + 1
        self.changes = {0, *self.opens.tolist(), *self.closes.tolist()}
        closed_by = np.searchsorted(np.sort(self.closes), self.opens, side="right")
        self.most_open = int((np.arange(len(kept)) + 1 - closed_by).max())
        self.most_bytes = np.sort(self.sizes)[::-1][: self.most_open].sum()
        self.room = 2 * share * data.cache_bytes

    def wanted(self, step: int) -> list[Shard]:
        """Those in use, and as many more as fit, up to a window."""
        left = np.flatnonzero(self.closes > step)
        in_use = np.count_nonzero(self.opens[left] <= step)
        fitting = np.searchsorted(self.sizes[left].cumsum(), self.room, side="right")
        count = max(in_use, min(int(fitting), in_use + self.most_open))
        return [self.shards[n] for n in left[:count]]


class Prefetching(Generic[Loaded]):
    """One rank's loader of `plan`. Its workers still fetch any shard that has not arrived."""

    def __init__(
        self,
        loader: DataLoader[Loaded],
        data: ShardedCorpora,
        plan: Plan,
        ranks: int,
        share: float = EVALUATION_SHARE,
    ) -> None:
        self.loader, self.data, self.plan = loader, data, plan
        self.ranks, self.share = ranks, share

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Loaded]:
        is_cached = np.array([*(shard.is_cached for shard in self.data.shards), False])
        if is_cached.any() and is_cached[self.data.of_rows[self.plan.rows]].any():
            return self._following()
        return iter(self.loader)

    def _following(self) -> Iterator[Loaded]:
        lead = self.loader.num_workers * (self.loader.prefetch_factor or 0)
        schedule = Schedule(self.data, self.plan, self.ranks, lead, self.share)
        store = current_cache()
        if (room := store.room_on_disk()) < min(store.limit, schedule.most_bytes):
            _warn_once(
                "The shards that are mixed at a time would take over half of the free room in "
                f"{store.folder}. Set data.cache_size={room / 1e9:.3g} or less, or data.cache_dir."
            )
        position, name_of, process = multiprocessing.RawValue("q"), cache(Shard.cache_name), None
        pins = store.pins_file(position)

        def advance(step: int) -> None:
            nonlocal process
            store.pin(pins, names := [*map(name_of, schedule.wanted(step))])
            position.value = step
            # A process, since a thread would hold the GIL against training. A daemon cannot fork.
            is_possible = process is None and not multiprocessing.current_process().daemon
            if is_possible and not all(map(store.has, names)):
                arguments = schedule, position, store
                process = multiprocessing.Process(target=_prefetch, args=arguments, daemon=True)
                with signals_blocked():
                    process.start()

        try:
            advance(0)
            for step, batch in enumerate(self.loader, start=1):
                # Before the batch is handed on, since a consumer need not ask past the last.
                if step in schedule.changes:
                    advance(step)
                yield batch
        finally:
            if process is not None:
                process.kill()
                process.join()
            pins.unlink(missing_ok=True)


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _prefetch(schedule: Schedule, position: Any, store: ShardCache) -> None:
    stop_only_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # its parent ends it
    use_cache(store)
    os.nice(5)
    tried, slots = set[Shard](), threading.Semaphore(DOWNLOADS_AT_ONCE)

    def fetch(shard: Shard) -> None:
        with suppress(Exception):  # the loader will meet the same fault, and report it
            try:
                shard.prefetch()
            except NoRoom:  # until the other ranks have moved on too
                time.sleep(POLL_SECONDS)
                tried.discard(shard)
        slots.release()

    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        while slots.acquire():
            untried = (shard for shard in schedule.wanted(position.value) if shard not in tried)
            if shard := next(untried, None):
                tried.add(shard)
                pool.submit(fetch, shard)
            else:
                slots.release()
                time.sleep(POLL_SECONDS)
