"""What a program hands to `Recognizer.transcribe`: paths, arrays and tensors."""

import io
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from asrkit.data.audio.downmix import describe_differing
from asrkit.data.audio.loading import as_channels, check_sample_rate, select_channels, to_mono
from asrkit.data.corpus import Corpus
from asrkit.data.index import open_input
from asrkit.data.records import Channels, RowError
from asrkit.errors import UserError
from asrkit.files import expand_home

log = logging.getLogger(__name__)

Audio = str | os.PathLike[str] | np.ndarray | torch.Tensor
Clip = tuple[int, np.ndarray]  # its input's position, and mono samples at the model's rate


def read_inputs(
    inputs: Any, sample_rate: int | None, model_rate: int, channels: Channels
) -> tuple[dict[int, Corpus], list[Clip]]:
    """The corpus of each path, by its position, and the clips of the arrays."""
    if isinstance(inputs, str | os.PathLike | np.ndarray | torch.Tensor):
        inputs = [inputs]
    if not isinstance(inputs, Iterable) or isinstance(inputs, bytes | io.BufferedIOBase):
        raise UserError(
            f"inputs cannot be of type {type(inputs).__name__}. Give a path, an array or a tensor, "
            "or a list of them."
        )
    corpora, clips, versions, differing = {}, [], dict[str, object](), set[str]()
    for position, audio in enumerate(inputs):
        name = f"input {position}"
        if isinstance(audio, str | os.PathLike):
            corpora[position] = open_input(path := os.fsdecode(audio), channels=channels)
            if versions.setdefault(path, version := _version_of(path)) != version:
                raise UserError(
                    f"{name}: {path} was written again before it was transcribed. "
                    "Give each clip a file of its own, or give arrays."
                )
            continue
        own = clips_of(audio, name, sample_rate, model_rate, channels, differing)
        clips += [(position, clip) for clip in own]
    if differing:
        log.warning(describe_differing(differing, key="channels"))
    return corpora, clips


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
