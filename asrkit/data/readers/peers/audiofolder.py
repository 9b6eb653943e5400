"""Hugging Face's audiofolder: audio files, and a `metadata` table that names them."""

import os.path

from asrkit.data.readers.shards.layout import files_under, is_shard
from asrkit.data.records import Items, Utterance
from asrkit.data.storage.paths import AnyPath

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def is_metadata(file: AnyPath) -> bool:
    return file.name in METADATA


def dataset_files(folder: AnyPath) -> list[AnyPath]:
    """Its metadata or its shards, or else those of the folders below it."""
    # Asked for by name, since listing a folder of audio at a URL may take long.
    own = [file for name in METADATA if (file := folder / name).is_file()]
    return own or files_under(folder, lambda file: is_metadata(file) or is_shard(file))


def with_metadata(files: Items, described: Items) -> Items:
    """To transcribe a folder is to transcribe each of its files, whether or not it has a row."""
    rows = (x for x in described if isinstance(x, Utterance) and x.to_end and not x.offset)
    by_path = {os.path.normpath(row.audio): row for row in rows}
    for item in files:
        if isinstance(item, Utterance) and (row := by_path.get(os.path.normpath(item.audio))):
            item = item._replace(text=row.text, speaker=row.speaker, fields=row.fields)
        yield item
