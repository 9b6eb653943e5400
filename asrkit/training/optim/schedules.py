"""Learning-rate schedules: the fraction of `optim.lr` to use at each step.

Each is a function of the step alone, so a resumed run has no schedule state to restore.
"""

import inspect
import math
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from asrkit.errors import UserError
from asrkit.settings import TARGET, Fraction, NonNegative, construct, construct_named, import_target


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A linear warm-up to exactly 1, then the subclass's decay."""

    total_steps: int
    warmup: NonNegative  # steps, or below 1 a fraction of the run

    @property
    def warmup_steps(self) -> int:
        return max(1, round(self.warmup * self.total_steps if self.warmup < 1 else self.warmup))

    def warmed_up(self, step: int) -> float:
        """How much of the warm-up lies behind step number `step`, which counts from 1."""
        return min(1.0, step / self.warmup_steps)

    def __call__(self, step: int) -> float:
        return self.warmed_up(step) if step <= self.warmup_steps else self.decay(step)

    def decay(self, step: int) -> float:
        raise NotImplementedError

    def set_lr(self, optimizer: Optimizer, step: int) -> None:
        for group in optimizer.param_groups:
            group["lr"] = optimizer.defaults["lr"] * self(step) * group.get("lr_factor", 1)

    def way_to_end(self, step: int, start: int) -> float:
        """0 up to `start`, and 1 just after the last step, so that the last step still learns."""
        return min(1.0, max(0, step - start) / max(1, self.total_steps + 1 - start))


@dataclass(frozen=True, kw_only=True)
class Cosine(Schedule):
    floor: Fraction

    def decay(self, step: int) -> float:
        height = (1 + math.cos(math.pi * self.way_to_end(step, self.warmup_steps))) / 2
        return self.floor + (1 - self.floor) * height


@dataclass(frozen=True, kw_only=True)
class Noam(Schedule):
    def decay(self, step: int) -> float:
        return math.sqrt(self.warmup_steps / step)


@dataclass(frozen=True, kw_only=True)
class WarmupStableDecay(Schedule):
    decay_share: Fraction
    floor: Fraction

    def decay(self, step: int) -> float:
        start = max(self.warmup_steps, round(self.total_steps * (1 - self.decay_share)))
        return 1 - (1 - self.floor) * self.way_to_end(step, start)


SCHEDULES = {"cosine": Cosine, "noam": Noam, "wsd": WarmupStableDecay}


class TorchSchedule(Schedule):
    """A torch `LRScheduler`, stepped once an optimiser step. A resume replays it from the start."""

    def __init__(self, section: dict[str, Any], optimizer: Optimizer, total_steps: int) -> None:
        super().__init__(total_steps=total_steps, warmup=0.1)  # SpecAugment still ramps up
        self.factory = import_target(section[TARGET], "schedule")
        self.options = {key: value for key, value in section.items() if key != TARGET}
        self.start(optimizer)  # which refuses bad keys now
        self.scheduler: LRScheduler | None = None  # loading the optimiser's state may follow

    def start(self, optimizer: Optimizer) -> LRScheduler:
        for group in optimizer.param_groups:
            group["lr"] = optimizer.defaults["lr"] * group.get("lr_factor", 1)
            group.pop("initial_lr", None)
        length = dict.fromkeys(
            ["total_steps", "T_max", "num_training_steps"], max(1, self.total_steps)
        )
        known = length | {"max_lr": [group["lr"] for group in optimizer.param_groups]}
        taken = known.keys() & inspect.signature(self.factory).parameters.keys()
        options = {key: known[key] for key in taken} | self.options
        scheduler = construct(partial(self.factory, optimizer), options, "schedule")
        if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau):
            raise UserError(
                f"schedule.{TARGET} must give an LRScheduler that depends on the step alone. "
                "Choose another."
            )
        self.step = 1
        return scheduler

    def set_lr(self, optimizer: Optimizer, step: int) -> None:
        self.scheduler = self.scheduler or self.start(optimizer)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*`optimizer.step")  # of the order in a replay
            # A long run's total is an estimate, and some schedulers raise past their end.
            while self.step < min(step, self.total_steps):
                self.scheduler.step()
                self.step += 1


def build_schedule(section: Any, optimizer: Optimizer, total_steps: int) -> Schedule:
    if isinstance(section, dict) and TARGET in section:
        return TorchSchedule(section, optimizer, total_steps)
    return construct_named(SCHEDULES, section, "schedule", total_steps=total_steps)
