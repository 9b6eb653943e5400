"""Collective calls. Those on the host use gloo, and so never wait for a GPU.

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
    """One rank's handle on its job. The default is a single process."""

    world: World = field(default_factory=World)
    watchdog: Watchdog = field(default_factory=Watchdog)
    stop: StopRequest = field(default_factory=StopRequest)
    group: distributed.ProcessGroup | None = None  # None is the default group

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
        """All-gather a picklable value: every rank gets the list, in rank order."""
        values = [value] * len(self)
        if len(self) > 1:
            distributed.all_gather_object(values, value, self.group)
        return values

    def all_gather(self, own: torch.Tensor) -> torch.Tensor:
        """All ranks' tensors, of one shape and type, concatenated in rank order.

        This alone may be called with NCCL's `group`. The stream then waits for it, not the host.
        """
        gathered = own.new_empty(len(self) * len(own), *own.shape[1:])
        has_new_name = hasattr(distributed, "all_gather_single")
        name = "all_gather_single" if has_new_name else "all_gather_into_tensor"
        getattr(distributed, name)(gathered, own, self.group)
        return gathered

    def merge(self, own: dict[int, Value]) -> dict[int, Value]:
        """The union of all ranks' dictionaries."""
        return {key: value for shard in self.gather(own) for key, value in shard.items()}

    def sum(self, *numbers: float) -> list[float]:
        """All-reduce each number, in float64."""
        if len(self) == 1:
            return [*numbers]
        distributed.all_reduce(sums := torch.tensor(numbers, dtype=torch.float64), group=self.group)
        return sums.tolist()

    def barrier(self) -> None:
        self.sum(0)

    def broadcast(self, work: Callable[[], Value]) -> Value:
        """Call `work` on rank zero alone, and return its result on every rank."""
        return self.gather(work() if self.is_rank_zero else None)[0]  # type: ignore[return-value]

    @contextmanager
    def no_timeout(self) -> Iterator[None]:
        """Suspend the stall timeout until the slowest rank has left the block."""
        with self.watchdog.timeout(None):
            yield
            self.barrier()
