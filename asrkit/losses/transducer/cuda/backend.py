"""Each primitive as a kernel launch: its grid, its block and its arguments."""

import numpy as np
import torch
from torch import Tensor

from asrkit.kernels.launcher import BLOCK, WARP, Argument, Extent, Launcher, ceil_div, upload
from asrkit.kernels.nvrtc import PACK_BYTES, TYPE_NAMES, typed
from asrkit.losses.transducer.cuda.source import SCATTER_CELLS, SCATTER_UNITS
from asrkit.losses.transducer.lattice import Cells, Lattices
from asrkit.losses.transducer.primitives import ACTIVATIONS, NUM_ARCS, Backend, Gradients, Joint
from asrkit.losses.transducer.pytorch.backend import TorchBackend

MAX_DIAGONAL_BLOCK = 256
CELLS_PER_THREAD = 4
MAX_GRID_Y = 65_535


class CudaBackend(Backend):
    name = "cuda"
    # Rows hold whole packs. cuBLAS's fastest products need that too, and V + 1 is often odd.
    alignment = 8

    def __init__(self, launcher: Launcher) -> None:
        self.launch = launcher.launch
        # At H=640 and V=1025 in 16 bits, 768 KiB is 235 rows: several tiles of a product for each
        # multiprocessor, and longer to compute than Python takes to queue.
        self.chunk_bytes = min(launcher.processors * 768 * 2**10, launcher.memory // 64)
        self.self_test_dtypes = tuple(
            dtype for dtype in TYPE_NAMES if dtype != torch.bfloat16 or launcher.has_bfloat16
        )

    def gather(self, joint: Joint, cells: Cells, hidden: Tensor) -> None:
        self.launch(*_by_rows("gather", hidden), *_joint_arguments(joint, cells), hidden)

    def score(self, joint: Joint, logits: Tensor, labels: Tensor, scores: Tensor) -> None:
        self.launch(*_by_rows("score", logits), *_logit_arguments(joint, logits), labels, scores)

    def lattice(self, scores: Tensor, lattices: Lattices) -> tuple[Tensor, Tensor]:
        batch, durations = len(lattices.frames), len(lattices.durations)
        sizes = np.stack([lattices.frames, lattices.states, lattices.offsets[:-1]], axis=1)
        table = upload(np.array([*sizes.flat, *lattices.durations], np.int64), scores.device)
        alpha, beta = (scores.new_empty(len(scores), dtype=torch.float64) for _ in range(2))
        losses = scores.new_empty(batch)
        posteriors = scores.new_empty(len(scores), NUM_ARCS + durations)
        jumps, sigma = table[sizes.size :], float(lattices.sigma)
        shared = (scores, table, jumps, durations, sigma, alpha, beta)

        longest_diagonal = int(np.minimum(lattices.frames, lattices.states).max(initial=1))
        threads = min(WARP * ceil_div(longest_diagonal, WARP), MAX_DIAGONAL_BLOCK)
        self.launch("alpha_beta", (batch, 2), (threads, 1), *shared)
        max_cells = int(np.diff(lattices.offsets).max(initial=1))
        tiles = min(ceil_div(max_cells, BLOCK * CELLS_PER_THREAD), MAX_GRID_Y)
        self.launch("arc_posteriors", (batch, tiles), (BLOCK, 1), *shared, losses, posteriors)
        return losses, posteriors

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
        arguments = (*_logit_arguments(joint, logits), labels, scores, posteriors, scales)
        self.launch(*_by_rows("softmax_gradient", logits), *arguments, float(clamp))

    def scatter(self, joint: Joint, cells: Cells, grad_hidden: Tensor, sums: Gradients) -> None:
        if torch.are_deterministic_algorithms_enabled():  # atomic additions come in any order
            TorchBackend(grad_hidden.device).scatter(joint, cells, grad_hidden, sums)
            return
        count, width = grad_hidden.shape
        warps = BLOCK // WARP
        grid = ceil_div(count, warps * SCATTER_CELLS), ceil_div(width, WARP * SCATTER_UNITS)
        kernel = typed("scatter", grad_hidden.dtype)
        gradients = grad_hidden, sums.encoded, sums.predicted
        self.launch(kernel, grid, (WARP, warps), *_joint_arguments(joint, cells), *gradients)


def _by_rows(template: str, rows: Tensor) -> tuple[str, Extent, Extent]:
    """Give each row a warp, or the part of one that a short row can keep busy."""
    count, width = rows.shape
    packs = width * rows.element_size() // PACK_BYTES
    threads = min(WARP, 2 ** (packs.bit_length() - 1))
    kernel = typed(template, rows.dtype)
    return kernel, (ceil_div(count, BLOCK // threads), 1), (threads, BLOCK // threads)


def _joint_arguments(joint: Joint, cells: Cells) -> tuple[Argument, ...]:
    dropout = joint.dropout.arguments
    sides = joint.encoded, joint.predicted, ACTIVATIONS.index(joint.activation)
    return *sides, *dropout, cells.frames, cells.states, len(cells), joint.encoded.shape[1]


def _logit_arguments(joint: Joint, logits: Tensor) -> tuple[Argument, ...]:
    return logits, *logits.shape, joint.blank, joint.num_durations
