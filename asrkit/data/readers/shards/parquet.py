"""Parquet files, as Hugging Face's `datasets` writes them: a column of audio, or of its paths."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from asrkit.data.options import ReadOptions
from asrkit.data.readers import rows
from asrkit.data.readers.lines import parse_rows, read_problem
from asrkit.data.records import Cell, Items, Problem, RowError, Skipped
from asrkit.data.storage.parquet import cells_of, open_parquet
from asrkit.data.storage.paths import as_path
from asrkit.errors import UserError, first_line
from asrkit.urls import redacted

MAX_VALUES_IN_A_FIELD = 1000  # on average; a longer list is samples or features, and is not read
_BINARY = ("binary", "large_binary", "binary_view")
_TEXT = ("string", "large_string", "string_view")


class _Audio(NamedTuple):
    name: str
    content: str | None  # the dotted column of its bytes
    path: str | None  # and that of its path

    @property
    def is_clip(self) -> bool:
        """Otherwise it is a plain path, as in a table, and the row may be a part of that file."""
        return self.path != self.name


class _Row(NamedTuple):
    values: tuple[Any, ...]
    path: str | None
    cell: Cell | None


def read_parquet(path: str, options: ReadOptions) -> Items:
    try:
        with open_parquet(path) as file:
            yield from _read(path, file, options)
    except RowError as error:
        yield Problem(path, 0, None, str(error).replace(path, "the file", 1))
    except OSError as error:
        yield read_problem(path, 0, error)


def _read(path: str, file: Any, options: ReadOptions) -> Items:
    try:
        audio = _audio_column(file.schema_arrow, options)
        columns = _assign_columns(file, audio, options)
    except RowError as error:  # the set's other files have the same columns, so it is said once
        raise UserError(f"{path}: {error}") from error
    location = as_path(path).absolute()
    whole = str(location)

    def list_paths() -> Iterator[object]:
        return (row.path for _, row in _rows(file, audio, []) if not row.cell)

    # A dataset's paths start from its root, and its Parquet files may be in data/ under that.
    folders = location.parent, location.parent.parent
    locate = rows.audio_locator(list_paths, *folders, strict=options.strict)

    uses = Counter[str | None]()  # `datasets` keeps only the base name of audio that it embeds
    if audio.content and audio.path:
        uses.update(_values(file.read([audio.path], use_threads=False).flatten(), audio.path))

    def name_of(line: int, row: _Row) -> str:
        is_shared = row.cell and uses[row.path] > 1
        return row.path if row.path and not is_shared else f"{redacted(path)}#{line}"

    def parse(line: int, row: _Row) -> Items:
        if options.strict and Skipped.is_marked(dict(zip(columns.names, row.values, strict=True))):
            yield Skipped(path, line, None, Skipped.KEY)  # first, since it may be faulty
            return
        if options.strict:
            columns.require_text(row.values)
        utterance = columns.utterance(row.values, path, line, name_of(line, row))
        if row.cell:
            yield utterance._replace(audio=whole, cell=row.cell)
        elif row.path:
            yield utterance._replace(audio=locate(row.path))
        else:
            raise RowError(f'"{audio.name}" is null. Give it a value or remove the row.')

    entries = _rows(file, audio, list(columns.names))
    yield from parse_rows(path, entries, parse, lambda row: columns.id_of(row.values) or row.path)


def _rows(file: Any, audio: _Audio, names: list[str]) -> Iterator[tuple[int, _Row]]:
    line = 0
    for group in range(file.num_row_groups):
        cells = _cells(file, audio, group)
        wanted = [*dict.fromkeys([*names, audio.path] if audio.path else names)]
        table = file.read_row_group(group, wanted, use_threads=False)
        paths = _values(table.flatten(), audio.path) if audio.path else [None] * len(cells)
        values = [_values(table, name) for name in names]
        for path, cell, *own in zip(paths, cells, *values, strict=True):
            yield (line := line + 1), _Row(tuple(own), path, cell)


def _cells(file: Any, audio: _Audio, group: int) -> list[Cell | None]:
    """None for a row with no bytes. They are read only if the statistics leave that open."""
    described = file.metadata.row_group(group)
    if audio.content is None:
        return [None] * described.num_rows
    cells = cells_of(file, audio.content, group)
    chunks = map(described.column, range(described.num_columns))
    statistics = next(x.statistics for x in chunks if x.path_in_schema == audio.content)
    if statistics is not None and statistics.null_count in (0, len(cells)):
        return [None] * len(cells) if statistics.null_count else [*cells]
    content = file.read_row_group(group, [audio.content], use_threads=False).flatten().column(0)
    return [cells[n] if has else None for n, has in enumerate(content.is_valid().to_pylist())]


def _values(table: Any, name: str) -> list[Any]:
    column, kind = table[name], str(table[name].type)
    if kind.startswith(("time", "date")):  # Python has no type for nanoseconds
        column = column.cast("string")
    try:
        values = column.to_pylist()
    except (ValueError, OverflowError) as error:
        cause = f"the column {name!r} cannot be read ({first_line(error)})"
        raise RowError(f"{cause}. Write the file again without it.") from error
    return values if kind.startswith((*_TEXT, "int")) else [*map(rows.json_safe, values)]


def _audio_column(schema: Any, options: ReadOptions) -> _Audio:
    kinds = {field.name: _as_audio(field) for field in schema}
    if options.audio_field:
        found = [schema.names[rows.named_column(schema.names, "audio", options.audio_field)]]
    else:
        clips = [name for name, kind in kinds.items() if kind and kind.is_clip]
        groups = clips, _marked_as_audio(schema), schema.names
        named = [[group[n] for n in rows.columns_for(group, "audio")] for group in groups]
        content = [name for name in clips if name in ("bytes", "audio_bytes")]
        samples = [field.name for field in schema if "array" in _parts(field)]
        found = named[0] or groups[1] or content or samples or named[2]
    if not found:
        raise rows.no_column("audio", "audio", schema.names)
    if len(found) > 1:
        rivals = " and ".join(map(repr, found))
        raise RowError(
            f"the columns {rivals} could each be the audio. Set data.audio_field to one."
        )
    field = schema.field(found[0])
    if audio := kinds[found[0]]:
        if not audio.content and (bounds := rows.bounds_among(_parts(field))):
            raise RowError(
                f"{field.name}.{bounds[0]} may bound a part of the audio. Give the path, the start "
                "and the end a column each."
            )
        return audio
    if "array" in _parts(field) or re.search(r"list<\w+: (float|double|int)", str(field.type)):
        raise RowError(
            f"the column {field.name!r} holds decoded samples, and not audio files. Encode them "
            f"with dataset.cast_column({field.name!r}, datasets.Audio()), and write it again."
        )
    raise RowError(
        f"the column {field.name!r} holds {field.type}, and neither audio files nor their paths. "
        f"Set data.audio_field to the audio's column (there are: {', '.join(schema.names)})."
    )


def _as_audio(field: Any) -> _Audio | None:
    name, parts = field.name, _parts(field)
    if _kind(field) in _BINARY:
        return _Audio(name, name, None)
    if _kind(field) in _TEXT:
        return _Audio(name, None, name)
    content = f"{name}.bytes" if parts.get("bytes") in _BINARY else None
    path = f"{name}.path" if parts.get("path") in _TEXT else None
    return _Audio(name, content, path) if content or (path and "array" not in parts) else None


def _kind(field: Any) -> str:
    is_dictionary = str(field.type).startswith("dictionary")  # pandas's categories
    return str(field.type.value_type if is_dictionary else field.type)


def _parts(field: Any) -> dict[str, str]:
    return {x.name: _kind(x) for x in field.type} if str(field.type).startswith("struct") else {}


def _marked_as_audio(schema: Any) -> list[str]:
    """By `datasets`, whose images have the same type."""
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        marked = [k for k, x in features.items() if isinstance(x, dict) and x["_type"] == "Audio"]
        return [name for name in schema.names if name in marked]
    return []


def _assign_columns(file: Any, audio: _Audio, options: ReadOptions) -> rows.Columns:
    schema, heavy = file.schema_arrow, _heavy_columns(file)
    names = [x for x in schema.names if x not in heavy | {audio.name} or x == options.text_field]
    unfit = {x.name for x in schema if x.type.num_fields or str(x.type) == "bool"}
    roles = {role: x for role, x in rows.NAMES.items() if role != "audio"}
    roles = dict(rows.CLIP_NAMES) if audio.is_clip else roles
    columns = rows.assign_columns(names, options, roles, unfit)
    # FLEURS numbers its sentences, each of which several people read.
    if "id" in columns.places and "int" in _kind(schema.field(name := names[columns.places["id"]])):
        numbers = file.read([name], use_threads=False).column(0).drop_null()
        if len(numbers.unique()) < len(numbers):
            return rows.assign_columns(names, options, roles, unfit | {name})
    return columns


def _heavy_columns(file: Any) -> set[str]:
    """Those that hold bytes or long lists, as other audio, images and features do."""
    described, schema = file.metadata, file.schema_arrow
    groups = [*map(described.row_group, range(described.num_row_groups))]
    heavy = set()
    for n in range(described.num_columns):
        leaf = file.schema.column(n)
        is_bytes = "BYTE_ARRAY" in leaf.physical_type and leaf.logical_type.type == "NONE"
        count = sum(x.column(n).num_values for x in groups) if leaf.max_repetition_level else 0
        if is_bytes or count > MAX_VALUES_IN_A_FIELD * described.num_rows:
            heavy |= {x for x in schema.names if f"{leaf.path}.".startswith(f"{x}.")}
    return heavy
