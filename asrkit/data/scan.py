"""One pass over DATA of any kind, which yields its utterances and its faults."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

from more_itertools import chunked, constrained_batches, spy

from asrkit.data.audio.loading import with_duration
from asrkit.data.options import ReadOptions
from asrkit.data.readers.detect import Part, find_parts
from asrkit.data.readers.json_rows import is_document, parse_json_lines
from asrkit.data.readers.lines import Line, read_lines
from asrkit.data.readers.nemo import nemo_locator, read_nemo, read_nemo_rows
from asrkit.data.readers.peers.json_table import read_json_table, read_table_rows, table_locator
from asrkit.data.readers.shards.parquet import read_parquet
from asrkit.data.readers.shards.webdataset import read_shard
from asrkit.data.records import Items, Problem, RowError, Skipped, Utterance
from asrkit.data.storage.cache import use_cache
from asrkit.data.storage.patterns import expand
from asrkit.data.storage.shards import REQUESTS_AT_ONCE, fetch_audio_files
from asrkit.data.workers import map_on_cores
from asrkit.errors import UserError

Lines = Iterable[Line | Problem]
Result = TypeVar("Result")

ROWS_PER_BLOCK, CHARACTERS_PER_BLOCK = 10_000, 4_000_000
_SHARDS_FOR_CORES = 4  # fewer are read before processes would have started
# For the readers of JSON Lines: what locates a file's audio, and what reads some of its rows.
_BY_LINES: dict[object, tuple[Any, Any]] = {
    read_nemo: (nemo_locator, read_nemo_rows),
    read_json_table: (table_locator, read_table_rows),
}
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
    use_cache(given.cache)
    return given


def scan_in_blocks(
    path: str, pack: Callable[[Items], Result], options: ReadOptions
) -> Iterator[Result]:
    """`pack` of each block of a scan, in order. Shards and JSON Lines take several cores."""
    first, parts = spy(find_parts(expand(path), options), _SHARDS_FOR_CORES)
    is_sharded = all(part.reader in (read_parquet, read_shard) for part in first)
    if is_sharded and len(first) == _SHARDS_FOR_CORES:
        # The first goes alone, so that a fault of the whole set starts no process.
        work = partial(_pack_shard, pack)
        return chain([work(next(parts))], map_on_cores(work, [*parts]))
    if len(first) == 1 and first[0].reader in _BY_LINES and not is_document(first[0].path):
        [part] = first
        work = partial(_pack_lines, part, pack, _BY_LINES[part.reader][0](part.path, part.options))
        limits = CHARACTERS_PER_BLOCK, ROWS_PER_BLOCK, _length
        return map_on_cores(work, constrained_batches(read_lines(part.path), *limits, strict=False))
    items = _complete((item for part in parts for item in part.read()), options, measure=True)
    return (pack(chain([item], islice(items, ROWS_PER_BLOCK - 1))) for item in items)


def _length(line: Line | Problem) -> int:
    return 0 if isinstance(line, Problem) else len(line[1])


def _pack_lines(part: Part, pack: Callable[[Items], Result], find: Any, lines: Lines) -> Result:
    read_rows = _BY_LINES[part.reader][1]
    items = read_rows(part.path, parse_json_lines(part.path, lines), find, part.options)
    return pack(_complete(part.tagged(items), part.options, measure=True))


def _pack_shard(pack: Callable[[Items], Result], part: Part) -> Result:
    return pack(_complete(part.read(), part.options, measure=True))


def _complete(items: Items, options: ReadOptions, measure: bool) -> Items:
    """Skip marked rows, refuse commands and URLs that are not allowed, and fill in durations."""
    for chunk in chunked((_permitted(item, options) for item in items), REQUESTS_AT_ONCE):
        rows = {
            n: x for n, x in enumerate(chunk) if isinstance(x, Utterance) and math.isnan(x.duration)
        }
        if measure and rows:
            fetch_audio_files(rows.values())
            for n, utterance in rows.items():
                chunk[n] = _measured(utterance, options)
        yield from chunk


def _permitted(item: Utterance | Problem, options: ReadOptions) -> Utterance | Problem:
    if isinstance(item, Problem):
        return item
    if options.strict and item.fields and Skipped.is_marked(item.fields):
        return Skipped(item.file, item.line, item.id, Skipped.KEY)
    if item.is_command and not options.allow_commands:
        return item.problem(_COMMAND)
    try:
        options.check_url(item.audio, item.file)
    except RowError as error:
        return item.problem(str(error))
    return item


def _measured(utterance: Utterance, options: ReadOptions) -> Utterance | Problem:
    try:
        return with_duration(utterance)
    except RowError as error:  # without `strict`, loading the audio will report it
        return utterance.problem(str(error)) if options.strict else utterance._replace(duration=0.0)


def nothing_in(path: str, wanted: str, skipped: int) -> UserError:
    if skipped:
        return UserError(f"{path}: every row is marked {Skipped.KEY}. Take the mark off some.")
    return UserError(f"{path}: there are no {wanted} in it. Check the path.")


def read_data(given: str, options: ReadOptions) -> Items:
    """What its readers yield, with nothing refused or measured."""
    for part in find_parts(expand(given), options):
        yield from part.read()
