"""JSON rows whose keys are a table's columns, as in WeNet's `data.list` and `metadata.jsonl`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields, rows
from asrkit.data.readers.json_rows import Json, Row, read_json_rows
from asrkit.data.readers.lines import parse_rows, row_values
from asrkit.data.records import Items, Problem, RowError, Skipped
from asrkit.data.storage.paths import as_path

Locate = Callable[[str], str]


def read_json_table(path: str, options: ReadOptions) -> Items:
    return read_table_rows(path, read_json_rows(path), table_locator(path, options), options)


def table_locator(
    path: str, options: ReadOptions, read: Callable[[str], Iterable[Row | Problem]] = read_json_rows
) -> Locate:
    def list_paths() -> Iterator[object]:
        columns_of = rows.json_columns(options, rows.NAMES)
        for row in row_values(read(path)):
            with suppress(RowError):
                yield _audio_path(columns_of(row), [*row.values()])

    return rows.audio_locator(list_paths, as_path(path).parent, strict=options.strict)


def read_table_rows(
    path: str, entries: Iterable[Row | Problem], locate: Locate, options: ReadOptions
) -> Items:
    columns_of = rows.json_columns(options, rows.NAMES)

    def id_of(row: Json) -> str | None:
        with suppress(RowError):
            return columns_of(row).id_of([*row.values()])
        return None

    return parse_rows(path, entries, row_parser(path, locate, options), id_of)


def row_parser(path: str, locate: Locate, options: ReadOptions) -> Callable[[int, Json], Items]:
    columns_of = rows.json_columns(options, rows.NAMES)

    def parse(line: int, row: Json) -> Items:
        if options.strict and Skipped.is_marked(row):  # first, since it may be faulty
            yield Skipped(path, line, None, Skipped.KEY)
            return
        if isinstance(audio := [*row.values()][columns_of(row).places["audio"]], dict):
            row = row | _part_in(audio)
        columns, values = columns_of(row), [*row.values()]
        written = _audio_path(columns, values)
        if options.strict:
            columns.require_text(values)
        yield columns.utterance(values, path, line, written)._replace(audio=locate(written))

    return parse


def _part_in(audio: Json) -> Json:
    """The times and the channel that the audio's object holds beside its path."""
    keys = [*audio]
    others = [keys[n] for role in ("duration", "channel") for n in rows.columns_for(keys, role)]
    return {key: audio[key] for key in rows.bounds_among(keys) + others if audio[key] is not None}


def _audio_path(columns: rows.Columns, values: list[Any]) -> str:
    name, audio = columns.names[columns.places["audio"]], values[columns.places["audio"]]
    if isinstance(audio, dict) and audio.get("bytes") is None and "path" in audio:
        audio = audio["path"]  # as `datasets` writes it
    if isinstance(audio, dict) and audio.keys() & {"bytes", "array"}:
        raise RowError(
            f'"{name}" holds the audio itself, which is not read from JSON. Give its path, or '
            "write the dataset with to_parquet."
        )
    if not audio:
        raise RowError(f'"{name}" is empty. Fill it in or remove the row.')
    return fields.string(audio, name)
