"""Cache-aware streaming: a causal model's own layers, run a chunk at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from asrkit.nn.attention import Cache, Frames, relative_sinusoids
from asrkit.nn.conformer import ConformerEncoder
from asrkit.nn.features import LogMel
from asrkit.nn.model import SpeechModel
from asrkit.nn.subsampling import Subsampling


def obstacles_to_streaming(model: SpeechModel) -> list[str]:
    features, encoder = model.features, model.encoder
    if type(features) is not LogMel or type(encoder) is not ConformerEncoder:
        return ["its features or its encoder are not asrkit's own"]
    if encoder.chunk_contexts:
        return ["its attention (chunked_limited_with_rc) needs buffered streaming, not a cache"]
    left, right = encoder.contexts[0] if encoder.contexts else (-1, -1)
    obstacles = {
        "it normalises its features over the utterance": features.normalize is True,
        "its attention is not in chunks": right != 0 and not (encoder.chunked and right > 0),
        "its attention has no limit to the left": left < 0,
        "it has global tokens": encoder.global_tokens,
        "its subsampling looks ahead": not encoder.subsample.causal,
        "its convolutions look ahead": encoder.convolution_lookahead,
    }
    return [obstacle for obstacle, holds in obstacles.items() if holds]


class FeatureStream:
    def __init__(self, features: LogMel) -> None:
        self.features = features
        self.half = features.fft_size // 2
        self.samples = features.window.new_zeros(self.half)  # the samples of the frames to come
        self.previous = features.window.new_zeros(1)
        self.received = self.emitted = 0  # samples taken in, and frames given out
        self.has_ended = False

    def add(self, samples: Tensor) -> None:
        joined = torch.cat([self.previous, samples])
        emphasized = joined[1:].sub(joined[:-1], alpha=self.features.preemphasis)
        self.samples, self.previous = torch.cat([self.samples, emphasized]), joined[-1:]
        self.received += len(samples)

    @property
    def ready(self) -> int:
        """How many frames can be taken."""
        hop, reflect = self.features.hop, self.features.reflect
        if self.has_ended:
            return self.received // hop + (reflect and self.received > 0) - self.emitted
        return min(self.received // hop, (self.received - self.half - 1) // hop + 1) - self.emitted

    def take(self, count: int) -> Tensor:
        """The next frames of features, (count, mels)."""
        hop, half = self.features.hop, self.half
        size = 2 * half + count * hop
        first = self.emitted * hop - half  # the first sample's position in the audio
        samples = functional.pad(self.samples[:size], (0, max(0, size - len(self.samples))))
        if self.features.reflect:
            positions = torch.arange(first, first + size, device=samples.device).abs()
            mirrored = positions.minimum(2 * (self.received - 1) - positions).clamp(min=0)
            samples = samples[(mirrored - first).clamp(0, size - 1)]
        self.samples, self.emitted = self.samples[count * hop :], self.emitted + count
        return self.features.scaled(self.features.levels(samples[None]))[0, :count]


class SubsamplingStream:
    def __init__(self, subsample: Subsampling) -> None:
        self.subsample = subsample
        self.caches: dict[int, Tensor] = {}  # by stage, the inputs that its next output needs

    def __call__(self, features: Tensor, is_last: bool) -> Tensor:
        """(T, mels) to (frames, dim)."""
        image = features[None, None]
        for number, stage in enumerate(self.subsample.stages):
            start = image.new_zeros(*image.shape[:2], 2, image.shape[3])
            image = torch.cat([self.caches.get(number, start), image], dim=2)
            count = (image.shape[2] + is_last - 1) // 2
            self.caches[number] = image[:, :, 2 * count :]
            # Two extra frames of padding keep the input at least as long as the kernel.
            image = stage(functional.pad(image, (2, 1, 0, 2)))[:, :, :count].relu()
        return self.subsample.to_frames(image)[0]


class EncoderStream:
    """The encoder in chunks. It gives what it would on the whole utterance, with `contexts[0]`."""

    def __init__(self, encoder: ConformerEncoder) -> None:
        assert encoder.contexts
        (left, right), zeros = encoder.contexts[0], encoder.subsample.project.bias.new_zeros
        self.encoder, self.chunk = encoder, right + 1
        self.subsample = SubsamplingStream(encoder.subsample)
        self.left_context, self.seen = left // self.chunk * self.chunk, 0
        before = encoder.kernel - 1
        self.caches = [
            (Cache(self.left_context), Cache(before, zeros(1, before, encoder.output_dim)))
            for _ in encoder.blocks
        ]

    @property
    def wanted(self) -> int:
        """The number of feature frames that complete the next chunk."""
        factor = self.encoder.subsampling
        return self.chunk * factor - (0 if self.seen else factor - 1)

    def __call__(self, features: Tensor, is_last: bool = False) -> Tensor:
        """`wanted` frames of features, or at the end fewer, to states (frames, dim)."""
        x = self.subsample(features, is_last) * self.encoder.input_scale
        return torch.cat([*map(self.encode, x.split(self.chunk))]) if len(x) else x

    def encode(self, chunk: Tensor) -> Tensor:
        (count, dim), x = chunk.shape, chunk[None]
        keys = min(self.seen, self.left_context) + count
        valid = torch.ones(1, count, dtype=torch.bool, device=x.device)
        frames = Frames(valid, ~valid[:, :1], relative_sinusoids(count, keys, dim, x.device))
        for block, caches in zip(self.encoder.blocks, self.caches, strict=True):
            x = block(x, frames, *caches)
        self.seen += count
        return x[0]
