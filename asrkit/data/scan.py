"""One pass over DATA of any kind, which yields its utterances and its faults."""

import math
import os.path
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, TypeVar

from more_itertools import constrained_batches

from asrkit.data.audio.loading import with_duration
from asrkit.data.options import ReadOptions
from asrkit.data.readers.detect import choose_reader, files_behind
from asrkit.data.readers.json_rows import is_document, parse_json_lines
from asrkit.data.readers.lines import Line, read_lines
from asrkit.data.readers.locate import AudioLocator
from asrkit.data.readers.nemo import nemo_locator, read_nemo, read_nemo_rows
from asrkit.data.readers.tarred import read_nemo_tars
from asrkit.data.records import Items, Problem, RowError, Skipped, Utterance
from asrkit.data.storage.cache import ShardCache, use_cache
from asrkit.data.storage.paths import forget_stores
from asrkit.data.workers import map_on_cores
from asrkit.errors import UserError
from asrkit.files import expand_home

Lines = Iterable[Line | Problem]
Result = TypeVar("Result")

ROWS_PER_BLOCK, CHARACTERS_PER_BLOCK = 10_000, 4_000_000
MAX_PATHS = 100_000
# NeMo also writes the braces as _OP_ and _CL_, which no shell expands.
_GROUP = re.compile(r"(?:\{|_OP_)(\d{1,12}\.\.\d{1,12}|[^{},]*(?:,[^{},]*)+)(?:\}|_CL_)")
_COMMAND = (
    "the audio comes from a command. If you trust this corpus to run commands, pass "
    "data.allow_commands=true. Or name the file itself: WAV, FLAC, MP3, Opus and SPHERE are read "
    "at any rate."
)


def scan(path: str, *, measure: bool = True, **options: Any) -> Items:
    """Read DATA, with the keywords of `ReadOptions`.

    With `measure`, audio whose row gives no duration is opened to find it.
    """
    given = begin_reading(**options)
    return _complete(read_data(path, given), given, measure)


def begin_reading(**options: Any) -> ReadOptions:
    """The options, whose cache this process then uses."""
    given = ReadOptions(**options)
    use_cache(ShardCache(given.cache_dir, given.cache_size))
    forget_stores()
    return given


def scan_in_blocks(
    path: str, pack: Callable[[Items], Result], options: ReadOptions
) -> Iterator[Result]:
    """`pack` of each block of a scan, in order. A NeMo manifest is parsed on several cores."""
    is_one_file = expand(path) == [path] and not path.endswith(".tar")
    if is_one_file and choose_reader(path, options) is read_nemo and not is_document(path):
        work = partial(_pack_lines, path, pack, nemo_locator(path, options), options)
        limits = CHARACTERS_PER_BLOCK, ROWS_PER_BLOCK, _length
        return map_on_cores(work, constrained_batches(read_lines(path), *limits, strict=False))
    items = _complete(read_data(path, options), options, measure=True)
    return (pack(chain([first], islice(items, ROWS_PER_BLOCK - 1))) for first in items)


def _length(line: Line | Problem) -> int:
    return 0 if isinstance(line, Problem) else len(line[1])


def _pack_lines(
    path: str,
    pack: Callable[[Items], Result],
    find: AudioLocator,
    options: ReadOptions,
    lines: Lines,
) -> Result:
    items = read_nemo_rows(path, parse_json_lines(path, lines), find, options)
    return pack(_complete(items, options, measure=True))


def _complete(items: Items, options: ReadOptions, measure: bool) -> Items:
    """Skip marked rows, refuse commands and URLs that are not allowed, and fill in durations."""
    for item in items:
        if isinstance(item, Problem):
            yield item
        elif options.strict and item.fields and Skipped.is_marked(item.fields):
            yield Skipped(item.file, item.line, item.id, Skipped.KEY)
        elif item.is_command and not options.allow_commands:
            yield item.problem(_COMMAND)
        else:
            try:
                options.check_url(item.audio, item.file)
                yield _measured(item, options) if measure and math.isnan(item.duration) else item
            except RowError as error:
                yield item.problem(str(error))


def _measured(utterance: Utterance, options: ReadOptions) -> Utterance:
    try:
        return with_duration(utterance)
    except RowError:
        if options.strict:
            raise
        return utterance._replace(duration=0.0)  # loading the audio will report it


def nothing_in(path: str, wanted: str, skipped: int) -> UserError:
    if skipped:
        return UserError(f"{path}: every row is marked {Skipped.KEY}. Take the mark off some.")
    return UserError(f"{path}: there are no {wanted} in it. Check the path.")


def expand(path: str) -> list[str]:
    """The paths that DATA stands for: itself if it exists, or else a pattern's, as `{08..10}`."""
    path = expand_home(path)
    if os.path.lexists(path):
        return [path]
    parts = _GROUP.split(path)  # literal text and groups, in turn
    choices = [_choices(part) if n % 2 else [part] for n, part in enumerate(parts)]
    if math.prod(map(len, choices)) > MAX_PATHS:
        raise UserError(f"{path}: the pattern names over {MAX_PATHS:,} files. Narrow it.")
    return ["".join(chosen) for chosen in product(*choices)]


def _choices(group: str) -> list[str]:
    if "," in group:
        return group.split(",")
    first, last = group.split("..")
    low, high = sorted((int(first), int(last)))
    width = len(first) if first.startswith("0") else 0
    return [str(number).zfill(width) for number in range(low, high + 1)[: MAX_PATHS + 1]]


def source_files(path: str) -> list[Path]:
    return sorted({file for part in expand(path) for file in files_behind(part)})


def read_data(given: str, options: ReadOptions) -> Items:
    """What its readers yield, with nothing refused or measured."""
    paths = expand(given)
    if all(path.endswith(".tar") for path in paths):  # together, since they share a manifest
        yield from read_nemo_tars(paths, options)
        return
    for path in paths:
        yield from choose_reader(path, options)(path, options)
