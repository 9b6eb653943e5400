"""What a program hands to `Recognizer.transcribe`: paths, samples, or encoded audio."""

import io
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
import torch

from asrkit.data.audio.downmix import describe_differing
from asrkit.data.audio.loading import as_channels, check_sample_rate, select_channels, to_mono
from asrkit.data.audio.recording import open_encoded
from asrkit.data.corpus import Corpus
from asrkit.data.index import open_input
from asrkit.data.records import Channels, RowError
from asrkit.errors import UserError, first_line
from asrkit.files import expand_home

log = logging.getLogger(__name__)


class AudioDecoder(Protocol):
    """torchcodec's, which is what `datasets` 4 and later put in an audio column."""

    def get_all_samples(self) -> Any: ...


Encoded = bytes | bytearray | memoryview | IO[bytes]  # a whole audio file
Audio = (
    str | os.PathLike[str] | np.ndarray | torch.Tensor | Encoded | Mapping[str, Any] | AudioDecoder
)
Clip = tuple[int, np.ndarray]  # its input's position, and mono samples at the model's rate


def read_inputs(
    inputs: Any, sample_rate: int | None, model_rate: int, channels: Channels
) -> tuple[dict[int, Corpus], list[Clip]]:
    """The corpus of each path, by its position, and the clips of the other inputs."""
    if isinstance(inputs, Mapping) and "audio" in inputs:  # a dataset's row, or a batch of rows
        inputs = inputs["audio"]
    if _is_one(inputs):
        inputs = [inputs]
    if not isinstance(inputs, Iterable):
        raise UserError(
            f"inputs cannot be of type {type(inputs).__name__}. Give a path, an array, a tensor, "
            "the bytes of an audio file or an audio object of `datasets`, or a list of them."
        )
    corpora, clips, versions, differing = {}, [], dict[str, object](), set[str]()
    for position, given in enumerate(inputs):
        name = f"input {position}"
        audio, rate = _unwrapped(given, name, sample_rate)
        if isinstance(audio, str | os.PathLike):
            corpora[position] = open_input(path := os.fsdecode(audio), channels=channels)
            if versions.setdefault(path, version := _version_of(path)) != version:
                raise UserError(
                    f"{name}: {path} was written again before it was transcribed. "
                    "Give each clip a file of its own, or give arrays."
                )
            continue
        own = clips_of(audio, name, rate, model_rate, channels, differing)
        clips += [(position, clip) for clip in own]
    if differing:
        log.warning(describe_differing(differing, key="channels"))
    return corpora, clips


def _is_one(inputs: Any) -> bool:
    """Bytes, files and dicts can be iterated, but not as a list of inputs."""
    kinds = (str, os.PathLike, np.ndarray, torch.Tensor, bytes, bytearray, memoryview, Mapping)
    return isinstance(inputs, kinds) or any(hasattr(inputs, x) for x in ("read", "get_all_samples"))


def _unwrapped(audio: Any, name: str, sample_rate: int | None) -> tuple[Any, int | None]:
    """A path, or samples with their rate. `sample_rate` is only for those that give none."""
    if isinstance(audio, Mapping) and "audio" in audio:  # a dataset's row, whose path may be stale
        audio = audio["audio"]
    if isinstance(audio, Mapping):
        if audio.get("array") is not None:
            return audio["array"], audio.get("sampling_rate", sample_rate)
        if audio.get("bytes") is None and audio.get("path") is None:
            raise UserError(
                f"{name} is a dict with no audio, array, bytes or path, but {list(audio)[:8]}. "
                'Give the column that holds the audio, as in dataset["speech"].'
            )
        audio = audio["path"] if audio.get("bytes") is None else audio["bytes"]
    if hasattr(audio, "get_all_samples"):
        try:
            decoded = audio.get_all_samples()
        except RuntimeError as error:
            cause = f"torchcodec cannot decode {name} ({first_line(error)})"
            raise UserError(f"{cause}. Replace it or leave it out.") from error
        return decoded.data, decoded.sample_rate
    if hasattr(audio, "read"):
        audio = _content_of(audio, name)
    if isinstance(audio, bytes | bytearray | memoryview):
        return _decoded(audio, name, sample_rate)
    return audio, sample_rate


def _content_of(file: Any, name: str) -> bytes:
    """From where the file stands, since it may be a pipe or a response. It is left open."""
    try:
        content = None if isinstance(file, io.TextIOBase) else file.read()
    except (OSError, ValueError) as error:
        cause = f"cannot read {name} ({first_line(error)})"
        raise UserError(f'{cause}. Give a file that is open with "rb".') from error
    if not isinstance(content, bytes):
        raise UserError(f'{name} is not a binary file. Open it with "rb".')
    if not content:
        raise UserError(f"{name} is empty or has been read to its end. Call seek(0) on it first.")
    return content


def _decoded(content: Any, name: str, sample_rate: int | None) -> tuple[np.ndarray, int]:
    try:
        with open_encoded(name, io.BytesIO(content)) as recording:
            return recording.read(0, recording.frames), recording.samplerate
    except RowError as error:
        if sample_rate is None:
            raise UserError(str(error)) from error
        hint = "If these are bare samples, give their type, as numpy.frombuffer(x, 'int16')."
        raise UserError(f"{error} {hint}") from error


def clips_of(
    audio: Any,
    name: str,
    sample_rate: int | None,
    model_rate: int,
    channels: Channels = "average",
    differing: set[str] | None = None,
) -> list[np.ndarray]:
    """An array's chosen channels as mono clips. They are copies, as a generator may refill it."""
    samples = as_channels(audio, name)
    if sample_rate is None:
        raise UserError(f"{name} is an array, whose rate is unknown. Pass sample_rate= in Hz.")
    check_sample_rate(sample_rate)
    parts = _chosen(samples, channels, name)
    return [to_mono(part, sample_rate, model_rate, name, differing).copy() for part in parts]


def _chosen(samples: np.ndarray, channels: Channels, name: str) -> list[np.ndarray]:
    if channels == "split":
        return np.hsplit(samples, samples.shape[1])
    try:
        return [select_channels(samples, None if channels == "average" else (channels,), name)]
    except RowError as error:
        raise UserError(str(error)) from error


def _version_of(path: str) -> object:
    file = Path(expand_home(path))
    return file.is_file() and (file.stat().st_mtime_ns, file.stat().st_size)
