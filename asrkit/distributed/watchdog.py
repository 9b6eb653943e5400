"""End the whole job, with one message, when any rank fails, dies or stalls.

A rank's main thread may be stuck in a collective call, so a thread in each rank does this, over a
socket to rank 0's. A closed socket is a death. Rank 0 reports, and tells all the exit code.
"""

import json
import logging
import math
import multiprocessing
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from asrkit.errors import BROKEN_JOB, Preempted

log = logging.getLogger(__name__)

TICK = 0.5  # seconds
SECONDS_TO_ANSWER = 5
FRAMES_SHOWN = 12
RUN_AGAIN = "Run the same command again; a training run continues from its last checkpoint."
State = tuple[float, str]  # a rank's seconds without progress, and where it is
SILENT: State = math.inf, "does not answer: it is stopped or frozen."

_open_links: set[Connection] = set()


def _close_links() -> None:
    """A loader worker with a copy of a socket would hide its rank's death."""
    while _open_links:
        _open_links.pop().close()


os.register_at_fork(after_in_child=_close_links)


class Watchdog:
    def __init__(self, rank: int = 0, peers: dict[int, socket.socket] | None = None) -> None:
        self.rank = rank
        self.links = {Connection(sock.detach()): peer for peer, sock in (peers or {}).items()}
        self.limit: float | None = None  # seconds without progress
        self.idle = 0.0
        self.place = "start-up"
        self.unread: list[tuple[Any, ...]] = []
        self.main_thread = threading.get_ident()

    def progress(self, place: str) -> None:
        self.place, self.idle = place, 0.0

    @contextmanager
    def allowing(self, seconds: float | None) -> Iterator[None]:
        """Within the block, so long without `progress` is a stall. None is no limit."""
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
            yield
        finally:
            _send(self.to_thread, "done")
            self.thread.join()
            for link in (*self.links, self.to_thread, self.from_main):
                _open_links.discard(link)
                link.close()

    def fail(self, code: int, message: str) -> NoReturn:
        """End every rank with `code`. Of several failures, the first is reported."""
        _send(self.to_thread, "failed", code, message)
        self.thread.join()
        raise AssertionError("the watchdog ends the process")

    def _watch(self) -> None:
        react = self._follow if self.rank else self._judge
        while True:
            # Counted in ticks, so that the time for which a job is suspended is no stall.
            started = time.monotonic()
            heard = self._hear(TICK)
            self.idle += min(time.monotonic() - started, 2 * TICK)
            if not heard and self.limit is not None and self.idle > self.limit:
                heard = [(self.rank, "stalled")]
            for sender, kind, *details in heard:
                if (sender, kind) == (self.rank, "done"):
                    self._tell_all("done")
                    return
                react(sender, kind, *details)

    def _hear(self, seconds: float) -> list[tuple[Any, ...]]:
        """What has arrived: each is the sender, the kind of news, and its details."""
        heard, self.unread = self.unread, []
        for link in wait([*self.links, self.from_main], 0 if heard else max(0, seconds)):
            assert isinstance(link, Connection)
            sender = self.links.get(link, self.rank)
            try:
                heard.append((sender, *json.loads(link.recv_bytes())))
            except (EOFError, OSError):
                heard.append((sender, "died"))
            if heard[-1][1] in ("died", "done"):
                self.links.pop(link, None)
        return sorted(heard, key=lambda news: news[1] != "died")  # which may explain the rest

    def _await(self, kinds: set[str], seconds: float) -> tuple[Any, ...] | None:
        """The first news of one of these kinds. Other news is kept for later."""
        deadline, others = time.monotonic() + seconds, []
        found = None
        while found is None and (self.links or self.unread) and time.monotonic() < deadline:
            for news in self._hear(deadline - time.monotonic()):
                if found is None and news[1] in kinds:
                    found = news
                else:
                    others.append(news)
        self.unread = others
        return found

    def _tell_all(self, *news: Any) -> None:
        for link in self.links:
            _send(link, *news)

    def _judge(self, sender: int, kind: str, *details: Any) -> None:
        """Rank 0's part."""
        if kind == "failed" and details[0] == BROKEN_JOB:  # perhaps only the echo of a death
            sender, kind = self._await({"died"}, 1) or (sender, kind)
        if kind == "died":
            self._end_all(BROKEN_JOB, _describe_death(sender))
        elif kind == "failed":
            self._end_all(*details)
        elif kind == "stalled":
            states = self._ask_all() | {0: self._state()}
            # A rank may be waiting for another that is still at work.
            self.idle = min(idle for idle, _ in states.values())
            if self.limit is not None and self.idle > self.limit:
                self._end_all(BROKEN_JOB, self._describe_stall(states))
            self._tell_all("working", self.idle)

    def _ask_all(self) -> dict[int, State]:
        states = dict.fromkeys(self.links.values(), SILENT)
        self._tell_all("state?")
        for _ in range(len(states)):
            if not (answer := self._await({"state"}, SECONDS_TO_ANSWER)):
                break
            states[answer[0]] = answer[2:]
        return states

    def _end_all(self, code: int, message: str) -> NoReturn:
        _report(code, message)
        self._tell_all("end", code)
        while self._await({"died"}, 1):  # they leave first, or they would see connections break
            pass
        _exit(code)

    def _follow(self, sender: int, kind: str, *details: Any) -> None:
        """Any other rank's part."""
        if kind == "state?":
            self._tell_all("state", *self._state())
        elif kind == "working":
            self.idle = min(self.idle, details[0])
        elif kind == "end":
            _exit(details[0])
        elif kind == "died":
            _report(BROKEN_JOB, _describe_death(0) * (self.rank == 1))
            _exit(BROKEN_JOB)
        elif sender == self.rank:
            self._tell_all(kind, *details)
            while answer := self._await(
                {"state?", "working", "end", "died"}, 3 * SECONDS_TO_ANSWER
            ):
                self._follow(*answer)
                if (kind, answer[1]) == ("stalled", "working"):
                    return
            # Rank 0 is frozen, so each speaks for itself.
            stall = self._describe_stall({0: SILENT, self.rank: self._state()})
            code, message = details or (BROKEN_JOB, stall)
            _report(code, message)
            _exit(code)

    def _state(self) -> State:
        frames = traceback.format_stack(sys._current_frames()[self.main_thread], FRAMES_SHOWN)
        idle = 0.0 if self.limit is None else self.idle
        return idle, f"is at {self.place}, in:\n{''.join(frames).rstrip()}"

    def _describe_stall(self, states: dict[int, State]) -> str:
        return "\n".join(
            [
                f"The job has stalled: nothing was finished in {self.limit or 0:g} s. If a step "
                f"can take so long, raise monitor.stall_seconds. {RUN_AGAIN}",
                *(f"Rank {rank} {stack}" for rank, (_, stack) in sorted(states.items())),
            ]
        )


def _report(code: int, message: str) -> None:
    """The stall may be the very disk or pipe that the message goes to, so it gets a deadline."""
    level = logging.INFO if code == Preempted.CODE else logging.ERROR
    if message:
        (writer := threading.Thread(target=log.log, args=(level, "%s", message))).start()
        writer.join(SECONDS_TO_ANSWER)


def _describe_death(rank: int) -> str:
    return f"Rank {rank} has died: it was killed, ran out of memory or lost its node. {RUN_AGAIN}"


def _send(link: Connection, *news: Any) -> None:
    with suppress(OSError):  # reading will show that it has gone
        link.send_bytes(json.dumps(news).encode())


def _exit(code: int) -> NoReturn:
    """At once, since a tidy exit would wait for collective calls that will never end."""
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(code)
