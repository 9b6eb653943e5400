"""The OTC loss's back ends, and their self-test."""

import numpy as np
import torch

from asrkit.kernels.launcher import launcher, upload
from asrkit.kernels.selection import Results, compare
from asrkit.losses.backends import Selector
from asrkit.losses.otc.backend import Backend
from asrkit.losses.otc.cuda import PROGRAM, CudaBackend
from asrkit.losses.otc.graph import Graphs, StarWeights
from asrkit.losses.otc.pytorch import TorchBackend
from asrkit.types import Padded, Pronunciations


def _load_numba(device: torch.device) -> Backend:
    from asrkit.losses.otc.cpu import NumbaBackend

    return NumbaBackend(device)


def compare_with_torch(backend: Backend, device: torch.device) -> None:
    """The batch has more states than a warp, an empty transcript, and an utterance with no path."""
    words = [[[0, 0, 1], [2]], [[1]], [[1, 2], [0, 2]]]
    transcripts = [
        Pronunciations(words, silence=3),
        Pronunciations([]),
        *2 * [Pronunciations(words)],
    ]
    graphs = Graphs.of(transcripts, blank=4, stars=StarWeights(-1.0, -0.5))
    values = np.random.default_rng(0).normal(size=(4, 9, 6)).astype(np.float32)
    scores = Padded(upload(values, device), torch.tensor([8, 3, 2, 9]))

    def results(own: Backend) -> Results:
        sums, best = own.sum_paths(scores, graphs), own.best_paths(scores, graphs)
        return {
            "the loss": sums.totals.nan_to_num(torch.nan, neginf=-1.0),
            "the gradient": sums.classes,
            "the count of stars": sums.entries,
            "the best score": best.scores.nan_to_num(torch.nan, neginf=-1.0),
            "the best path": best.states,
        }

    compare(results(backend), results(TorchBackend()), tolerance=1e-4)


select_backend = Selector[Backend](
    "OTC loss",
    {
        "cuda": lambda device: CudaBackend(launcher(PROGRAM, device)),
        "numba": _load_numba,
        "torch": lambda _: TorchBackend(),
    },
    compare_with_torch,
)
