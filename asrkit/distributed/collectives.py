"""What a job's ranks say to each other on the host. It goes by gloo, and so never waits for a GPU.

Every rank must make the same calls in the same order.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import distributed

from asrkit.distributed.environment import World
from asrkit.distributed.signals import StopRequest
from asrkit.distributed.watchdog import Watchdog

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    """By default, a process on its own."""

    world: World = field(default_factory=World)
    watchdog: Watchdog = field(default_factory=Watchdog)
    stop: StopRequest = field(default_factory=StopRequest)
    group: distributed.ProcessGroup | None = None  # of gloo; None is the default group

    def __len__(self) -> int:
        return self.world.size

    @property
    def is_rank_zero(self) -> bool:
        return self.world.rank == 0

    @property
    def shard(self) -> slice:
        """This rank's part of a sequence."""
        return slice(self.world.rank, None, self.world.size)

    def progress(self, place: str) -> None:
        """The heartbeat: this rank has reached `place`, which a report of a stall names."""
        self.watchdog.progress(place)

    def gather(self, value: Value) -> list[Value]:
        """Each rank's value, in their order."""
        values = [value] * len(self)
        if len(self) > 1:
            distributed.all_gather_object(values, value, self.group)
        return values

    def merge(self, own: dict[int, Value]) -> dict[int, Value]:
        return {key: value for share in self.gather(own) for key, value in share.items()}

    def sum(self, *numbers: float) -> list[float]:
        if len(self) == 1:
            return [*numbers]
        distributed.all_reduce(sums := torch.tensor(numbers, dtype=torch.float64), group=self.group)
        return sums.tolist()

    def barrier(self) -> None:
        self.sum(0)

    def broadcast(self, work: Callable[[], Value]) -> Value:
        """Rank 0 does it, and all get its result."""
        return self.gather(work() if self.is_rank_zero else None)[0]  # type: ignore[return-value]

    @contextmanager
    def taking_time(self) -> Iterator[None]:
        """For work that is no stall, however long it takes on the slowest rank."""
        with self.watchdog.allowing(None):
            yield
            self.barrier()
