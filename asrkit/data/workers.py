"""Worker processes, for loading batches and for reading and planning a corpus."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from asrkit.distributed.signals import signals_blocked

Task = TypeVar("Task")
Result = TypeVar("Result")

MAX_WORKERS = 8


def usable_cores() -> int:
    """The cores that this process may use, which on a cluster are fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_on_cores(
    function: Callable[[Task], Result], tasks: Iterable[Task], workers: int | None = None
) -> Iterator[Result]:
    """`map` on up to `workers` processes, by default one a core, in order and a few tasks ahead.

    It uses a DataLoader, which unlike a process pool notices a death on either side.
    """
    tasks = iter(tasks)
    first = list(islice(tasks, min(usable_cores(), MAX_WORKERS) if workers is None else workers))
    if len(first) < 2 or multiprocessing.current_process().daemon:  # a daemon cannot fork
        return map(function, chain(first, tasks))
    options = {"sampler": chain(first, tasks), "collate_fn": function, "num_workers": len(first)}
    return iter(loader(_Tasks(), **options))


class _Tasks:
    def __getitem__(self, task: Task) -> Task:
        return task


def loader(dataset: Any, **options: Any) -> DataLoader:
    """A loader of whole items, whose workers leave a signal to stop to their parent."""
    # It draws a seed at each start. From the global generator, that would change dropout.
    options["generator"] = torch.Generator()
    return _Loader(dataset, batch_size=None, worker_init_fn=_stop_only_with_parent, **options)


class _Loader(DataLoader):
    """A loader whose workers outlive Slurm's stop signal, so that their rank can still save."""

    def __iter__(self) -> Any:
        with signals_blocked():
            return super().__iter__()

    def check_worker_number_rationality(self) -> None:
        if not isinstance(self.dataset, _Tasks):  # on slow storage, `check` gains from many workers
            super().check_worker_number_rationality()


def _stop_only_with_parent(_: int) -> None:
    parent = os.getppid()

    def end_with_parent() -> None:
        while os.getppid() == parent:
            if (sent := signal.sigtimedwait([signal.SIGTERM], 1)) and sent.si_pid == parent:
                break
        os._exit(0)

    if hasattr(signal, "sigtimedwait"):
        threading.Thread(target=end_with_parent, daemon=True).start()
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
