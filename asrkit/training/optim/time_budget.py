"""`trainer.max_time` as a run's only length: its last step is estimated anew at every batch.

The estimate makes the fraction of the steps that are done equal that of the time. So a schedule,
which knows only steps, decays with the clock, and ends as the time does.
"""

import math
import time
from dataclasses import dataclass

SHORTEST_STEP = 0.001  # seconds; assumed until a step has been timed


@dataclass
class TimeBudget:
    seconds: float
    # A checkpoint stores these two, so a run's time adds up over its starts.
    spent: float = 0.0  # seconds of training and validation
    first_step: int = 0  # the step count when the clock first started

    def start(self) -> None:
        self.origin = time.monotonic() - self.spent

    def clock(self) -> float:
        """This rank's reading. All ranks must set `spent` to the same one."""
        return time.monotonic() - self.origin

    def last_step(self, done: int) -> int:
        """The step that will begin as the time ends, at the pace of the run so far."""
        if self.spent >= self.seconds:
            return done
        timed = done - self.first_step
        pace = max(self.spent / timed if timed else 0.0, SHORTEST_STEP)
        return done + 1 + math.ceil((self.seconds - self.spent) / pace)

    def state_dict(self) -> dict[str, float]:
        return {"spent": self.spent, "first_step": self.first_step}
