"""End the whole job, with one message, when any rank fails, dies or stalls.

A rank's main thread may be stuck in a collective call, so a thread in each rank does this, over a
socket to rank zero's. A closed socket is a death. Rank zero reports, and sends all the exit code.
"""

import ctypes
import json
import logging
import math
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from asrkit.distributed.signals import StopNow, signals_handled
from asrkit.errors import BROKEN_JOB, ERRORS, JobFailed, Preempted
from asrkit.memory import is_out_of_memory, out_of_memory

log = logging.getLogger(__name__)

TICK = 0.5  # seconds
REPLY_SECONDS = 5
FRAMES_SHOWN = 12
RUN_AGAIN = "Run the same command again; a training run resumes from its last checkpoint."
State = tuple[float, str]  # a rank's seconds since its last heartbeat, and where it is
SILENT: State = math.inf, "does not answer: it is stopped or frozen."
Report = Callable[[int, str], None]  # takes a failure's exit code and message

_open_links: set[Connection] = set()


def _close_links() -> None:
    """A loader worker with a copy of a socket would hide its rank's death."""
    while _open_links:
        _open_links.pop().close()


os.register_at_fork(after_in_child=_close_links)


def describe_error(error: BaseException, rank: int) -> tuple[int, str]:
    """The exit code and the message for an error on one of several ranks."""
    if isinstance(error, StopNow):
        error = Preempted()
    elif is_out_of_memory(error):
        error = out_of_memory(error)
    for code, kind in ERRORS.items():
        if isinstance(error, kind):
            return code, "" if kind is BrokenPipeError else str(error)
    return BROKEN_JOB, f"Rank {rank} failed.\n{''.join(traceback.format_exception(error))}"


def log_failure(code: int, message: str) -> None:
    if message:
        log.log(logging.INFO if code == Preempted.CODE else logging.ERROR, "%s", message)


class _Stalled(BaseException):
    """Raised in a stalled thread at any line, so no `except Exception` may swallow it."""


class Watchdog:
    """Without `report` it never ends the process: a stall raises `JobFailed` in its creator."""

    def __init__(
        self,
        rank: int = 0,
        peers: dict[int, socket.socket] | None = None,
        report: Report | None = None,
    ) -> None:
        self.rank, self.report = rank, report
        self.links = {Connection(sock.detach()): peer for peer, sock in (peers or {}).items()}
        self.limit: float | None = None  # seconds without a heartbeat
        self.place, self.idle = "start-up", 0.0  # of the last heartbeat, and the seconds since
        self.unread: list[tuple[Any, ...]] = []
        self.watched = threading.get_ident()
        self.stall = ""  # its description, once the watched thread has been interrupted

    def progress(self, place: str) -> None:
        self.place, self.idle = place, 0.0

    @contextmanager
    def timeout(self, seconds: float | None) -> Iterator[None]:
        """Within the block, so long without a heartbeat is a stall. None is no limit."""
        before, self.limit, self.idle = self.limit, seconds, 0.0
        try:
            yield
        finally:
            self.limit, self.idle = before, 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.to_thread, self.from_main = multiprocessing.Pipe()
        self.thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        _open_links.update(self.links)
        self.thread.start()
        try:
            with signals_handled({signal.SIGURG: lambda *_: None}):  # see `_interrupt`
                yield
        except _Stalled:
            raise JobFailed(self.stall) from None
        finally:
            _send(self.to_thread, "done")
            self.thread.join()
            for link in (*self.links, self.to_thread, self.from_main):
                _open_links.discard(link)
                link.close()

    def fail(self, error: BaseException) -> NoReturn:
        """End every rank. Of several failures, the first is reported."""
        _send(self.to_thread, "failed", *describe_error(error, self.rank))
        self.thread.join()
        raise AssertionError("the watchdog ends the process")

    def _watch(self) -> None:
        react = self._follow if self.rank else self._lead
        while True:
            # Counted in ticks, so that the time for which a job is suspended is no stall.
            started = time.monotonic()
            events = self._receive(TICK)
            self.idle += min(time.monotonic() - started, 2 * TICK)
            if not events and self.limit is not None and self.idle > self.limit:
                events = [(self.rank, "stalled")]
            for sender, kind, *details in events:
                if (sender, kind) == (self.rank, "done"):
                    self._send_all("done")
                    return
                react(sender, kind, *details)

    def _receive(self, seconds: float) -> list[tuple[Any, ...]]:
        """The events that have arrived: each is the sender, the kind, and its details."""
        events, self.unread = self.unread, []
        for link in wait([*self.links, self.from_main], 0 if events else max(0, seconds)):
            assert isinstance(link, Connection)
            sender = self.links.get(link, self.rank)
            try:
                events.append((sender, *json.loads(link.recv_bytes())))
            except (EOFError, OSError):
                events.append((sender, "died"))
            if events[-1][1] in ("died", "done"):
                self.links.pop(link, None)
        return sorted(events, key=lambda event: event[1] != "died")  # a death explains the rest

    def _await(self, kinds: set[str], seconds: float) -> tuple[Any, ...] | None:
        """The first event of one of these kinds. Other events are kept for later."""
        deadline, others = time.monotonic() + seconds, []
        found = None
        while found is None and (self.links or self.unread) and time.monotonic() < deadline:
            for event in self._receive(deadline - time.monotonic()):
                if found is None and event[1] in kinds:
                    found = event
                else:
                    others.append(event)
        self.unread = others
        return found

    def _send_all(self, *event: Any) -> None:
        for link in self.links:
            _send(link, *event)

    def _lead(self, sender: int, kind: str, *details: Any) -> None:
        """Rank zero's part."""
        if kind == "failed" and details[0] == BROKEN_JOB:  # another rank's death may have caused it
            sender, kind = self._await({"died"}, 1) or (sender, kind)
        if kind == "died":
            self._end_all(BROKEN_JOB, _describe_death(sender))
        elif kind == "failed":
            self._end_all(*details)
        elif kind == "stalled":
            states = self._gather_states()
            # A rank may be waiting for another that is still at work.
            self.idle = min(idle for idle, _ in states.values())
            if self.limit is None or self.idle <= self.limit:
                self._send_all("working", self.idle)
            elif self.report:
                self._end_all(BROKEN_JOB, self._describe_stall(states))
            else:
                self._interrupt(self._describe_stall(states))

    def _gather_states(self) -> dict[int, State]:
        states = dict.fromkeys(self.links.values(), SILENT)
        self._send_all("state?")
        for _ in range(len(states)):
            if not (reply := self._await({"state"}, REPLY_SECONDS)):
                break
            states[reply[0]] = reply[2:]
        return states | {0: self._state()}

    def _interrupt(self, stall: str) -> None:
        """A thread that is stuck in C code raises nothing, so a second stall is shown at once."""
        log.log(logging.ERROR if self.stall else logging.DEBUG, "%s", stall)
        self.stall, self.idle = stall, 0.0
        thread = ctypes.c_ulong(self.watched)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Stalled))
        signal.pthread_kill(self.watched, signal.SIGURG)  # ends a wait of the main thread

    def _end_all(self, code: int, message: str) -> NoReturn:
        self._report(code, message)
        self._send_all("end", code)
        while self._await({"died"}, 1):  # the others exit first, or they would see links break
            pass
        _exit(code)

    def _follow(self, sender: int, kind: str, *details: Any) -> None:
        """Any other rank's part."""
        if kind == "state?":
            self._send_all("state", *self._state())
        elif kind == "working":
            self.idle = min(self.idle, details[0])
        elif kind == "end":
            _exit(details[0])
        elif kind == "died":
            if self.rank == 1:
                self._report(BROKEN_JOB, _describe_death(0))
            _exit(BROKEN_JOB)
        elif sender == self.rank:
            self._send_all(kind, *details)
            while reply := self._await({"state?", "working", "end", "died"}, 3 * REPLY_SECONDS):
                self._follow(*reply)
                if (kind, reply[1]) == ("stalled", "working"):
                    return
            # Rank zero is frozen, so each rank reports for itself.
            stall = self._describe_stall({0: SILENT, self.rank: self._state()})
            code, message = details or (BROKEN_JOB, stall)
            self._report(code, message)
            _exit(code)

    def _report(self, code: int, message: str) -> None:
        """The stall may be the very disk or pipe that the message goes to, so it has a deadline."""
        (writer := threading.Thread(target=self.report, args=(code, message))).start()
        writer.join(REPLY_SECONDS)

    def _state(self) -> State:
        frames = traceback.format_stack(sys._current_frames()[self.watched], FRAMES_SHOWN)
        idle = 0.0 if self.limit is None else self.idle
        return idle, f"is at {self.place}, in:\n{''.join(frames).rstrip()}"

    def _describe_stall(self, states: dict[int, State]) -> str:
        stacks = "\n".join(f"Rank {rank} {stack}" for rank, (_, stack) in sorted(states.items()))
        return (
            f"The job has stalled: nothing was finished in {self.limit or 0:g} s. If a step "
            f"can take so long, raise monitor.stall_seconds. {RUN_AGAIN}\n{stacks}"
        )


def _describe_death(rank: int) -> str:
    return f"Rank {rank} has died: it was killed, ran out of memory or lost its node. {RUN_AGAIN}"


def _send(link: Connection, *event: Any) -> None:
    with suppress(OSError):  # the next read shows that the peer has gone
        link.send_bytes(json.dumps(event).encode())


def _exit(code: int) -> NoReturn:
    """Skip Python's shutdown, which would wait for collective calls that never end."""
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(code)
