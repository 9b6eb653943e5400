"""Learning-rate schedules: the share of `optim.lr` to use at each step.

Each is a function of the step alone, so a resumed run has no schedule state to restore.
"""

import math
from dataclasses import dataclass

from asrkit.settings import Fraction, NonNegative


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A linear warm-up to exactly 1, then the subclass's decay."""

    total_steps: int
    warmup: NonNegative  # steps, or below 1 a share of the run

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
