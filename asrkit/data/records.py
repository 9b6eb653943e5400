"""What readers yield: an utterance, or the reason why a row is not one."""

import math
import os.path
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from asrkit.settings import CountOrZero
from asrkit.text.prompts.fields import PROMPTING, prompt_fields
from asrkit.urls import is_url, redacted

UNKNOWN_DURATION = math.nan
_UNMARKED = re.compile(r"|0([.,]0*)?|false|no|nan|none|null", re.IGNORECASE)
Channels = Literal["average", "split"] | CountOrZero  # `data.channels`
Member = tuple[str, int, int]  # of a tar archive: its name, its first byte and its size
Cell = tuple[str, int, int, int]  # of a Parquet file: column, row group, row, the group's bytes


class Utterance(NamedTuple):
    """A transcript and where its audio is. It holds no samples."""

    id: str
    audio: str  # the path or URL of the audio file or of its shard, or a command
    file: str  # the manifest that lists it
    line: int  # counted from 1; 0 where the file has no lines
    text: str = ""
    speaker: str | None = None
    offset: float = 0.0  # seconds
    duration: float = UNKNOWN_DURATION  # seconds; always known once in a Corpus
    to_end: bool = True  # it ends where the file does, and `duration` only describes it
    channels: tuple[int, ...] | None = None  # those to average; None for all
    speed: float = 1.0  # of playback; `offset` and `duration` are times at this speed
    member: Member | None = None
    is_command: bool = False  # `audio` is a shell command that writes the file
    has_own_id: bool = True  # otherwise `id` is the audio's path, which its other parts share
    fields: dict[str, Any] | None = None  # the row's other keys or columns, such as `language`
    is_split: bool = False  # `data.channels=split` made it, so other channels share its id
    cell: Cell | None = None
    cut: str | None = None  # as JSON, a cut that only lhotse can load; `audio` is its first source
    features: str | None = None  # as JSON, lhotse's `Features`; `audio` is then where they lie

    @property
    def is_local_file(self) -> bool:
        """Whether `audio` is a file on disk that holds this audio and no other."""
        return not (self.is_command or self.member or self.cell or self.cut or is_url(self.audio))

    @property
    def direct_audio(self) -> str:
        """`audio` with no `..`, which may lead through a working directory that does not last."""
        folder, up, rest = self.audio.rpartition("/../")
        if self.is_command or not (up and self.audio.startswith("/")):
            return self.audio
        return str(Path(os.path.realpath(folder + up), rest))

    @property
    def source(self) -> str:
        """The audio's name in messages."""
        if self.is_command:
            return f"the output of `{self.audio}`"
        file = redacted(self.audio)
        if self.cell:
            return f"the audio of row {self.cell[2] + 1} of row group {self.cell[1] + 1} in {file}"
        return f"{self.member[0]} in {file}" if self.member else file

    @property
    def unique_id(self) -> str:
        """The id, or where that is only a path as written, the audio, its part and its task."""
        if self.has_own_id:
            return f"{self.id}#{self.channels[0]}" if self.is_split and self.channels else self.id
        name = redacted(self.audio) if is_url(self.audio) else os.path.normpath(self.audio)
        for part in (self.member or ())[:1] + (self.cell or ())[1:3] + (self.channels or ()):
            name += f"#{part}"
        name = f"{name}@{self.offset}" if self.offset else name
        if self.fields and not PROMPTING.isdisjoint(self.fields):  # a clip may serve several tasks
            task = sorted(prompt_fields(self.fields).items())
            name += "".join(f"#{value}" for key, value in task if key != "decodercontext")
        return name

    def part(self, start: float, end: float) -> "Utterance":
        """The segment from `start` to `end`, in seconds from the utterance's own start."""
        seconds = min(end, self.duration) - start
        return self._replace(offset=self.offset + start, duration=seconds, to_end=False)

    def problem(self, reason: str) -> "Problem":
        return Problem(self.file, self.line, self.id, reason)

    @property
    def origin(self) -> str:
        return redacted(self.file) + (f":{self.line}" if self.line else "")


class Problem(NamedTuple):
    """A bad row or file, and where it is."""

    file: str
    line: int  # counted from 1; 0 for the file as a whole
    id: str | None
    reason: str  # "cause. Remedy."

    def __str__(self) -> str:
        file, line, _, reason = self.redacted()
        return f"{file}:{line}: {reason}" if line else f"{file}: {reason}"

    def redacted(self) -> "Problem":
        name = self.id and redacted(self.id)
        return Problem(redacted(self.file), self.line, name, redacted(self.reason))


class Skipped(Problem):
    """A row that its corpus marks to be left out. It is counted, and is no fault."""

    KEY = "_skipme"  # NeMo's, whose value is true, 1 or a reason
    NOT_DECODED = "not decoded: "  # starts the reason, in hypotheses, for audio that was unreadable

    @classmethod
    def is_marked(cls, row: dict[str, Any] | None) -> bool:
        """A table's cells are text, in which pandas writes 0.0 and nan."""
        marks = (mark for key, mark in (row or {}).items() if key.strip().lower() == cls.KEY)
        return any(mark and not _UNMARKED.fullmatch(str(mark).strip()) for mark in marks)


Items = Iterator[Utterance | Problem]  # what a reader yields


class RowError(Exception):
    """A bad row's "cause. Remedy.". The code that catches it adds the file and line."""

    def __str__(self) -> str:
        return redacted(super().__str__())
