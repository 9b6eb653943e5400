"""Standard output and error, in a process that is asrkit's own, when they are full or closed."""

import io
import os
import sys
from typing import Any

from asrkit.errors import UserError


class Output(io.FileIO):
    """A failure is a `UserError`, which no handler mistakes for that of another file."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            point_at_null(self.fileno(), os.O_WRONLY)  # or Python would fail again as it exits
            if isinstance(error, BrokenPipeError):
                raise
            raise UserError(
                f"Cannot write to standard output ({error.strerror}). "
                "Send it to an open pipe, or to a file on a disk with free space."
            ) from error


class Log(io.FileIO):
    """A message that cannot be written is dropped, so that a failure keeps its exit code."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            raise
        except OSError:
            return len(data)


def guard_standard_streams() -> None:
    for descriptor, name, kind in ((1, "stdout", Output), (2, "stderr", Log)):
        if (stream := getattr(sys, name)) is not getattr(sys, f"__{name}__"):
            continue  # a caller is capturing it
        if stream is None:  # it is closed, and the next file to be opened would take its place
            point_at_null(descriptor, os.O_RDONLY)
        guarded = io.TextIOWrapper(
            io.BufferedWriter(kind(descriptor, "w", closefd=False)),
            encoding=getattr(stream, "encoding", "utf-8"),
            errors=getattr(stream, "errors", "backslashreplace"),
            line_buffering=True,
        )
        setattr(sys, name, guarded)
        setattr(sys, f"__{name}__", guarded)


def point_at_null(descriptor: int, mode: int) -> None:
    os.dup2(os.open(os.devnull, mode), descriptor)
    os.set_inheritable(descriptor, True)  # dup2 does nothing if `open` has taken this very number
