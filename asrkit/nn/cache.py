"""What a layer keeps of a stream's earlier frames."""

import torch
from torch import Tensor


class Cache:
    def __init__(self, frames: int, start: Tensor | None = None) -> None:
        self.frames = frames  # the most that it keeps
        self.kept = start

    def and_then(self, x: Tensor) -> Tensor:
        """The kept frames followed by x (B, T, ...), of which it then keeps the last."""
        joined = x if self.kept is None else torch.cat([self.kept.to(x.dtype), x], dim=1)
        self.kept = joined[:, max(0, joined.shape[1] - self.frames) :]
        return joined
