"""Cuts that only lhotse can load: mixed, padded, transformed, in memory or in several files."""

from collections.abc import Iterator
from typing import Any

from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields
from asrkit.data.readers.json_rows import Json
from asrkit.data.records import RowError


def check_cut(cut: Json, listed_in: str, options: ReadOptions) -> None:
    """Raise `RowError` if loading it would run a command or fetch a URL that is not allowed."""
    for source in objects_with("source", cut):
        written = fields.string(source["source"], "source")
        if source.get("type") == "command" and not options.allow_commands:
            raise RowError(
                "a part of the cut comes from a command. If you trust this corpus to run commands, "
                "pass data.allow_commands=true. Or write the audio out with CutSet.save_audios."
            )
        options.check_url(written, listed_in)


def objects_with(key: str, value: Any) -> Iterator[Json]:
    """The objects that have `key`, at any depth."""
    if isinstance(value, dict) and key in value:
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from objects_with(key, inner)
