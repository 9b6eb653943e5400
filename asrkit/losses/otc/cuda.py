"""The CUDA back end. It never waits for the GPU, and is deterministic."""

from pathlib import Path

import numpy as np
import torch

from asrkit.kernels.launcher import WARP, Argument, Extent, Launcher, ceil_div, upload
from asrkit.kernels.nvrtc import Program
from asrkit.losses.otc.backend import Backend, BestPaths, Posteriors
from asrkit.losses.otc.graph import NO_STATE, Graphs
from asrkit.types import Padded

KERNELS = "otc_alpha_beta", "otc_classes", "otc_entries", "otc_viterbi"
PROGRAM = Program(Path(__file__).with_suffix(".cu"), KERNELS, {"NO_STATE": NO_STATE})
MAX_BLOCK = 512  # threads


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, launcher: Launcher) -> None:
        self.launch = launcher.launch

    def sum_paths(self, scores: Padded, graphs: Graphs) -> Posteriors:
        values, trellis = scores.values, _trellis(scores, graphs)
        (batch, frames, _), states = values.shape, len(graphs.labels)
        alpha, beta = values.new_empty(2, frames + 1, states, dtype=torch.float64)
        totals = alpha.new_empty(batch)
        classes, entries = torch.zeros_like(values), values.new_zeros(states)
        successors = upload(graphs.successors, values.device), graphs.successors.shape[1]
        lattice = alpha, beta, totals
        self.launch("otc_alpha_beta", (batch, 2), _block(graphs), *trellis, *successors, *lattice)
        for kernel, threads, result in (
            ("otc_classes", frames, classes),
            ("otc_entries", _most_states(graphs), entries),
        ):
            grid = batch, ceil_div(threads, WARP)
            self.launch(kernel, grid, (WARP, 1), *trellis, *lattice, result)
        return Posteriors(totals, classes, entries)

    def best_paths(self, scores: Padded, graphs: Graphs) -> BestPaths:
        values, trellis = scores.values, _trellis(scores, graphs)
        (batch, frames, _), states = values.shape, len(graphs.labels)
        alpha = values.new_empty(2, states, dtype=torch.float64)
        moves = values.new_empty(frames, states, dtype=torch.int16)
        paths = values.new_full((batch, frames), NO_STATE, dtype=torch.int64)
        best = BestPaths(alpha.new_empty(batch), paths)
        self.launch("otc_viterbi", (batch, 1), _block(graphs), *trellis, alpha, moves, *best)
        return best


def _trellis(scores: Padded, graphs: Graphs) -> tuple[Argument, ...]:
    """The kernels' TRELLIS_PARAMETERS."""
    values, lengths = scores.values, scores.lengths.long().contiguous().numpy(force=True)
    arrays = graphs.bounds, graphs.labels, graphs.weights, graphs.finals, graphs.predecessors
    on_device = (upload(x, values.device) for x in (lengths, *arrays))
    return values, *values.shape[1:], *on_device, graphs.predecessors.shape[1]


def _most_states(graphs: Graphs) -> int:
    return int(np.diff(graphs.bounds).max())


def _block(graphs: Graphs) -> Extent:
    return min(WARP * ceil_div(_most_states(graphs), WARP), MAX_BLOCK), 1
