"""The CPU back end: numba kernels, with whole lanes of chunks on threads of their own."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numba.extending import is_jitted
from torch import Tensor

from asrkit.losses.transducer.cpu import kernels
from asrkit.losses.transducer.cpu.lattice import sum_paths, sum_tdt_paths
from asrkit.losses.transducer.lattice import Cells, Lattices
from asrkit.losses.transducer.primitives import ACTIVATIONS, NUM_FLOWS, Backend, Joint, Result
from asrkit.threads import available_threads, map_on_threads


class NumbaBackend(Backend):
    """The kernels know float32 only, so torch converts 16-bit chunks on the way in and out."""

    name = "numba"
    chunk_bytes = 2**21
    alignment = 16  # rows of whole cache lines, for which the products are faster
    # Both in multiply-adds. torch's own threads spin for a while after their last job, and a
    # short pass would spend its life competing with them: it does better to lend them its products.
    min_split_work = 5 * 10**8
    min_lane_work = 10**8  # enough to pay for a lane's own gradient sums

    def __init__(self, device: torch.device) -> None:
        if device.type != "cpu":
            raise RuntimeError("it runs on the CPU only")
        if not is_jitted(kernels.gather):
            raise RuntimeError("NUMBA_DISABLE_JIT is set")

    def gather(self, joint: Joint, cells: Cells, hidden: Tensor) -> None:
        is_wide = hidden.dtype == torch.float32
        wide = hidden if is_wide else torch.empty_like(hidden, dtype=torch.float32)
        kernels.gather(*_joint_arguments(joint, cells), wide.numpy())
        hidden.copy_(wide)

    def score(self, joint: Joint, logits: Tensor, labels: Tensor, scores: Tensor) -> None:
        kernels.score(logits.float().numpy(), joint.blank, labels.numpy(), scores.numpy())

    def lattice(self, scores: Tensor, lattices: Lattices) -> tuple[Tensor, Tensor]:
        durations, offsets = np.array(lattices.durations, np.int64), lattices.offsets
        losses = np.zeros(len(lattices.frames))
        flows = scores.new_empty(len(scores), NUM_FLOWS + len(durations))
        all_scores, all_flows = scores.numpy(), flows.numpy()
        scratch = np.zeros((np.diff(offsets).max(), 2))
        for b, (start, stop) in enumerate(pairwise(offsets)):
            own = all_scores[start:stop], lattices.frames[b], lattices.states[b]
            if stop > start and len(durations):
                arcs = durations, float(lattices.sigma)
                losses[b] = sum_tdt_paths(*own, *arcs, scratch, all_flows[start:stop])
            elif stop > start:
                losses[b] = sum_paths(*own, scratch, all_flows[start:stop])
        return torch.from_numpy(losses).float(), flows

    def softmax_gradient(
        self,
        joint: Joint,
        logits: Tensor,
        labels: Tensor,
        scores: Tensor,
        flows: Tensor,
        scales: Tensor,
        clamp: float,
    ) -> None:
        wide = logits.float()
        arrays = (tensor.numpy() for tensor in (wide, labels, scores, flows, scales))
        kernels.softmax_gradient(*arrays, joint.blank, np.float32(clamp))
        logits.copy_(wide)

    def scatter(
        self,
        joint: Joint,
        cells: Cells,
        grad_hidden: Tensor,
        grad_encoded: Tensor,
        grad_predicted: Tensor,
    ) -> None:
        arrays = (tensor.numpy() for tensor in (grad_hidden.float(), grad_encoded, grad_predicted))
        kernels.scatter(*_joint_arguments(joint, cells), *arrays)

    def count_lanes(self, joint: Joint, num_cells: int) -> int:
        work = num_cells * joint.weight.numel()
        if work < self.min_split_work:
            return 1
        return min(available_threads(), work // self.min_lane_work)

    def run_lanes(self, work: Callable[[slice], Result], lanes: Sequence[slice]) -> list[Result]:
        return map_on_threads(work, lanes) if len(lanes) > 1 else super().run_lanes(work, lanes)


def _joint_arguments(joint: Joint, cells: Cells) -> tuple[Any, ...]:
    return (
        joint.encoded.numpy(),
        joint.predicted.numpy(),
        ACTIVATIONS.index(joint.activation),
        (joint.dropout.seed, joint.dropout.threshold, joint.dropout.gain),
        cells.frames.numpy(),
        cells.states.numpy(),
    )
