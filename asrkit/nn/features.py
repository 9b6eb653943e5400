"""The front end: log-mel features from raw audio, and SpecAugment."""

import math
from typing import Annotated, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from asrkit.kernels.tf32 import exact_product
from asrkit.nn.arguments import check_padded
from asrkit.nn.dispatch import is_eager_on_cpu
from asrkit.settings import CountOrZero, Fraction, NonNegative, Range, checks_types
from asrkit.types import Padded

Rate = Annotated[int, Range("whole hertz from 1000 to 384000", lambda n: 1000 <= n <= 384_000)]
# The frames of a second, and their overlap, multiply the memory that any audio takes.
Seconds = Annotated[float, Range("seconds from 0.001 to 1", lambda x: 0.001 <= x <= 1)]
MAX_OVERLAP = 64  # hops in a window
Mels = Annotated[int, Range("a whole number from 1 to 1024", lambda n: 1 <= n <= 1024)]
ENERGY_FLOOR = 2.0**-24
CPU_GROUP_SAMPLES = 2**17  # the spectra of this many samples stay in the CPU's cache
FIXED_MEAN, FIXED_STD = 4.0, 3.0  # typical of speech with pauses, in nats above the energy floor
Masks = Annotated[int, Range("a whole number from 0 to 1000", lambda n: 0 <= n <= 1000)]
# A stronger warp could change the order of the bands.
Warp = Annotated[float, Range("a number from 0 to 0.15", lambda x: 0 <= x <= 0.15)]
GAIN_COSINES = 4  # the number of cosines whose sum is the gain across the bands


class LogMel(nn.Module):
    """Log-mel filterbank features.

    Args:
        sample_rate: the audio's, in hertz.
        mels: the number of bands, which is also `output_dim`.
        window_seconds: the length of the Hann window.
        hop_seconds: the time between two frames.
        preemphasis: the pre-emphasis coefficient; 0 turns it off.
        dither: the standard deviation of the noise added in training.
        normalize: True standardises each band over the utterance (CMVN). "fixed" shifts and scales
            by constants, which suits streaming and very short utterances. False does neither.
        reflect: pads by reflection and not with zeros, and gives one more frame, as NeMo did
            before 2.5.
    """

    window: Tensor
    filters: Tensor

    @checks_types
    def __init__(
        self,
        *,
        sample_rate: Rate = 16000,
        mels: Mels = 80,
        window_seconds: Seconds = 0.025,
        hop_seconds: Seconds = 0.01,
        preemphasis: Fraction = 0.97,
        dither: NonNegative = 1e-5,
        normalize: bool | Literal["fixed"] = True,
        reflect: bool = False,
    ) -> None:
        super().__init__()
        self.sample_rate = sample_rate
        self.output_dim = mels
        self.hop = round(hop_seconds * sample_rate)
        self.preemphasis = preemphasis
        self.dither = dither
        self.normalize = normalize
        self.reflect = reflect
        window_size = round(window_seconds * sample_rate)
        if not 1 <= self.hop <= window_size <= min(MAX_OVERLAP * self.hop, 2**14):
            raise ValueError(
                f"the hop is {self.hop} samples and the window {window_size}. Choose sample_rate, "
                f"hop_seconds and window_seconds so that 1 <= hop <= window <= {2**14}, with "
                f"at most {MAX_OVERLAP} hops in a window"
            )
        self.fft_size = 2 ** math.ceil(math.log2(window_size))
        if mels > self.fft_size // 2:
            raise ValueError(f"this window is too short for {mels} mels. Use fewer")
        filters = mel_filters(sample_rate, self.fft_size, mels)
        self.register_buffer("window", torch.from_numpy(np.hanning(window_size)).float())
        self.register_buffer("filters", torch.from_numpy(filters).float())

    def forward(self, audio: Padded) -> Padded:
        """Map `audio` (B, samples) to float32 (B, samples // hop, mels), zero in the padding."""
        check_padded("audio", audio)
        if not is_eager_on_cpu(audio.values) or audio.values.numel() <= CPU_GROUP_SAMPLES:
            return self.of_rows(audio)
        rows = max(1, CPU_GROUP_SAMPLES // audio.values.shape[1])
        groups = map(Padded, audio.values.split(rows), audio.lengths.split(rows))
        parts = [*map(self.of_rows, groups)]
        return Padded(torch.cat([x.values for x in parts]), torch.cat([x.lengths for x in parts]))

    def of_rows(self, audio: Padded) -> Padded:
        """As `forward`, with all of `audio` (B, samples) in one pass."""
        with torch.autocast(audio.values.device.type, enabled=False):
            samples = self.extend(audio.with_values(self.emphasize(audio)))
            lengths = audio.lengths // self.hop + (audio.lengths > 0) * self.reflect
            features = Padded(self.levels(samples), lengths)
            if self.normalize is True:
                return standardize(features)
            return features.with_values(self.scaled(features.values) * features.mask()[..., None])

    def levels(self, samples: Tensor) -> Tensor:
        """Padded `samples` (B, N) to log(mel energy + floor), less a constant: (B, T, mels).

        In this form float32 keeps the small changes of an almost empty band (telephone audio),
        which normalising then magnifies.
        """
        return torch.log1p(exact_product(self.power_spectrum(samples), self.filters) / ENERGY_FLOOR)

    def scaled(self, levels: Tensor) -> Tensor:
        """Turn log-mel `levels` (..., mels) into the features of a model with no CMVN."""
        if self.normalize == "fixed":
            return (levels - FIXED_MEAN) / FIXED_STD
        return levels + math.log(ENERGY_FLOOR)

    def emphasize(self, audio: Padded) -> Tensor:
        """Dither and pre-emphasise `audio` (B, samples), and zero its padding."""
        samples = audio.values.float()
        if self.training and self.dither:
            samples = samples + self.dither * torch.randn_like(samples)
        previous = functional.pad(samples, (1, 0))[:, :-1]
        emphasized = samples.sub(previous, alpha=self.preemphasis)
        shortest = min(audio.lengths.tolist(), default=0)
        tail = Padded(emphasized[:, shortest:], audio.lengths - shortest)
        tail.values.masked_fill_(~tail.mask(), 0.0)
        return emphasized

    def extend(self, audio: Padded) -> Tensor:
        """Pad each end of `audio` (B, samples) by half the FFT size, to centre the frames."""
        half, samples = self.fft_size // 2, audio.values
        if not (self.reflect and samples.shape[1]):
            return functional.pad(samples, (half, half))
        last = audio.lengths.to(samples.device, non_blocking=True)[:, None] - 1
        positions = torch.arange(-half, samples.shape[1] + half, device=samples.device).abs()
        return samples.gather(1, positions.minimum(2 * last - positions).clamp(min=0))

    def power_spectrum(self, samples: Tensor) -> Tensor:
        """Padded `samples` (B, N) to (B, frames, bins), with a frame even if there is no audio."""
        frames = max((samples.shape[1] - self.fft_size) // self.hop + self.reflect, 1)
        spare = self.fft_size - len(self.window)
        window = functional.pad(self.window, (spare // 2, spare - spare // 2))
        windowed = samples.unfold(1, self.fft_size, self.hop)[:, :frames] * window
        parts = torch.view_as_real(torch.fft.rfft(windowed)).square()
        return parts[..., 0] + parts[..., 1]


def standardize(features: Padded) -> Padded:
    """Give each band of each utterance zero mean and unit deviation over its own frames."""
    valid = features.mask()[..., None]
    count = valid.sum(1, keepdim=True)
    mean = (features.values * valid).sum(1, keepdim=True) / count.clamp(min=1)
    centred = (features.values - mean) * valid
    deviation = (centred.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()
    return features.with_values(centred / (deviation + 1e-5))


def mel_filters(sample_rate: int, fft_size: int, mels: int) -> np.ndarray:
    """(bins, mels): triangles of equal area, evenly spaced on Slaney's scale up to Nyquist."""
    # The scale is linear up to 1 kHz, which is 15 mel; then 27 mel span a factor of 6.4.
    nyquist, log_step = sample_rate / 2, math.log(6.4) / 27
    top = 15 + math.log(nyquist / 1000) / log_step if nyquist > 1000 else nyquist * 15 / 1000
    scale = np.linspace(0, top, mels + 2)
    corners = np.where(scale < 15, scale * 1000 / 15, 1000 * np.exp((scale - 15) * log_step))
    low, peak, high = corners[:-2], corners[1:-1], corners[2:]
    hertz = np.linspace(0, nyquist, fft_size // 2 + 1)[:, None]
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    return triangles.clip(min=0) * 2 / (high - low)


class SpecAugment(nn.Module):
    """SpecAugment (Park et al., 2019), after three optional distortions. It acts only in training.

    Args:
        frequency_masks: the number of frequency masks in each utterance.
        frequency_width: the widest frequency mask, in bands.
        time_masks: the number of time masks in each utterance.
        time_width: the longest time mask, as a fraction of the utterance.
        time_stretch: a batch becomes up to 1 + `time_stretch` times longer or shorter.
        frequency_warp: an utterance's spectrum moves by about this fraction of its bands.
        frequency_gain: the largest amplitude of the smooth ripples added across the bands.
    """

    @checks_types
    def __init__(
        self,
        *,
        frequency_masks: Masks = 2,
        frequency_width: CountOrZero = 27,
        time_masks: Masks = 10,
        time_width: Fraction = 0.05,
        time_stretch: Fraction = 0.0,
        frequency_warp: Warp = 0.0,
        frequency_gain: NonNegative = 0.0,
    ) -> None:
        super().__init__()
        self.frequency_masks = frequency_masks
        self.frequency_width = frequency_width
        self.time_masks = time_masks
        self.time_width = time_width
        self.time_stretch = time_stretch
        self.frequency_warp = frequency_warp
        self.frequency_gain = frequency_gain
        self.strength = 1.0  # scales every mask and distortion, so that they can warm up

    def forward(self, features: Padded) -> Padded:
        """Augment `features` (B, T, bands). Only `time_stretch` changes their shape, in T."""
        check_padded("features", features)
        return self.masked(self.distorted(features)) if self.training else features

    def distorted(self, features: Padded) -> Padded:
        """Apply the time stretch, frequency warp and frequency gain to `features` (B, T, bands)."""
        if self.time_stretch:
            # One factor for the whole batch adds no padding and keeps CR-CTC's views aligned.
            power = self.strength * (2 * torch.rand((), device="cpu").item() - 1)
            features = stretch_time(features, (1 + self.time_stretch) ** power)
        values = features.values
        if self.frequency_warp:
            values = warp_frequency(values, self.strength * self.frequency_warp)
        if self.frequency_gain:
            gains = self.strength * self.frequency_gain * random_curves(values, GAIN_COSINES).sum(1)
            values = values + gains[:, None] * features.mask()[..., None]
        return features.with_values(values)

    def masked(self, features: Padded) -> Padded:
        """Apply the time and frequency masks to `features` (B, T, bands)."""
        _, frames, bands = features.values.shape
        lengths = features.mask().sum(1, keepdim=True)
        all_bands = torch.full_like(lengths, bands)
        longest = lengths * (self.time_width * self.strength)
        widest = all_bands.clamp(max=self.frequency_width) * self.strength
        time_mask = random_spans(self.time_masks, longest, lengths, frames)
        frequency_mask = random_spans(self.frequency_masks, widest, all_bands, bands)
        mask = time_mask[:, :, None] | frequency_mask[:, None, :]
        return features.with_values(features.values.masked_fill(mask, 0.0))


def stretch_time(features: Padded, factor: float) -> Padded:
    """Stretch time by repeating or dropping frames. Each utterance keeps its first frame."""
    count = features.values.shape[1]
    sources = (torch.arange(math.ceil(count * factor), device="cpu") / factor).long()
    sources = sources[sources < count]
    values = features.values[:, sources.to(features.values.device, non_blocking=True)]
    return Padded(values, torch.searchsorted(sources, features.lengths))


def warp_frequency(values: Tensor, fraction: float) -> Tensor:
    """Warp the frequency axis by linear interpolation. The first and last bands stay in place."""
    bands = torch.arange(count := values.shape[2], device=values.device)
    wide, narrow = random_curves(values, 2, math.pi / 2).unbind(1)
    sources = bands + fraction * (count - 1) * (wide + narrow / 2)
    with torch.autocast(values.device.type, enabled=False):
        return values @ (1 - (bands[:, None] - sources[:, None]).abs()).clamp(min=0).to(values)


def random_curves(values: Tensor, count: int, phase: float = 0.0) -> Tensor:
    """(B, count, bands): cosines of 1 to `count` half periods, with amplitudes from -1 to 1."""
    batch, _, bands = values.shape
    turns = torch.arange(1, count + 1, device=values.device)[:, None]
    angles = turns * torch.linspace(0, math.pi, bands, device=values.device)
    return (2 * torch.rand(batch, count, 1, device=values.device) - 1) * (angles - phase).cos()


def random_spans(count: int, widest: Tensor, extent: Tensor, size: int) -> Tensor:
    """(B, size), true in `count` spans per row, each up to `widest` (B, 1) and inside `extent`."""
    width_draw, start_draw = torch.rand(2, len(extent), count, device=extent.device)
    widths = (width_draw * (widest.floor() + 1)).floor()
    starts = (start_draw * (extent - widths + 1)).floor()
    positions = torch.arange(size, device=extent.device)
    return ((positions >= starts[..., None]) & (positions < (starts + widths)[..., None])).any(1)
