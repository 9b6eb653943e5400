"""Changes to training audio. Each is a function of the seed, the epoch and the row alone."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from asrkit.settings import Range

Speeds = Annotated[
    list[float],
    Range(
        "a list of speeds from 0.5 to 2, such as [0.9,1.0,1.1]",
        lambda speeds: bool(speeds) and all(0.5 <= speed <= 2 for speed in speeds),
    ),
]
SPEED_STREAM = 1  # keeps these draws apart from the batch plan's


@dataclass(frozen=True)
class Augmentation:
    seed: int
    speeds: Speeds

    def draw_speeds(self, epoch: int, rows: int) -> np.ndarray:
        """(rows,), all at once, since the batch plan needs the epoch's durations."""
        return np.random.default_rng([self.seed, epoch, SPEED_STREAM]).choice(self.speeds, rows)
