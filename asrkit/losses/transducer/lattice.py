"""The (t, u) cells of a batch's lattices, packed so that padding costs nothing."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from asrkit.kernels.launcher import upload


@dataclass(frozen=True)
class Lattices:
    """The size of each utterance's lattice, on the host. Cells are ordered by b, t, then u."""

    frames: np.ndarray  # (B,) int64: T_b
    states: np.ndarray  # (B,) int64: U_b + 1
    durations: tuple[int, ...] = ()  # a TDT's: the frames by which an arc may move
    sigma: float = 0.0  # subtracted from the log-probability of each of a TDT's arcs

    @property
    def offsets(self) -> np.ndarray:
        """(B + 1,): cell (t, u) of utterance b has index `offsets[b] + t * states[b] + u`."""
        return np.concatenate([[0], np.cumsum(self.frames * self.states)])


@dataclass(frozen=True)
class Cells:
    """Lattice cells, each given by the two rows that the joint adds for it."""

    frames: Tensor  # (n,) int32, ascending: b * T + t, a row of the flattened encoder side
    states: Tensor  # (n,) int32: b * (U + 1) + u, a row of the flattened predictor side

    @classmethod
    def pack(
        cls, lattices: Lattices, max_frames: int, max_states: int, device: torch.device
    ) -> Self:
        """Every cell of `lattices`. The host lists the frames and the device expands them."""
        b, t = np.nonzero(np.arange(max_frames) < lattices.frames[:, None])
        widths = lattices.states[b]
        first_cells = np.cumsum(widths) - widths
        by_frame = np.stack([widths, b * max_frames + t, b * max_states - first_cells])
        repeats, rows, shifts = upload(by_frame.astype(np.int32), device)

        count = int(widths.sum())
        frame_of_cell = torch.repeat_interleave(repeats, output_size=count)
        indices = torch.arange(count, dtype=torch.int32, device=device)
        return cls(
            frames=rows.index_select(0, frame_of_cell),
            states=shifts.index_select(0, frame_of_cell).add_(indices),
        )

    def __len__(self) -> int:
        return self.frames.shape[0]

    def __getitem__(self, span: slice) -> Self:
        return type(self)(self.frames[span], self.states[span])

    def select(self, indices: Tensor) -> Self:
        frames, states = self.frames.index_select(0, indices), self.states.index_select(0, indices)
        return type(self)(frames, states)
