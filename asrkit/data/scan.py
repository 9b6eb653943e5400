"""One pass over DATA of any kind, which yields its utterances and its faults."""

import math
import os.path
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from asrkit.data.audio.loading import measure_duration
from asrkit.data.readers.detect import choose_reader, files_behind
from asrkit.data.readers.json_rows import is_document, parse_json_lines
from asrkit.data.readers.lines import Line, read_lines
from asrkit.data.readers.locate import AudioLocator
from asrkit.data.readers.nemo import nemo_locator, read_nemo, read_nemo_rows
from asrkit.data.readers.patterns import expand_braces
from asrkit.data.readers.tarred import read_nemo_tars
from asrkit.data.records import Problem, RowError, Utterance
from asrkit.data.workers import map_on_cores

Items = Iterator[Utterance | Problem]
Result = TypeVar("Result")

ROWS_A_BLOCK, CHARACTERS_A_BLOCK = 10_000, 4_000_000
_COMMAND = (
    "the audio comes from a command. If you trust this corpus to run commands, pass "
    "data.allow_commands=true. Or name the file itself: WAV, FLAC, MP3, Opus and SPHERE are read "
    "at any rate."
)


def scan(
    path: str, *, strict: bool, allow_commands: bool = False, measure: bool = True
) -> Iterator[Utterance | Problem]:
    """With `measure`, audio whose row gives no duration is opened to find it."""
    return _vetted(_read(expand(path), strict), strict, allow_commands, measure)


def scan_in_blocks(
    path: str, digest: Callable[[Items], Result], *, strict: bool, allow_commands: bool
) -> Iterator[Result]:
    """`digest` of each stretch of a scan, in order. Several processes share a NeMo manifest."""
    is_one_file = expand(path) == [path] and not path.endswith(".tar")
    if is_one_file and choose_reader(path, strict=strict) is read_nemo and not is_document(path):
        find = nemo_locator(path, strict=strict)
        work = partial(_digest_lines, path, digest, find, allow_commands)
        return map_on_cores(work, _in_blocks(read_lines(path)))
    items = scan(path, strict=strict, allow_commands=allow_commands)
    return (digest(chain([first], islice(items, ROWS_A_BLOCK - 1))) for first in items)


def _in_blocks(lines: Iterator[Line | Problem]) -> Iterator[list[Line | Problem]]:
    block, size = [], 0
    for line in lines:
        block.append(line)
        size += 0 if isinstance(line, Problem) else len(line[1])
        if len(block) == ROWS_A_BLOCK or size > CHARACTERS_A_BLOCK:
            yield block
            block, size = [], 0
    yield block


def _digest_lines(
    path: str,
    digest: Callable[[Items], Result],
    find: AudioLocator,
    allow_commands: bool,
    lines: list[Line | Problem],
) -> Result:
    items = read_nemo_rows(path, parse_json_lines(path, lines), find)
    return digest(_vetted(items, find.strict, allow_commands, measure=True))


def _vetted(items: Items, strict: bool, allow_commands: bool, measure: bool) -> Items:
    for item in items:
        if isinstance(item, Problem):
            yield item
        elif item.is_command and not allow_commands:
            yield item.problem(_COMMAND)
        elif measure and math.isnan(item.duration):
            yield measured(item, strict=strict)
        else:
            yield item


def expand(path: str) -> list[str]:
    """The paths that DATA, as the user gave it, stands for."""
    return expand_braces(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises for "~x.wav")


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
