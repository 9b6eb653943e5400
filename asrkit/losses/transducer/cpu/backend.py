"""The CPU back end: numba kernels, with each shard of a pass on a thread of its own."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asrkit.losses.jit import require_jit
from asrkit.losses.transducer.cpu import kernels
from asrkit.losses.transducer.cpu.lattice import forward_backward, tdt_forward_backward
from asrkit.losses.transducer.lattice import Cells, Lattices
from asrkit.losses.transducer.primitives import (
    ACTIVATIONS,
    NUM_ARCS,
    Backend,
    Gradients,
    Joint,
    Result,
)
from asrkit.threads import available_threads, map_on_threads


class NumbaBackend(Backend):
    """The kernels take float32 only, so torch converts 16-bit chunks on the way in and out."""

    name = "numba"
    chunk_bytes = 2**21
    alignment = 16  # rows of whole cache lines, for which the products are faster
    # Both limits are in multiply-adds. torch's threads spin for a while after their last job, so a
    # short pass is not split: it would compete with them, and they can run its products instead.
    min_split_work = 5 * 10**8
    min_shard_work = 10**8  # enough to pay for a shard's own gradient sums

    def __init__(self, device: torch.device) -> None:
        require_jit(device)

    def gather(self, joint: Joint, cells: Cells, hidden: Tensor) -> None:
        is_float32 = hidden.dtype == torch.float32
        result = hidden if is_float32 else torch.empty_like(hidden, dtype=torch.float32)
        kernels.gather(*_joint_arguments(joint, cells), result.numpy())
        hidden.copy_(result)

    def score(self, joint: Joint, logits: Tensor, labels: Tensor, scores: Tensor) -> None:
        kernels.score(logits.float().numpy(), joint.blank, labels.numpy(), scores.numpy())

    def lattice(self, scores: Tensor, lattices: Lattices) -> tuple[Tensor, Tensor]:
        durations, offsets = np.array(lattices.durations, np.int64), lattices.offsets
        losses = np.zeros(len(lattices.frames))
        posteriors = scores.new_empty(len(scores), NUM_ARCS + len(durations))
        all_scores, all_posteriors = scores.numpy(), posteriors.numpy()
        scratch = np.zeros((np.diff(offsets).max(), 2))
        for b, (start, stop) in enumerate(pairwise(offsets)):
            lattice = all_scores[start:stop], lattices.frames[b], lattices.states[b]
            if stop > start and len(durations):
                arcs = durations, float(lattices.sigma)
                losses[b] = tdt_forward_backward(
                    *lattice, *arcs, scratch, all_posteriors[start:stop]
                )
            elif stop > start:
                losses[b] = forward_backward(*lattice, scratch, all_posteriors[start:stop])
        return torch.from_numpy(losses).float(), posteriors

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
        result = logits.float()
        arrays = (tensor.numpy() for tensor in (result, labels, scores, posteriors, scales))
        kernels.softmax_gradient(*arrays, joint.blank, np.float32(clamp))
        logits.copy_(result)

    def scatter(self, joint: Joint, cells: Cells, grad_hidden: Tensor, sums: Gradients) -> None:
        arrays = (tensor.numpy() for tensor in (grad_hidden.float(), sums.encoded, sums.predicted))
        kernels.scatter(*_joint_arguments(joint, cells), *arrays)

    def count_shards(self, joint: Joint, num_cells: int) -> int:
        work = num_cells * joint.weight.numel()
        if work < self.min_split_work:
            return 1
        return min(available_threads(), work // self.min_shard_work)

    def run_shards(self, work: Callable[[slice], Result], shards: Sequence[slice]) -> list[Result]:
        return map_on_threads(work, shards) if len(shards) > 1 else super().run_shards(work, shards)


def _joint_arguments(joint: Joint, cells: Cells) -> tuple[Any, ...]:
    return (
        joint.encoded.numpy(),
        joint.predicted.numpy(),
        ACTIVATIONS.index(joint.activation),
        joint.dropout.arguments,
        cells.frames.numpy(),
        cells.states.numpy(),
    )
