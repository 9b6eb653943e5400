"""Hugging Face's audiofolder: audio files, and a `metadata` table that names them."""

import os.path
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from more_itertools import all_unique

from asrkit.data.options import ReadOptions
from asrkit.data.readers.json_rows import read_json_rows
from asrkit.data.readers.lines import read_lines, row_values
from asrkit.data.readers.rows import columns_for
from asrkit.data.readers.shards.layout import files_under, is_shard
from asrkit.data.records import Items, RowError, Utterance
from asrkit.data.storage.parquet import open_parquet
from asrkit.data.storage.paths import AnyPath
from asrkit.errors import UserError

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_USUAL_NAMES: tuple[str, ...] = ("file_name", "audio_file_name")
_ROWS_TO_TRY = 20


def is_metadata(file: AnyPath) -> bool:
    return file.name in METADATA


def dataset_files(folder: AnyPath) -> list[AnyPath]:
    """Its metadata or its shards, or else those of the folders below it."""
    # Asked for by name, since listing a folder of audio at a URL may take long.
    own = [file for name in METADATA if (file := folder / name).is_file()]
    return own or files_under(folder, lambda file: is_metadata(file) or is_shard(file))


def options_for(
    path: str, options: ReadOptions, read: Callable[[ReadOptions], Items]
) -> ReadOptions:
    """To read a folder's metadata as `datasets` does, unless its rows are parts of files."""
    names = _names_in(path)
    if not (found := [name for name in names if f"_{name}".endswith("_file_name")]):
        return options
    found = [name for name in _USUAL_NAMES if name in found][:1] or found
    if len(found) > 1 and not options.audio_field:
        rivals = " and ".join(map(repr, found))
        raise UserError(f"{path}: {rivals} could each be the audio. Set data.audio_field to one.")
    options = replace(options, audio_field=options.audio_field or found[0])
    whole = replace(options, whole_files=True)
    if not (columns_for(names, "start") or columns_for(names, "end")):
        return whole
    files = (item.audio for item in read(whole) if isinstance(item, Utterance))
    return whole if all_unique(files) else options


def _names_in(path: str) -> list[str]:
    if path.endswith(".parquet"):
        with suppress(RowError), open_parquet(path) as file:  # its reader will report the fault
            return list(file.schema_arrow.names)
        return []
    if path.endswith(".jsonl"):
        first = row_values(islice(read_json_rows(path), _ROWS_TO_TRY))
        return [*dict.fromkeys(key for row in first for key in row)]
    header = next(row_values(read_lines(path)), "")
    return [name.strip('" ') for name in re.split(r"[,;|\t]", header)]


def with_metadata(files: Items, described: Items) -> Items:
    """To transcribe a folder is to transcribe each of its files, whether or not it has a row."""
    rows = (x for x in described if isinstance(x, Utterance) and x.to_end and not x.offset)
    by_path = {os.path.normpath(row.audio): row for row in rows}
    for item in files:
        if isinstance(item, Utterance) and (row := by_path.get(os.path.normpath(item.audio))):
            item = item._replace(text=row.text, speaker=row.speaker, fields=row.fields)
        yield item
