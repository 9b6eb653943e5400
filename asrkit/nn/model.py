"""The whole model: features, an encoder, and one or more heads."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from asrkit.nn.cpu.packed import can_pack, encode_packed
from asrkit.nn.features import LogMel
from asrkit.nn.heads import Transducer
from asrkit.nn.precomputed import PrecomputedFeatures
from asrkit.types import Padded, Prompt


class SpeechModel(nn.Module):
    """`forward` encodes its input. The losses and the searches call the heads themselves."""

    # Each head is an attribute, which is None if the model lacks it.
    transducer: Transducer | None
    ctc: nn.Module | None

    def __init__(
        self,
        *,
        features: LogMel,  # or PrecomputedFeatures, or a class of the user's own
        augment: nn.Module | None,
        encoder: nn.Module,
        heads: Mapping[str, nn.Module | None],
        conditioning: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.features = features
        self.augment = augment
        self.encoder = encoder
        self.conditioning = conditioning
        for name, head in heads.items():
            setattr(self, name, head)
        self.head_names = tuple(heads)

    def forward(self, audio: Padded, prompts: Sequence[Prompt] = ()) -> Padded:
        """Map `audio` (B, samples), or stored features, to encoder states (B, T, width)."""
        features = self.masked(self.features(audio))
        if can_pack(self.encoder, features):
            return self.conditioned(encode_packed(self.encoder, features), prompts)
        return self.conditioned(self.encoder(features), prompts)

    def conditioned(self, encoded: Padded, prompts: Sequence[Prompt] = ()) -> Padded:
        """The states that the heads read: the encoder's, unless a prompt conditions them."""
        return encoded if self.conditioning is None else self.conditioning(encoded, prompts)

    def masked(self, features: Padded) -> Padded:
        return features if self.augment is None else self.augment(features)

    @property
    def heads(self) -> list[str]:
        """The names of the model's heads, in the order in which they were built."""
        return [name for name in self.head_names if getattr(self, name) is not None]

    @property
    def has_block_states(self) -> bool:
        """Whether `encoder.states` is usable. An inherited one would bypass a new `forward`."""
        classes = type(self.encoder).__mro__
        return "states" in vars(next(x for x in classes if {"forward", "states"} & {*vars(x)}))

    @property
    def width(self) -> int:
        return self.encoder.output_dim  # type: ignore[return-value]

    @property
    def precomputed(self) -> PrecomputedFeatures | None:
        """The front end, if the model takes stored features in place of audio."""
        return self.features if isinstance(self.features, PrecomputedFeatures) else None

    @property
    def sample_rate(self) -> Any:
        """Its input's steps in a second: an int for audio, and a float for stored features."""
        return self.features.sample_rate

    @property
    def frame_seconds(self) -> float:
        """The time between two encoder frames."""
        subsampling: int = self.encoder.subsampling  # type: ignore[assignment]
        return self.features.hop * subsampling / self.sample_rate

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device
