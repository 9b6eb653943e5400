"""Read audio, and bring it to one channel at the model's rate."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
import soxr

from asrkit.data.records import RowError, Utterance
from asrkit.errors import UserError

# Seconds. Covers rounded durations and the padding that MP3 decoders disagree about.
DURATION_TOLERANCE = 0.25
_MAX_CHANNELS = 64
_UNKNOWN_FRAMES = 2**63 - 1
# libsndfile opens a truncated file as a shorter one, and says so only in its log.
_SHORT_DATA = re.compile(r"^ *(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
# A program that writes to a pipe cannot know the size, and states about 2 or 4 GiB instead.
_PLACEHOLDER_SIZE = 0x7F00_0000
_REPLACE = "Replace the file or leave it out."


def prepare_samples(samples: np.ndarray, from_rate: int, to_rate: int) -> np.ndarray:
    """Float32 mono at `to_rate`, from float or integer PCM. Of two axes, the longer is time."""
    if not from_rate > 0:
        raise UserError(f"The sample rate is {from_rate}. Give it in hertz, such as 16000.")
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and min(samples.shape) > _MAX_CHANNELS):
        raise UserError(
            f"The audio has shape {samples.shape}. "
            "Give one clip as (samples,), (samples, channels) or (channels, samples)."
        )
    samples = _to_float(samples)
    if not np.isfinite(samples).all():
        raise UserError("The audio has NaN or infinite samples. Check the code that made it.")
    if samples.size == 0:
        return np.zeros(0, np.float32)
    if samples.ndim == 1:
        samples = samples[:, None]
    elif samples.shape[0] < samples.shape[1]:
        samples = samples.T
    return _downmix_and_resample(samples, from_rate, to_rate)


def load_audio(utterance: Utterance, sample_rate: int) -> np.ndarray:
    """An utterance as float32 mono, never padded or trimmed to fit. Faults raise `RowError`."""
    path = utterance.audio
    with _open(path) as file:
        rate = file.samplerate * utterance.speed
        start, stop = _frame_range(utterance, file)
        if start:
            file.seek(start)
        samples = file.read(stop - start, dtype="float32", always_2d=True)
        # Only an MP3's length may be an estimate.
        slack = DURATION_TOLERANCE * rate if file.format == "MP3" else 0
        if len(samples) < stop - start - slack:
            raise _truncated(path)
    if utterance.channels is not None:
        if max(utterance.channels) >= samples.shape[1]:
            raise RowError(
                f"{path} has no channel {max(utterance.channels)}, only {samples.shape[1]} in all. "
                "Count channels from 0."
            )
        samples = samples[:, utterance.channels]
    if not np.isfinite(samples).all():
        raise RowError(f"{path} has NaN or infinite samples. {_REPLACE}")
    return _downmix_and_resample(samples, rate, sample_rate)


def measure_duration(utterance: Utterance) -> float:
    """Seconds from the utterance's offset to the end of its file, going by the header."""
    with _open(utterance.audio) as file:
        start, _ = _frame_range(utterance, file)
        return (file.frames - start) / (file.samplerate * utterance.speed)


def is_audio(path: str) -> bool:
    try:
        with _open(path):
            return True
    except RowError:
        return False


@contextmanager
def _open(path: str) -> Iterator[soundfile.SoundFile]:
    try:
        Path(path).open("rb").close()  # libsndfile gives "System error" for any reason
        if path.lower().endswith(".raw"):
            raise RowError(f"{path} has no header to give its rate. Convert it to WAV or FLAC.")
        with soundfile.SoundFile(os.fsencode(path)) as file:
            if _is_truncated(file):
                raise _truncated(path)
            yield file
    except OSError as error:
        reason = f"cannot open {path} ({error.strerror})"
        raise RowError(f"{reason}. Check the path and its permissions.") from error
    except soundfile.LibsndfileError as error:
        raise RowError(
            f"cannot decode {path} ({error.error_string.rstrip('.') or 'it is damaged'}). "
            "Replace it if it is damaged, else convert it to WAV, FLAC, MP3 or Opus."
        ) from error


def _is_truncated(file: soundfile.SoundFile) -> bool:
    if file.frames == _UNKNOWN_FRAMES:
        return True
    sizes = _SHORT_DATA.search(file.extra_info)
    return sizes is not None and int(sizes[2]) < int(sizes[1]) < _PLACEHOLDER_SIZE


def _truncated(path: str) -> RowError:
    return RowError(f"{path} is truncated, or its header was never finished. {_REPLACE}")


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
    raise RowError(f"{cause}, but {utterance.audio} lasts {length:g} s. {remedy}")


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


def _downmix_and_resample(samples: np.ndarray, from_rate: float, to_rate: int) -> np.ndarray:
    """(samples, channels) -> (samples,)"""
    mono = samples[:, 0] if samples.shape[1] == 1 else samples.mean(axis=1)
    mono = np.require(mono, requirements=["C", "W"])  # as torch.from_numpy needs
    return mono if from_rate == to_rate else soxr.resample(mono, from_rate, to_rate, quality="HQ")
