"""Read audio, and bring it to one channel at the model's rate."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import soundfile
import soxr

from asrkit.data.audio.sources import open_source
from asrkit.data.audio.truncation import check_header, check_mp3_length
from asrkit.data.records import RowError, Utterance
from asrkit.errors import UserError

# Seconds. Covers rounded durations and the padding that MP3 decoders disagree about.
DURATION_TOLERANCE = 0.25
_ROUNDING = 0.005  # seconds; manifests often give times in hundredths
_BLOCK_SECONDS = 60
_MAX_CHANNELS = 64
_MAX_AMPLITUDE = 2.0**31  # floats on the scale of 32-bit PCM; more would overflow the features
_MP3_PREROLL = 1  # seconds; a frame keeps part of its data in the frames before it


def as_samples(audio: Any, name: str) -> np.ndarray:
    """Float32 in the same shape, from an array or a tensor of floats or of integer PCM."""
    if isinstance(audio, bytes | bytearray | memoryview):
        raise UserError(f"{name} is raw bytes. Give their type, as numpy.frombuffer(x, 'int16').")
    if hasattr(audio, "is_floating_point"):  # a tensor; numpy has no bf16
        audio = (audio.float() if audio.is_floating_point() else audio).numpy(force=True)
    try:
        samples = _to_float(np.asarray(audio))
    except ValueError as error:
        raise UserError(f"{name} is not a path or an array. Give the samples alone.") from error
    if not np.abs(samples).max(initial=0) <= _MAX_AMPLITUDE:
        raise UserError(f"{name} has NaN or infinite or huge samples. Check the code that made it.")
    return samples


def prepare_samples(samples: np.ndarray, from_rate: int, to_rate: int) -> np.ndarray:
    """Float32 mono at `to_rate`, from float or integer PCM. Of two axes, the longer is time."""
    if not from_rate > 0:
        raise UserError(f"The sample rate is {from_rate}. Give it in hertz, such as 16000.")
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and min(samples.shape) > _MAX_CHANNELS):
        raise UserError(
            f"The audio has shape {samples.shape}. "
            "Give one clip as (samples,), (samples, channels) or (channels, samples)."
        )
    samples = as_samples(samples, "The audio")
    if samples.size == 0:
        return np.zeros(0, np.float32)
    if samples.ndim == 1:
        samples = samples[:, None]
    elif samples.shape[0] < samples.shape[1]:
        samples = samples.T
    return to_mono(samples, from_rate, to_rate, "The audio")


def load_audio(utterance: Utterance, sample_rate: int, speed: float = 1.0) -> np.ndarray:
    """An utterance as float32 mono, never padded or trimmed to fit. Faults raise `RowError`."""
    path = utterance.source
    with _open(utterance) as (file, raw):
        rate = file.samplerate * utterance.speed
        start, stop = _frame_range(utterance, file)
        samples = _read(file, start, stop)
        if len(samples) < stop - start - DURATION_TOLERANCE * rate:
            raise RowError(
                f"{path} ends before the length that its header gives. "
                "Replace it if it is truncated, else convert it to FLAC."
            )
        if file.format == "MP3" and stop == file.frames:
            check_mp3_length(path, raw)
    if utterance.channels is not None:
        if max(utterance.channels) >= samples.shape[1]:
            raise RowError(
                f"{path} has no channel {max(utterance.channels)}, only {samples.shape[1]} in all. "
                "Count channels from 0."
            )
        samples = samples[:, utterance.channels]
    return to_mono(samples, rate * speed, sample_rate, path)


def load_blocks(utterance: Utterance, sample_rate: int) -> Iterator[np.ndarray]:
    """As `load_audio`, about a minute at a time."""
    # A sliver at the end could lie past a file that is a little shorter than its row says.
    starts = range(0, max(int(utterance.duration) - 1, 1), _BLOCK_SECONDS)
    for start in starts:
        is_last = start == starts[-1]
        block = utterance.part(start, utterance.duration if is_last else start + _BLOCK_SECONDS)
        yield load_audio(block._replace(to_end=is_last and utterance.to_end), sample_rate)


def with_duration(utterance: Utterance) -> Utterance:
    """The utterance, lasting from its offset to the end of its file as the header gives it."""
    with _open(utterance) as (file, _):
        start, _ = _frame_range(utterance, file)
        seconds = (file.frames - start) / (file.samplerate * utterance.speed)
    return utterance._replace(duration=seconds)


def native_rate(utterance: Utterance) -> int:
    """The file's own rate. Times that do not fit the file raise `RowError`."""
    with _open(utterance) as (file, _):
        _frame_range(utterance, file)
        return file.samplerate


def count_channels(utterance: Utterance) -> int:
    with _open(utterance) as (file, _):
        return file.channels


def is_clamped(utterance: Utterance, seconds_read: float) -> bool:
    """Whether the row ran past the end of its file, by less than the tolerance."""
    return seconds_read < utterance.duration - _ROUNDING


def is_audio(path: str) -> bool:
    try:
        with _open(Utterance(path, path, path, 0)):
            return True
    except RowError:
        return False


@contextmanager
def _open(utterance: Utterance) -> Iterator[tuple[soundfile.SoundFile, BinaryIO]]:
    path = utterance.source
    try:
        with open_source(utterance) as raw:  # first, as libsndfile would only say "System error"
            header = raw.read(1024)
            if path.lower().endswith(".raw"):
                raise RowError(f"{path} has no header to give its rate. Convert it to WAV or FLAC.")
            raw.seek(0)
            # By its name libsndfile reads a file itself, which is faster than through Python.
            in_memory = utterance.is_command or utterance.member
            with soundfile.SoundFile(raw if in_memory else os.fsencode(path)) as file:
                check_header(path, file, header)
                yield file, raw
    except OSError as error:
        reason = f"cannot open {path} ({error.strerror})"
        raise RowError(f"{reason}. Check the path and its permissions.") from error
    except MemoryError as error:
        raise RowError(
            f"{path} is too long to fit in memory. Split it, or replace it if it is damaged."
        ) from error
    except soundfile.LibsndfileError as error:
        raise RowError(
            f"cannot decode {path} ({error.error_string.rstrip('.') or 'it is damaged'}). "
            "Replace it if it is damaged, else convert it to WAV, FLAC, MP3 or Opus."
        ) from error


def _read(file: soundfile.SoundFile, start: int, stop: int) -> np.ndarray:
    """Frames `start` to `stop`, as (samples, channels)."""
    first = start if file.seekable() else 0
    if file.format == "MP3":
        first = max(0, first - _MP3_PREROLL * file.samplerate)
    if first:
        file.seek(first)
    return file.read(stop - first, dtype="float32", always_2d=True)[start - first :]


def _frame_range(utterance: Utterance, file: soundfile.SoundFile) -> tuple[int, int]:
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


def to_mono(samples: np.ndarray, from_rate: float, to_rate: int, name: str) -> np.ndarray:
    """Downmix and resample (samples, channels) to float32 (samples,). `name` is for the error."""
    if not np.abs(samples).max(initial=0) <= _MAX_AMPLITUDE:
        raise RowError(f"{name} has NaN or absurdly large samples. Replace it or leave it out.")
    mono = samples[:, 0] if samples.shape[1] == 1 else samples.mean(axis=1)
    mono = np.require(mono, np.float32, ["C", "W"])  # as torch.from_numpy needs
    return mono if from_rate == to_rate else soxr.resample(mono, from_rate, to_rate, quality="HQ")
