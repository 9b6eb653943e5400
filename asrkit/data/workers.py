"""Worker processes, for loading batches and for reading and planning a corpus."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.signal_handling import _remove_worker_pids

from asrkit.data.storage.cache import ShardCache, current_cache, use_cache
from asrkit.data.storage.remote import StoreError
from asrkit.distributed.signals import signals_blocked, signals_handled
from asrkit.errors import UserError

Task = TypeVar("Task")
Result = TypeVar("Result")

MAX_WORKERS = 8


class WorkerDied(UserError):
    """A worker process was killed, or has crashed."""


OnDeath = Callable[[WorkerDied | StoreError], Any]
_on_death: ContextVar[OnDeath | None] = ContextVar("on_death", default=None)


@contextmanager
def worker_deaths_handled(handler: OnDeath) -> Iterator[None]:
    """In the block, a loader of batches tells `handler` of a death, and goes on with new workers.

    What `handler` returns, unless it is None, is yielded in place of the next batch. A store's
    fault is told to it too, and is raised if the consumer goes on.
    """
    token = _on_death.set(handler)
    try:
        yield
    finally:
        _on_death.reset(token)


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
    options = {"sampler": chain(first, tasks), "collate_fn": _unchanged, "num_workers": len(first)}
    return iter(loader(_Tasks(function), **options))


@dataclass(frozen=True)
class _Tasks:
    function: Callable[[Any], Any]

    def __getitem__(self, task: object) -> Any:
        return self.function(task)


def _unchanged(result: Result) -> Result:
    return result


@dataclass(frozen=True)
class _ReturningErrors:
    """Or torch would raise a worker's `UserError` anew, with a traceback in its message."""

    dataset: Any

    def __getitem__(self, index: object) -> Any:
        try:
            return self.dataset[index]
        except UserError as error:
            return error


def loader(dataset: Any, **options: Any) -> "_Loader":
    """A loader of whole items, whose workers leave a signal to stop to their parent."""
    # It draws a seed at each start. From the global generator, that would change dropout.
    options["generator"] = torch.Generator()
    if options.get("num_workers") and not isinstance(dataset, _ReturningErrors):
        dataset = _ReturningErrors(dataset)
    start = partial(_start_worker, current_cache())
    return _Loader(dataset, batch_size=None, worker_init_fn=start, **options)


class _Loader(DataLoader):
    """A loader whose workers outlive Slurm's stop signal, so that their rank can still save."""

    def __iter__(self) -> Any:
        batches = self.surviving(self.start()) if self.num_workers else super().__iter__()
        return (
            _reporting_store_faults(batches, handler) if (handler := _on_death.get()) else batches
        )

    def start(self) -> Any:
        with signals_blocked():
            batches: Any = super().__iter__()
        # Or torch would raise a worker's death at any line, such as within an optimiser step.
        _remove_worker_pids(id(batches))
        batches._worker_pids_set = False
        return batches

    def surviving(self, batches: Any) -> Iterator[Any]:
        done, last_death = 0, None
        while True:
            try:
                batch = _next_from_live_workers(batches)
            except StopIteration:
                return
            except WorkerDied as death:
                for worker in batches._workers:  # they may wait for a lock that the dead one holds
                    worker.kill()
                handler = _on_death.get()
                if not (handler and isinstance(self.sampler, Sized)) or done == last_death:
                    raise
                if (stand_in := handler(death)) is not None:
                    yield stand_in
                rest = [*islice(self.sampler, done, None)]
                options = {"num_workers": self.num_workers, "pin_memory": self.pin_memory}
                batches, last_death = loader(self.dataset, sampler=rest, **options).start(), done
            else:
                if isinstance(batch, UserError):
                    del batches  # or the traceback would keep its workers alive
                    raise batch
                done += 1
                yield batch

    def check_worker_number_rationality(self) -> None:
        if self.collate_fn is not _unchanged:  # on slow storage, `check` gains from many workers
            super().check_worker_number_rationality()


def _reporting_store_faults(batches: Iterator[Any], handler: OnDeath) -> Iterator[Any]:
    try:
        yield from batches
    except StoreError as fault:
        if (stand_in := handler(fault)) is not None:
            yield stand_in
        raise


def _next_from_live_workers(batches: Any) -> Any:
    """SIGCHLD ends the wait, which would last for ever if the worker had sent half a batch."""

    def check(*_: Any) -> None:
        if codes := [worker.exitcode for worker in batches._workers if worker.exitcode]:
            how = signal.strsignal(-codes[0]) if codes[0] < 0 else f"exit code {codes[0]}"
            raise WorkerDied(
                f"A worker process that loads data has died ({how}), most likely for lack of "
                "memory. Give the job more, or lower data.num_workers or data.batch_duration."
            ) from None

    try:
        with signals_handled({signal.SIGCHLD: check}):
            check()
            return next(batches)
    except (RuntimeError, OSError, EOFError):
        for worker in batches._workers:  # a dying process closes its sockets before it has ended
            worker.join(0.5)
        check()
        raise


def _start_worker(cache: ShardCache, _: int) -> None:
    use_cache(cache)  # one that is spawned does not inherit it
    stop_only_with_parent()


def stop_only_with_parent() -> None:
    """For a process that was started with signals blocked."""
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
