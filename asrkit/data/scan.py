"""One pass over DATA of any kind, which yields its utterances and its faults."""

import math
import os.path
from collections.abc import Iterator
from pathlib import Path

from asrkit.data.audio import measure_duration
from asrkit.data.readers.detect import choose_reader, files_behind
from asrkit.data.readers.patterns import expand_braces
from asrkit.data.readers.tarred import read_nemo_tars
from asrkit.data.records import Problem, RowError, Utterance

_COMMAND = (
    "the audio comes from a command. If you trust this corpus to run commands, pass "
    "data.allow_commands=true. Or name the file itself: WAV, FLAC, MP3, Opus and SPHERE are read "
    "at any rate."
)


def scan(
    path: str, *, strict: bool, allow_commands: bool = False, measure: bool = True
) -> Iterator[Utterance | Problem]:
    """With `measure`, audio whose row gives no duration is opened to find it."""
    for item in _read(expand(path), strict):
        if isinstance(item, Problem):
            yield item
        elif item.is_command and not allow_commands:
            yield item.problem(_COMMAND)
        elif measure and math.isnan(item.duration):
            yield measured(item, strict=strict)
        else:
            yield item


def expand(path: str) -> list[str]:
    if path.startswith("~"):
        path = os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for a file named "~x")
    return expand_braces(path)


def source_files(path: str) -> list[Path]:
    return sorted({file for part in expand(path) for file in files_behind(part)})


def measured(utterance: Utterance, *, strict: bool) -> Utterance | Problem:
    try:
        return utterance._replace(duration=measure_duration(utterance))
    except RowError as error:
        # Otherwise, reading it will meet the same fault.
        return utterance.problem(str(error)) if strict else utterance._replace(duration=0.0)


def _read(paths: list[str], strict: bool) -> Iterator[Utterance | Problem]:
    if all(path.endswith(".tar") for path in paths):  # together, since they share a manifest
        yield from read_nemo_tars(paths, strict=strict)
        return
    for path in paths:
        yield from choose_reader(path, strict=strict)(path, strict=strict)
