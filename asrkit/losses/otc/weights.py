"""The weights of OTC's star arcs: their defaults, and their decay over a run."""

import math
from dataclasses import dataclass
from typing import Literal

from asrkit.losses.otc.graph import StarWeights
from asrkit.settings import Fraction

Weight = float | Literal["auto"] | None  # None leaves the arc out
# A bypass costs this many times as much as to guess each token of its word. Below 1, a weak model
# learns to emit blanks and bypass everything.
BYPASS_FACTOR = 1.5
SELF_LOOP_COST = 1.2


@dataclass(frozen=True)
class StarSchedule:
    bypass_weight: Weight = "auto"
    self_loop_weight: Weight = "auto"
    bypass_decay: Fraction = 0.8  # the share of the weight that is left at the end of the run
    self_loop_decay: Fraction = 1.0

    def star_weights(self, tokens: int, progress: float) -> StarWeights:
        """For a vocabulary of so many `tokens` beside blank, when `progress` of the run is done."""
        # Star's probability is at most 1 / tokens, so a weight of log(tokens) would make it free.
        free = math.log(tokens)
        bypass_left, self_loop_left = self.bypass_decay**progress, self.self_loop_decay**progress
        return StarWeights(
            _decayed(self.bypass_weight, free, bypass_left),
            _decayed(self.self_loop_weight, free - SELF_LOOP_COST, self_loop_left),
            -BYPASS_FACTOR * free * bypass_left if self.bypass_weight == "auto" else 0.0,
        )


def alignment_weights(tokens: int) -> StarWeights:
    """For the best path under a trained model."""
    return StarWeights(math.log(tokens) - 6, math.log(tokens) - 4)


def _decayed(weight: Weight, auto: float, factor: float) -> float:
    if weight is None:
        return -math.inf
    return factor * (auto if weight == "auto" else weight)
