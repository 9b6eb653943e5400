"""Signals that ask a job to stop and be run again."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from asrkit.errors import Preempted

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class StopRequest:
    """Until there is something to save, a signal stops the job at once. Then it sets a flag."""

    def __init__(self) -> None:
        self.received: set[int] = set()
        self.on_signal: Callable[[], None] = self.stop_now
        self.requeue: Callable[..., object] | None = None  # submitit's handler of SIGUSR2

    def stop_now(self) -> None:
        raise Preempted

    def defer(self, action: Callable[[], None] = lambda: None) -> None:
        self.on_signal = action

    def handle(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGUSR2 and self.requeue and self.on_signal == self.stop_now:
            self.requeue(number, None)
        else:
            self.received.add(number)
            self.on_signal()

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = {number: signal.signal(number, self.handle) for number in STOP_SIGNALS}
        self.requeue = handler if callable(handler := before[signal.SIGUSR2]) else None
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            yield
        except Preempted:
            if signal.SIGUSR2 in self.received and self.requeue:  # now that the run is saved
                self.requeue(signal.SIGUSR2, None)
            raise
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


@contextmanager
def held_back() -> Iterator[None]:
    """A process started in here is deaf to these signals until it unblocks them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
