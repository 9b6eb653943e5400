"""Read audio, and bring it to one channel at the model's rate."""

from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np
import soxr

from asrkit.data.audio.downmix import channels_differ, downmix
from asrkit.data.audio.ffmpeg.demuxers import demuxer_of
from asrkit.data.audio.recording import Recording, open_recording
from asrkit.data.audio.sources import open_source
from asrkit.data.audio.truncation import DURATION_TOLERANCE
from asrkit.data.records import RowError, Utterance
from asrkit.errors import UserError
from asrkit.limits import SAMPLE_RATES, SAMPLE_RATES_IN_WORDS

_ROUNDING = 0.005  # seconds; manifests often give times in hundredths
_BLOCK_SECONDS = 60
_MAX_CHANNELS = 64
_MAX_AMPLITUDE = 2.0**31  # floats on the scale of 32-bit PCM; more would overflow the features


def as_samples(audio: Any, name: str) -> np.ndarray:
    """Float32 in the same shape, from an array or a tensor of floats or of integer PCM."""
    if isinstance(audio, bytes | bytearray | memoryview):
        raise UserError(f"{name} is raw bytes. Give their type, as numpy.frombuffer(x, 'int16').")
    if hasattr(audio, "is_floating_point"):  # a tensor; numpy has no bf16
        audio = (audio.float() if audio.is_floating_point() else audio).numpy(force=True)
    try:
        array = np.asarray(audio)
    except ValueError:  # its parts differ in shape
        array = None
    if array is None or array.dtype.kind in "OSU":
        kind = type(audio).__name__
        raise UserError(f"{name} is a {kind}, and not audio. Give the samples alone, as an array.")
    samples = _to_float(array)
    if not _is_bounded(samples):
        raise UserError(f"{name} has NaN or infinite or huge samples. Check the code that made it.")
    return samples


def check_sample_rate(rate: Any) -> None:
    """Of an array or a stream, as the user gave it."""
    if not (isinstance(rate, Real) and SAMPLE_RATES.start <= float(rate) < SAMPLE_RATES.stop):
        raise UserError(
            f"The sample rate cannot be {rate!r}. Give sample_rate in hertz, such as 16000: "
            f"asrkit takes {SAMPLE_RATES_IN_WORDS}."
        )


def as_channels(audio: Any, name: str) -> np.ndarray:
    """As `as_samples`, in the shape (samples, channels). Of two axes, the longer is time."""
    samples = as_samples(audio, name)
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and min(samples.shape) > _MAX_CHANNELS):
        raise UserError(
            f"{name} has shape {samples.shape}. "
            "Give one clip as (samples,), (samples, channels) or (channels, samples)."
        )
    if samples.ndim == 1 or samples.size == 0:
        return samples.reshape(-1, 1)
    return samples.T if samples.shape[0] < samples.shape[1] else samples


def prepare_samples(samples: np.ndarray, from_rate: int, to_rate: int) -> np.ndarray:
    """Float32 mono at `to_rate`, from float or integer PCM."""
    check_sample_rate(from_rate)
    return to_mono(as_channels(samples, "The audio"), from_rate, to_rate, "The audio")


def load_audio(
    utterance: Utterance, sample_rate: int, speed: float = 1.0, differing: set[str] | None = None
) -> np.ndarray:
    """An utterance as float32 mono, never padded or trimmed to fit. Faults raise `RowError`.

    If it averages channels that hold different speech, it adds the audio's name to `differing`.
    """
    with open_recording(utterance, whole=utterance.to_end and not utterance.offset) as recording:
        rate = recording.samplerate * utterance.speed
        samples = recording.read(*_frame_range(utterance, recording))
    samples = select_channels(samples, utterance.channels, utterance.source)
    return to_mono(samples, rate * speed, sample_rate, utterance.source, differing)


def select_channels(samples: np.ndarray, numbers: tuple[int, ...] | None, name: str) -> np.ndarray:
    if numbers is None:
        return samples
    if max(numbers) >= samples.shape[1]:
        raise RowError(
            f"{name} has no channel {max(numbers)}, only {samples.shape[1]} in all. "
            "Count channels from 0."
        )
    return samples[:, numbers]


def load_blocks(
    utterance: Utterance, sample_rate: int, differing: set[str] | None = None
) -> Iterator[np.ndarray]:
    """As `load_audio`, about a minute at a time."""
    # A sliver at the end could lie past a file that is a little shorter than its row says.
    starts = range(0, max(int(utterance.duration) - 1, 1), _BLOCK_SECONDS)
    for start in starts:
        is_last = start == starts[-1]
        block = utterance.part(start, utterance.duration if is_last else start + _BLOCK_SECONDS)
        block = block._replace(to_end=is_last and utterance.to_end)
        yield load_audio(block, sample_rate, differing=differing)


def with_duration(utterance: Utterance) -> Utterance:
    """The utterance, lasting from its offset to the end of its file."""
    with open_recording(utterance) as file:
        start, _ = _frame_range(utterance, file)
        seconds = (file.frames - start) / (file.samplerate * utterance.speed)
    return utterance._replace(duration=seconds)


def native_rate(utterance: Utterance) -> int:
    """The file's own rate. Times that do not fit the file raise `RowError`."""
    with open_recording(utterance) as file:
        _frame_range(utterance, file)
        return file.samplerate


def count_channels(utterance: Utterance) -> int:
    with open_recording(utterance) as file:
        return file.channels


def is_clamped(utterance: Utterance, seconds_read: float) -> bool:
    """Whether the row ran past the end of its file, by less than the tolerance."""
    return seconds_read < utterance.duration - _ROUNDING


def is_audio(path: str) -> bool:
    """By its content. A video is, even without sound, so that reading it names its true fault."""
    utterance = Utterance(path, path, path, 0)
    try:
        with open_source(utterance) as raw:
            if demuxer_of(raw):
                return True
        with open_recording(utterance):
            return True
    except (OSError, RowError):
        return False


def _frame_range(utterance: Utterance, file: Recording) -> tuple[int, int]:
    rate = file.samplerate * utterance.speed
    start, end, length = utterance.offset, utterance.offset + utterance.duration, file.frames / rate
    if start > length + 1 / rate:
        cause = f"the row starts at {start:g} s"
    elif end > length + DURATION_TOLERANCE or (
        utterance.to_end and end < length - DURATION_TOLERANCE
    ):
        cause = f"the row ends at {end:g} s"
    else:
        stop = file.frames if utterance.to_end else min(round(end * rate), file.frames)
        return min(round(start * rate), stop), stop
    remedy = "Correct its times, or the file if that is incomplete."
    if end < length:
        remedy = "Correct its duration, or give an offset if only a part of the file is meant."
    raise RowError(f"{cause}, but {utterance.source} lasts {length:g} s. {remedy}")


def _is_bounded(samples: np.ndarray) -> bool:
    """False with a NaN too."""
    return bool(
        -_MAX_AMPLITUDE <= samples.min(initial=0) <= samples.max(initial=0) <= _MAX_AMPLITUDE
    )


def _to_float(samples: np.ndarray) -> np.ndarray:
    kind, size = samples.dtype.kind, samples.dtype.itemsize
    if kind == "f":
        with np.errstate(over="ignore"):  # the caller refuses what became infinite
            return samples.astype(np.float32, copy=False)
    if kind not in "iu" or size > 4:  # no PCM has 64 bits, so its full scale would be a guess
        raise UserError(
            f"The audio has type {samples.dtype}. Give floats in [-1, 1], or int16 or int32 PCM."
        )
    scaled = samples.astype(np.float32) / 2 ** (8 * size - 1)
    return scaled - 1 if kind == "u" else scaled


def to_mono(
    samples: np.ndarray,
    from_rate: float,
    to_rate: int,
    name: str,
    differing: set[str] | None = None,
) -> np.ndarray:
    """Downmix and resample (samples, channels) to float32 (samples,), as `load_audio` does."""
    if not _is_bounded(samples):
        raise RowError(f"{name} has NaN or absurdly large samples. Replace it or leave it out.")
    if differing is not None and channels_differ(samples, from_rate):
        differing.add(name)
    mono = np.require(downmix(samples), np.float32, ["C", "W"])  # as torch.from_numpy needs
    return mono if from_rate == to_rate else soxr.resample(mono, from_rate, to_rate, quality="HQ")
