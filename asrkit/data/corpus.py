"""A corpus with random access, and how to open one."""

import json
import math
import os.path
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from asrkit.data.audio import measure_duration
from asrkit.data.readers.detect import choose_reader
from asrkit.data.records import Problem, RowError, Utterance
from asrkit.errors import UserError

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@dataclass(frozen=True, eq=False)
class Corpus:
    """Utterances packed into flat arrays.

    Loader workers share arrays with their parent, whereas each would end up with its own copy of
    a list of Python objects.
    """

    path: str  # as the user gave it
    durations: np.ndarray  # (N,) float64, seconds
    offsets: np.ndarray  # (N + 1,) int64, where each row starts in `blob`
    blob: np.ndarray  # uint8, each utterance's fields as a JSON array

    @classmethod
    def pack(cls, path: str, utterances: Iterable[Utterance]) -> Self:
        durations, offsets, blob = array("d"), array("q", [0]), bytearray()
        for utterance in utterances:
            blob += _to_json(utterance).encode(
                errors="surrogatepass"
            )  # file names may be any bytes
            offsets.append(len(blob))
            durations.append(utterance.duration)
        return cls(path, np.asarray(durations), np.asarray(offsets), np.frombuffer(blob, np.uint8))

    def __len__(self) -> int:
        return len(self.durations)

    def __getitem__(self, row: int) -> Utterance:
        row = range(len(self))[row]  # checks the bounds, and counts a negative row from the end
        packed = self.blob[self.offsets[row] : self.offsets[row + 1]].tobytes()
        utterance = Utterance(*json.loads(packed.decode(errors="surrogatepass")))
        if utterance.channels is None:
            return utterance
        return utterance._replace(channels=tuple(utterance.channels))

    def __iter__(self) -> Iterator[Utterance]:
        return (self[row] for row in range(len(self)))

    def texts(self) -> Iterator[str]:
        return (utterance.text for utterance in self)


def open_corpus(path: str | Path) -> Corpus:
    """Open a manifest or a Kaldi folder whose rows all have a transcript and an audio file."""
    return _open(str(path), strict=True)


def open_input(path: str | Path) -> Corpus:
    """Open something to transcribe: a corpus, an audio file or a folder of audio.

    Transcripts may be absent, and bad audio is left to be reported when it is read.
    """
    return _open(str(path), strict=False)


def scan(path: str, *, strict: bool) -> Iterator[Utterance | Problem]:
    """Yield each utterance at `path`, with its duration, and each fault."""
    if path.startswith("~"):
        path = os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for a file named "~x")
    for item in choose_reader(path, strict=strict)(path, strict=strict):
        if isinstance(item, Utterance) and math.isnan(item.duration):
            yield _measured(item, strict=strict)
        else:
            yield item


def _measured(utterance: Utterance, *, strict: bool) -> Utterance | Problem:
    try:
        return utterance._replace(duration=measure_duration(utterance))
    except RowError as error:
        if strict:
            return Problem(utterance.file, utterance.line, utterance.id, str(error))
        return utterance._replace(duration=0.0)  # reading it will meet the same fault


def _open(path: str, *, strict: bool) -> Corpus:
    corpus = Corpus.pack(path, _refuse_problems(scan(path, strict=strict)))
    if not len(corpus):
        wanted = "utterances" if strict else "audio files or utterances"
        raise UserError(f"{path}: there are no {wanted} in it. Check the path.")
    return corpus


def _refuse_problems(items: Iterator[Utterance | Problem]) -> Iterator[Utterance]:
    for item in items:
        if isinstance(item, Problem):
            more = sum(isinstance(later, Problem) for later in items)
            count = f" ({more:,} more {'fault follows' if more == 1 else 'faults follow'}.)"
            raise UserError(f"{item}{count if more else ''}")
        yield item
