"""Decoding stored features. No VAD reads them, so a long matrix is cut into overlapping chunks."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from asrkit.data.corpus import Corpus
from asrkit.data.index import open_input
from asrkit.data.records import Utterance
from asrkit.data.stored_features import FeatureFormat
from asrkit.data.validation.formats import describe
from asrkit.errors import UserError
from asrkit.inference.formats import with_times
from asrkit.inference.transcript import Transcript
from asrkit.nn import PrecomputedFeatures

OVERLAP = 1 / 3  # of a chunk, at least, with each neighbour


def format_of_model(features: PrecomputedFeatures) -> FeatureFormat:
    return FeatureFormat(features.width, features.frame_shift, features.kind or "")


def read_feature_inputs(
    inputs: Any, wanted: FeatureFormat
) -> tuple[dict[int, Corpus], list[tuple[int, np.ndarray]]]:
    """As `read_inputs`: the corpus of each path, and each matrix, by their positions."""
    is_one = isinstance(inputs, str | bytes | dict | np.ndarray | torch.Tensor)
    inputs = [inputs] if is_one or not isinstance(inputs, Iterable) else inputs
    corpora, matrices = {}, []
    for position, given in enumerate(inputs):
        if isinstance(given, str | os.PathLike):
            corpora[position] = open_input(os.fsdecode(given), features=True)
            continue
        is_array = isinstance(given, np.ndarray | torch.Tensor)
        if not is_array or given.shape[1:] != (wanted.width,):
            found = f"has shape {tuple(given.shape)}" if is_array else "is no array"
            raise no_audio(wanted, f"input {position} {found}")
        matrix = torch.as_tensor(given.copy() if isinstance(given, np.ndarray) else given)
        if not matrix.isfinite().all():
            raise UserError(f"input {position} holds NaN or infinity. Extract its features again.")
        matrices.append((position, matrix.detach().to("cpu", torch.float32, copy=True).numpy()))
    return corpora, matrices


def no_audio(wanted: FeatureFormat, cause: str) -> UserError:
    return UserError(
        f"This model takes stored features ({describe(wanted)}) and no audio, but {cause}. Give "
        f"DATA with such features, or an array of shape (frames, {wanted.width})."
    )


def overlapping_spans(seconds: float, window: float) -> list[tuple[float, float]]:
    """Evenly spaced chunks of `window` seconds, which cover `seconds`."""
    hops = math.ceil(max(0, seconds - window) / (window * (1 - OVERLAP)))
    starts = np.linspace(0, max(0, seconds - window), hops + 1).tolist()
    return [(start, min(start + window, seconds)) for start in starts]


def overlapping_chunks(utterance: Utterance, window: float) -> list[Utterance]:
    return [utterance.part(*span) for span in overlapping_spans(utterance.duration, window)]


def without_overlaps(
    chunks: Sequence[tuple[float, Transcript]], window: float
) -> list[tuple[float, Transcript]]:
    """Give each word to one chunk, by cutting each overlap in the longest pause near its middle.

    The two chunks may time a word differently, so the pause is one that both of them have.
    """
    cuts = [0.0]
    for pair in pairwise(chunks):
        start, end = pair[1][0], pair[0][0] + window
        low, high = start + (end - start) / 4, end - (end - start) / 4
        times = [offset + start for offset, chunk in pair for start in starts_of(chunk, window)]
        edges = sorted([low, high, *(time for time in times if low < time < high)])
        cuts.append(max(cuts[-1], sum(max(pairwise(edges), key=lambda x: x[1] - x[0])) / 2))
    trimmed = []
    for (offset, chunk), (low, high) in zip(chunks, pairwise([*cuts, math.inf]), strict=True):
        starts = starts_of(chunk, window)
        first, stop = (sum(offset + start < cut for start in starts) for cut in (low, high))
        phones = [x for x in chunk.phones if low <= offset + (x.start or 0.0) < high]
        trimmed.append((offset, replace(only_words(chunk, first, stop), phones=phones)))
    return trimmed


def starts_of(chunk: Transcript, window: float) -> list[float]:
    """When its words start. If they could not be aligned, they are taken to be evenly spaced."""
    return [word.start or 0.0 for word in with_times(chunk, window).words]


def only_words(transcript: Transcript, first: int, stop: int) -> Transcript:
    """The text is sliced, and not joined from the words, since some scripts have no spaces."""
    text, words = transcript.text, transcript.words
    places = [*(n for n, character in enumerate(text) if not character.isspace()), len(text)]
    counts = (len("".join("".join(x.word for x in words[:n]).split())) for n in (first, stop))
    start, end = (places[count] for count in counts)
    return replace(transcript, text=text[start:end].strip(), words=words[first:stop])
