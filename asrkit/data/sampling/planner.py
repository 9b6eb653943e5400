"""Plans for large corpora, which are slow to make: cached on disk, and made in the background."""

import hashlib
import multiprocessing
import os
import signal
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from multiprocessing.process import BaseProcess

import numpy as np

from asrkit import __version__
from asrkit.data.cache import cache_file, evict_unused, file_lock
from asrkit.data.sampling.plan import Plan, plan_epoch
from asrkit.distributed.signals import STOP_SIGNALS
from asrkit.files import atomic_write

MIN_ROWS_TO_CACHE = 50_000  # about a second of planning
DAYS_KEPT = 7


@dataclass(frozen=True, eq=False)
class PlanRequest:
    """Rows, and the arguments of `plan_epoch` for them."""

    rows: np.ndarray
    costs: np.ndarray
    windows: np.ndarray | None
    options: dict[str, float]

    @property
    def is_large(self) -> bool:
        return len(self.rows) >= MIN_ROWS_TO_CACHE

    def plan(self) -> Plan:
        if not self.is_large:
            return self._make()
        digest = hashlib.sha256()
        for array in (self.rows, self.costs, self.windows):
            digest.update(b"" if array is None else array.data)
        file = cache_file(".plan", digest.hexdigest(), self.options, __version__, version("lhotse"))
        if file is None:
            return self._make()
        with file_lock(file):  # this also waits for a plan that `PlanAhead` is making
            with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(file) as npz:
                file.touch()
                return Plan(npz["rows"], npz["bounds"])
            plan = self._make()
            with atomic_write(file) as out:
                np.savez(out, rows=plan.rows, bounds=plan.bounds)
        evict_unused(file, DAYS_KEPT)
        return plan

    def _make(self) -> Plan:
        plan = plan_epoch(self.costs, windows=self.windows, **self.options)  # type: ignore[arg-type]
        return Plan(self.rows[plan.rows], plan.bounds)


class PlanAhead:
    """Plans the next epoch in a process, since a thread would hold the GIL against training."""

    def __init__(self) -> None:
        self.process: BaseProcess | None = None

    def start(self, request: PlanRequest) -> None:
        self.stop()
        if request.is_large:
            self.process = multiprocessing.Process(target=_plan, args=(request,), daemon=True)
            self.process.start()

    def stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process.close()
            self.process = None


def _plan(request: PlanRequest) -> None:
    for stop in (*STOP_SIGNALS, signal.SIGINT):  # the trainer's handlers are not for this process
        signal.signal(stop, signal.SIG_DFL)
    os.nice(10)
    with suppress(Exception):  # the trainer will meet the same fault, and report it
        request.plan()
