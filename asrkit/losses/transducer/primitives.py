"""What a back end of the transducer loss supplies: five primitives, and how to run them.

Every tensor is contiguous and on the loss's device, and every index is in range. Hidden vectors,
logits and their gradients have the type of `Joint.weight`; all else is float32 unless marked.
A primitive never waits for the device, and never turns NaN into a number.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from asrkit.kernels.dropout import Dropout
from asrkit.losses.backends import Selectable
from asrkit.losses.transducer.lattice import Cells, Lattices

ACTIVATIONS = ("relu", "tanh", "sigmoid")

# A cell's `scores` are the log-probabilities of the two arcs that leave it, then the log-sum-exp of
# its logits. Its `posteriors` are those arcs' posterior probabilities, which sum to its occupancy.
# For a TDT, both have one more column for each of the D durations.
BLANK, LABEL, NORM = range(3)
NUM_SCORES, NUM_ARCS = 3, 2

# Smaller logit gradients become zero: denormal numbers slow a CPU's matrix products many times.
NEGLIGIBLE = 1e-20

Result = TypeVar("Result")


@dataclass(frozen=True)
class Joint:
    """A cell's logits are `linear(dropout(activation(encoded[frame] + predicted[state])))`.

    Their C columns are the V tokens, blank, any durations, and padding. Zeros pad C and H to
    multiples of the back end's `alignment`.
    """

    encoded: Tensor  # (B * T, H)
    predicted: Tensor  # (B * (U + 1), H)
    weight: Tensor  # (C, H), in the compute dtype of the matrix products
    bias: Tensor  # (C,), in the same dtype
    activation: str
    dropout: Dropout
    blank: int  # V
    num_durations: int  # D


class Gradients(NamedTuple):
    """Float32, shaped like the tensors of `Joint`."""

    encoded: Tensor
    predicted: Tensor
    weight: Tensor
    bias: Tensor


class Backend(Selectable, ABC):
    chunk_bytes: int  # the budget for one chunk's hidden vectors and logits
    alignment = 1
    self_test_dtypes: tuple[torch.dtype, ...] = (torch.float32,)  # those with their own kernels

    @abstractmethod
    def gather(self, joint: Joint, cells: Cells, hidden: Tensor) -> None:
        """Fill `hidden` (n, H): add each cell's two rows, activate, and drop out."""

    @abstractmethod
    def score(self, joint: Joint, logits: Tensor, labels: Tensor, scores: Tensor) -> None:
        """Fill `scores` (n, 3 + D) from `logits` (n, C), which may be overwritten.

        `labels` (n,) int32 holds each cell's next token, or blank where none is left.
        """

    @abstractmethod
    def lattice(self, scores: Tensor, lattices: Lattices) -> tuple[Tensor, Tensor]:
        """Forward-backward in float64. Return the losses (B,) and the posteriors (N, 2 + D).

        A lattice with no frames has loss zero. One whose loss is not finite has NaN posteriors.
        """

    @abstractmethod
    def softmax_gradient(
        self,
        joint: Joint,
        logits: Tensor,
        labels: Tensor,
        scores: Tensor,
        posteriors: Tensor,
        scales: Tensor,
        clamp: float,
    ) -> None:
        """Replace `logits` by their gradient, clamped to `clamp`, then times `scales` (n,).

        The gradient is the softmax times the cell's occupancy, less each arc's posterior at its
        class. Durations have a softmax of their own, and the gradient of the padding is zero.
        """

    @abstractmethod
    def scatter(self, joint: Joint, cells: Cells, grad_hidden: Tensor, sums: Gradients) -> None:
        """Take `grad_hidden` (n, H) back through `gather`, and add it to the rows of `sums`."""

    def count_shards(self, joint: Joint, num_cells: int) -> int:
        """The number of shards into which to split a pass over `num_cells` cells."""
        return 1

    def run_shards(self, work: Callable[[slice], Result], shards: Sequence[slice]) -> list[Result]:
        """Run the shards of a pass, perhaps in parallel, and return their results in order."""
        return [work(shard) for shard in shards]
