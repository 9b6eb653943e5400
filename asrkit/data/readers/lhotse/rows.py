"""The values that cuts, supervisions and recordings hold. A bad one raises `RowError`."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from asrkit.data.readers import fields
from asrkit.data.readers.json_rows import Json

_BOOKKEEPING = ("shard_origin", "shar_epoch", "dataloading_info")  # of lhotse's loaders
# The keys by which lhotse knows a custom value for a recording, an array, an image or a cut.
_MANIFESTS = (
    {"sources", "sampling_rate"},
    {"storage_type", "storage_key"},
    {"array", "temporal_dim"},
    {"id", "type", "supervisions"},
    {"id", "type", "tracks"},
)


def id_of(item: Json) -> str | None:
    return str(item["id"]) if "id" in item else None


def span(item: Json) -> tuple[float, float]:
    """Start and duration. A supervision's start counts from its cut's, and may be negative."""
    start = fields.seconds(item.get("start", 0.0), "start", minimum=-math.inf)
    return start, fields.seconds(fields.required(item, "duration"), "duration")


def one_object(parent: Json, key: str) -> Json:
    if not isinstance(item := fields.required(parent, key), dict):
        raise fields.invalid(key, item, "an object")
    return item


def objects(parent: Json, key: str) -> list[Json]:
    items = parent.get(key) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise fields.invalid(key, items, "a list of objects")
    return items


def objects_with(key: str, value: Any) -> Iterator[Json]:
    """The objects that have `key`, at any depth."""
    waiting = [value]
    while waiting:
        if isinstance(item := waiting.pop(), list):
            waiting += reversed(item)
        elif isinstance(item, dict):
            waiting += reversed(item.values())
            if key in item:
                yield item


def other_fields(item: Mapping[str, Any]) -> Json:
    """A cut's or supervision's language, gender and custom values, without attached manifests."""
    custom = item["custom"] if isinstance(item.get("custom"), dict) else {}
    given = custom | {key: item[key] for key in ("language", "gender") if item.get(key)}
    return {key: given[key] for key in given if key not in _BOOKKEEPING and _is_plain(given[key])}


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return not any(keys <= value.keys() for keys in _MANIFESTS)
    return isinstance(value, str | int | float | list)
