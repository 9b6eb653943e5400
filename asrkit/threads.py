"""A pool of threads, each of which runs torch single-threaded."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


def available_threads() -> int:
    return torch.get_num_threads() if _counts_are_per_thread() else 1


def map_on_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Do `work` on each item, outside autograd and autocast. Results are in the items' order."""

    @torch.inference_mode(torch.is_inference_mode_enabled())
    @torch.no_grad()
    def run(item: Item) -> Result:
        return work(item)

    return list(_pool(torch.get_num_threads()).map(run, items))


@lru_cache(maxsize=1)
def _pool(size: int) -> ThreadPoolExecutor:
    everyone = threading.Barrier(size, timeout=60)  # so that no thread takes two of the tasks

    def become_serial(_: int) -> None:
        torch.get_num_threads()  # a thread's first call resets its count, so get that over with
        torch.set_num_threads(1)
        everyone.wait()

    pool = ThreadPoolExecutor(size, thread_name_prefix="asrkit")
    list(pool.map(become_serial, range(size)))
    torch.set_num_threads(size)  # the count set last is the one that new threads start with
    return pool


@cache
def _counts_are_per_thread() -> bool:
    return "parallel backend: OpenMP" in torch.__config__.parallel_info()


if hasattr(os, "register_at_fork"):  # a forked child inherits the pool but not its threads
    os.register_at_fork(after_in_child=_pool.cache_clear)
