"""The signals that pre-empt a job, and ways to change signal handling for one block."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

from asrkit.errors import Preempted

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class StopNow(BaseException):
    """Raised by a signal handler at any line, so no `except Exception` may swallow it."""


class StopRequest:
    """A signal stops the job at once until `defer` is called. Later it is only recorded."""

    def __init__(self) -> None:
        self.received: set[int] = set()
        self.on_signal: Callable[[], None] | None = None
        self.requeue: Callable[..., object] | None = None  # submitit's handler of SIGUSR2

    def defer(self, on_signal: Callable[[], None] = lambda: None) -> None:
        """From now on the job polls `received`, and raises `Preempted` once it has saved."""
        self.on_signal = on_signal

    def handle(self, number: int, _: FrameType | None) -> None:
        if self.on_signal:
            self.received.add(number)
            self.on_signal()
        elif number == signal.SIGUSR2 and self.requeue:
            self.requeue(number, None)
        else:
            raise StopNow

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.requeue = handler if callable(handler := signal.getsignal(signal.SIGUSR2)) else None
        try:
            with signals_handled(dict.fromkeys(STOP_SIGNALS, self.handle)):
                try:
                    yield
                except Preempted:
                    if signal.SIGUSR2 in self.received and self.requeue:  # the run is saved now
                        self.requeue(signal.SIGUSR2, None)
                    raise
        except StopNow:
            raise Preempted from None


@contextmanager
def signals_handled(handlers: Mapping[signal.Signals, Any]) -> Iterator[None]:
    """Install and unblock `handlers` for the block. Python lets only the main thread do so."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, handlers)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)  # None if C code had installed it


@contextmanager
def signals_blocked() -> Iterator[None]:
    """A process started in the block gets no stop signal until it unblocks them."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
