"""What a back end computes over a batch's graphs."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from asrkit.losses.backends import Selectable
from asrkit.losses.otc.graph import Graphs
from asrkit.types import Padded


class Posteriors(NamedTuple):
    """An utterance with no path has a total of -inf, and zeros in the others."""

    totals: Tensor  # (B,) float64: the log of the summed scores of all paths
    classes: Tensor  # (B, T, C) float32: the probability that a frame emits a class
    entries: Tensor  # (S,) float32: how often a path is expected to enter each state


class BestPaths(NamedTuple):
    scores: Tensor  # (B,) float64, or -inf where there is no path, or NaN
    states: Tensor  # (B, T) int64, with `NO_STATE` in the padding and where the score is not finite


class Backend(Selectable, ABC):
    """`scores` are (B, T, C) contiguous float32, with star's last. Results are on their device."""

    @abstractmethod
    def sum_paths(self, scores: Padded, graphs: Graphs) -> Posteriors: ...

    @abstractmethod
    def best_paths(self, scores: Padded, graphs: Graphs) -> BestPaths: ...
