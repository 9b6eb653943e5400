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
from asrkit.data.readers.json_rows import opens_flow, row_a_line
from asrkit.data.readers.lines import Line, read_lines
from asrkit.data.readers.nemo import read_nemo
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
    if expand(path) == [path] and not path.endswith(".tar") and _has_lines_to_share(path, strict):
        work = partial(_digest_lines, path, digest, strict, allow_commands)
        return map_on_cores(work, _in_blocks(read_lines(path)))
    items = scan(path, strict=strict, allow_commands=allow_commands)
    return (digest(chain([first], islice(items, ROWS_A_BLOCK - 1))) for first in items)


def _has_lines_to_share(path: str, strict: bool) -> bool:
    is_nemo = choose_reader(path, strict=strict) is read_nemo
    return is_nemo and not opens_flow(next(read_lines(path)))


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
    strict: bool,
    allow_commands: bool,
    lines: list[Line | Problem],
) -> Result:
    items = read_nemo(path, strict=strict, rows=row_a_line(path, lines))
    return digest(_vetted(items, strict, allow_commands, measure=True))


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
