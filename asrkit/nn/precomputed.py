"""The front end of a model that takes stored features in place of audio."""

from collections.abc import Iterable
from typing import Annotated, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from asrkit.errors import UserError
from asrkit.nn.arguments import check_padded
from asrkit.nn.features import Seconds, standardize
from asrkit.settings import Range, checks_types
from asrkit.types import Padded

Width = Annotated[int, Range("a whole number from 1 to 65536", lambda n: 1 <= n <= 2**16)]
# What `projection="auto"` means. Model files store that word, so these two cannot change.
WIDEST_FILTERBANK, PROJECTED_WIDTH = 160, 80


class PrecomputedFeatures(nn.Module):
    """Normalises stored features, such as filterbanks or SSL states, and may project them.

    One frame is one sample of its input, so `sample_rate` is the frame rate and `hop` is 1.

    Args:
        width: the values in a frame.
        frame_shift: the seconds between two frames.
        kind: the extractor's name, such as "kaldi-fbank", if it is known.
        normalize: True standardises each dimension over the utterance (CMVN). "fixed" does so by
            the training set's statistics (global CMVN). False does neither.
        projection: the width to which a learned linear layer maps each frame, or None. "auto" is 80
            for frames wider than 160, which are no spectrum and would be costly to convolve.
    """

    mean: Tensor
    deviation: Tensor
    hop = 1

    @checks_types
    def __init__(
        self,
        *,
        width: Width,
        frame_shift: Seconds,
        kind: str | None = None,
        normalize: bool | Literal["fixed"] = True,
        projection: Width | Literal["auto"] | None = "auto",
    ) -> None:
        super().__init__()
        self.width, self.frame_shift, self.kind = width, frame_shift, kind
        self.sample_rate = 1 / frame_shift
        self.normalize = normalize
        if normalize == "fixed":
            self.register_buffer("mean", torch.zeros(width))
            self.register_buffer("deviation", torch.ones(width))
        if projection == "auto":
            projection = PROJECTED_WIDTH if width > WIDEST_FILTERBANK else None
        self.output_dim = projection or width
        # With no bias, the padding stays zero.
        self.project = nn.Linear(width, projection, bias=False) if projection else nn.Identity()

    def forward(self, features: Padded) -> Padded:
        """Map `features` (B, T, width) to float32 (B, T, output_dim), zero in the padding."""
        check_padded("features", features)
        if features.values.shape[2:] != (self.width,):
            raise UserError(
                f"This model takes stored features of shape (batch, frames, {self.width}), and no "
                f"audio. The batch has shape {tuple(features.values.shape)}."
            )
        values = features.values.float()
        if not values.shape[1]:  # the encoder needs a frame, even of padding
            values = functional.pad(values, (0, 0, 0, 1))
        features = features.with_values(values)
        if self.normalize is True:
            values = standardize(features).values
        elif self.normalize == "fixed":
            values = (values - self.mean) / self.deviation
        return features.with_values(self.project(values * features.mask()[..., None]).float())

    def estimate_statistics(self, matrices: Iterable[Tensor]) -> None:
        """Set the constants of global CMVN from `matrices`, each (frames, width)."""
        count, (sums, squares) = 0, torch.zeros(2, self.width, dtype=torch.float64)
        for matrix in map(Tensor.double, matrices):
            count += len(matrix)
            sums, squares = sums + matrix.sum(0), squares + matrix.square().sum(0)
        self.mean.copy_(mean := sums / max(count, 1))
        deviation = (squares / max(count, 1) - mean.square()).clamp(min=0).sqrt()
        # A dimension that is constant in training must not be magnified in other data.
        self.deviation.copy_(deviation.where(deviation > 1e-4 * deviation.max(), 1.0))
