"""The sides, in the order in which they run, so that a deadline costs the least telling ones."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from asrkit.types import Padded


@dataclass(frozen=True)
class System:
    """What the `training` and the `decoding` of each library's module return.

    `on` takes audio and tokens and does what a data loader would. The function that it returns is
    timed. In training that gives the loss, and in decoding the number of tokens.
    """

    model: torch.nn.Module
    on: Callable[[Padded, Padded], Callable[[], Any]]
    paths: str


@dataclass(frozen=True)
class Side:
    library: str
    part: str  # training or decoding
    options: dict[str, Any] = field(default_factory=dict)
    # The blocks that it runs beforehand, to compile: none, a few, or all if this is None.
    warm_up_layers: int | None = 0
    by_default: bool = True

    def module(self) -> ModuleType:
        return importlib.import_module(f"benchmarks.gpu.in_{self.library}")


def parakeet(attention: str, compiled: str | None = None) -> Side:
    # The first block's input is bf16 and the others' float32, so two blocks make all the graphs.
    layers = {None: 0, "blocks": 2, "whole": None}[compiled]
    options = {"attention": attention, "compiled": compiled}
    return Side("transformers", "training", options, layers, by_default=compiled != "whole")


SIDES = {
    "asrkit-compiled": Side("asrkit", "training", {"compiled": True}, warm_up_layers=None),
    "transformers-sdpa-compiled": parakeet("sdpa", "blocks"),
    "asrkit": Side("asrkit", "training", {"compiled": False}),
    "transformers-sdpa": parakeet("sdpa"),
    "transformers-plain-compiled": parakeet("eager", "blocks"),
    "transformers-plain": parakeet("eager"),
    "asrkit-plain": Side(
        "asrkit", "training", {"compiled": False, "kernels": False}, by_default=False
    ),
    "transformers-whole": parakeet("sdpa", "whole"),
    "asrkit-greedy-graphs": Side("asrkit", "decoding", {"graphs": True}),
    "asrkit-greedy": Side("asrkit", "decoding", {"graphs": False}),
    "transformers-greedy": Side("transformers", "decoding"),
    "nemo": Side("nemo", "training", {"sdpa": False, "with_torchaudio": False}),
    "nemo-sdpa-torchaudio": Side("nemo", "training", {"sdpa": True, "with_torchaudio": True}),
    "nemo-greedy": Side("nemo", "decoding"),
}
