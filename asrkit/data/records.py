"""What readers yield: an utterance, or the reason why a row is not one."""

import math
from typing import NamedTuple

UNKNOWN_DURATION = math.nan


class Utterance(NamedTuple):
    """A transcript and where its audio is. It holds no samples."""

    id: str
    audio: str  # path of the audio file
    file: str  # the manifest that lists it
    line: int  # counted from 1; 0 where the file has no lines
    text: str = ""
    speaker: str | None = None
    offset: float = 0.0  # seconds
    duration: float = UNKNOWN_DURATION  # seconds; always known once in a Corpus
    to_end: bool = True  # it ends where the file does, and `duration` only describes it
    channels: tuple[int, ...] | None = None  # those to average; None for all
    speed: float = 1.0  # of playback; `offset` and `duration` are times at this speed

    @property
    def origin(self) -> str:
        return _place(self.file, self.line)


class Problem(NamedTuple):
    """A fault in the data."""

    file: str
    line: int  # counted from 1; 0 for the file as a whole
    id: str | None
    reason: str  # "cause. Remedy."

    def __str__(self) -> str:
        return f"{_place(self.file, self.line)}: {self.reason}"


class RowError(Exception):
    """The "cause. Remedy." of a fault. Whoever catches it knows the place."""


def _place(file: str, line: int) -> str:
    return f"{file}:{line}" if line else file
