"""A process for each task. They all prepare at once, and then run in turn, before a deadline."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol

from asrkit.errors import first_line

# Preparing may take this share of the time, or all but so many seconds a task, whichever is more.
PREPARING, AMPLE_TURN = 0.45, 30
LONGEST_TURN = 3  # times an even share of the time that is left


class Task(Protocol):
    def prepare(self) -> None: ...

    def run(self) -> Iterator[Any]: ...


def reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"[:120]


def serve(task: Task, pipe: Connection) -> None:
    """Send a string at the end of each stage, which is empty or says why it failed."""
    os.setsid()  # so that the compiler's workers can be ended with it
    os.dup2(2, 1)  # standard output is for the tables
    try:
        task.prepare()
        pipe.send("")
        pipe.recv()
        for result in task.run():
            pipe.send(result)
        pipe.send("")
    except Exception as error:
        traceback.print_exc()
        pipe.send(reason(error))


class Worker:
    def __init__(self, task: Task, start_method: str) -> None:
        context = multiprocessing.get_context(start_method)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(task, theirs))
        self.process.start()
        theirs.close()
        self.task, self.results, self.failure, self.has_ended = task, [], "", False

    def finish(self, stage: str, deadline: float) -> None:
        """Collect its results until the stage is over, or end it."""
        try:
            while self.pipe.poll(max(0, deadline - time.monotonic())):
                if isinstance(message := self.pipe.recv(), str):
                    self.failure = message
                    break
                self.results.append(message)
            else:
                self.failure = f"out of time while {stage}: try --only or --minutes"
        except (EOFError, ConnectionError):
            self.end()
            self.failure = f"its process ended with code {self.process.exitcode} while {stage}"
        if self.failure:
            self.end()

    def run(self, deadline: float) -> None:
        with suppress(ConnectionError):  # which `finish` reports
            self.pipe.send("")
        self.finish("running", deadline)
        self.end()

    def end(self) -> None:
        if not self.has_ended:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()  # it may not have its own group yet
            self.process.join()
            self.has_ended = True


def run_in_turn(
    tasks: Sequence[Task], deadline: float, start_method: str
) -> list[tuple[list[Any], str]]:
    """For each task, what it yielded, and why it stopped early if it did."""
    started, workers = time.monotonic(), []

    def note(text: str) -> None:
        print(f"== {time.monotonic() - started:.0f} s: {text}", file=sys.stderr, flush=True)

    try:
        note("importing and compiling")
        for task in tasks:
            workers.append(Worker(task, start_method))
        limit = max(started + PREPARING * (deadline - started), deadline - AMPLE_TURN * len(tasks))
        for worker in workers:
            worker.finish("preparing", limit)
        ready = [worker for worker in workers if not worker.failure]
        for done, worker in enumerate(ready):
            note(str(worker.task))
            now, share = time.monotonic(), min(1, LONGEST_TURN / (len(ready) - done))
            worker.run(now + share * (deadline - now))
            if worker.failure:
                note(worker.failure)
        note("done")
    finally:
        for worker in workers:
            worker.end()
    return [(worker.results, worker.failure) for worker in workers]
