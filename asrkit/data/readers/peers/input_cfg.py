"""NeMo's `input_cfg`: a YAML list of corpora and of groups of them, with weights and tags."""

import math
import os.path
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import yaml

from asrkit.data.options import ReadOptions
from asrkit.data.readers.lines import READ_ERRORS, open_text, read_problem
from asrkit.data.readers.rows import json_safe
from asrkit.data.records import RowError
from asrkit.data.storage.paths import as_path, version_of
from asrkit.data.storage.patterns import expand_from
from asrkit.errors import UserError, did_you_mean
from asrkit.plain_yaml import FAST_LOADER, LARGEST_FILE, MAX_NESTING, load_yaml
from asrkit.urls import is_url

MAX_ENTRIES = 10_000
SUFFIXES = (".yaml", ".yml")
_NUMBERED = re.compile(r"(.*\.ya?ml(?:\?.*)?)#(\d{1,9})", re.IGNORECASE | re.DOTALL)
_TARS = ("tarred_audio_filepaths", "tarred_audio_filepath")  # NeMo's documentation has both
_PATH_KEYS = {
    "group": ("input_cfg",),
    "nemo": ("manifest_filepath", *_TARS),
    "nemo_tarred": ("manifest_filepath", *_TARS),
    "lhotse": ("shar_path", "cuts_path"),
    "lhotse_shar": ("shar_path", "cuts_path"),
    "parquet": ("manifest_filepath",),
}
_COMMON_KEYS = ("type", "weight", "tags", "text_field", "audio_field")
# These label an entry, or say how NeMo streams and batches it. The rows are the same without them.
_IGNORED_KEYS = (
    *("name", "corpus", "language", "lang_field", "sample_rate", "sampling_rate", "seed"),
    *("shuffle", "shard_seed", "shuffle_buffer_size", "max_open_streams", "metadata_only"),
    *("force_finite", "force_map_dataset", "force_iterable_dataset", "use_lhotse", "is_tarred"),
    *("batch_size", "batch_duration", "quadratic_duration", "num_workers", "pin_memory"),
    *("use_bucketing", "num_buckets", "bucket_duration_bins", "bucket_buffer_size"),
)


@dataclass(frozen=True)
class Entry:
    """One corpus, with what it inherits from its groups."""

    file: str  # the YAML file that lists it
    place: str  # in that file, for messages
    options: ReadOptions
    probability: float = 1.0  # that NeMo draws the next utterance from it
    tags: dict[str, Any] = field(default_factory=dict)
    sources: tuple[tuple[str, str | None], ...] = ()  # each manifest, and its tars, as written
    parents: tuple[str, ...] = ()  # the YAML files that lead to it

    def paths(self, written: str) -> list[str]:
        try:
            self.options.check_url(written, self.file)
        except RowError as error:
            raise self.fault(str(error)) from error
        return expand_from(written, self.file)

    def fault(self, reason: str) -> UserError:
        return UserError(f"{self.file}: {f'in entry {self.place}, ' if self.place else ''}{reason}")


def split_number(path: str) -> tuple[str, int | None]:
    """`mix.yaml#2` is the second corpus of `mix.yaml`."""
    found = _NUMBERED.fullmatch(path)
    return (found[1], int(found[2])) if found and not os.path.lexists(path) else (path, None)


def has_yaml_suffix(path: str) -> bool:
    return as_path(path).name.lower().endswith(SUFFIXES)


def read_entries(path: str, options: ReadOptions) -> list[Entry]:
    file, number = split_number(path)
    entries = []
    for entry in _file(file, Entry(file, "", options)):
        entries.append(entry)
        if len(entries) > MAX_ENTRIES:
            raise UserError(f"{file}: it lists over {MAX_ENTRIES:,} corpora. Join some of them.")
    if number is not None and not 1 <= number <= len(entries):
        raise UserError(f"{path}: the file lists {len(entries):,} corpora. Count them from 1.")
    return entries if number is None else [entries[number - 1]]


def _file(path: str, outer: Entry) -> Iterator[Entry]:
    name = path if is_url(path) else os.path.realpath(path)
    if name in outer.parents:
        raise outer.fault(f"{path} includes itself. Take it out of its own input_cfg.")
    if len(outer.parents) >= MAX_NESTING // 5:
        raise outer.fault(f"files include each other {len(outer.parents)} deep. Join some.")
    try:
        content = _load(path, version_of(as_path(path)))
    except READ_ERRORS as error:
        raise UserError(str(read_problem(path, 0, error))) from error
    inner = replace(outer, file=path, place="", parents=(*outer.parents, name))
    if isinstance(content, dict) and "input_cfg" in content:
        return _item({"type": "group", **content}, inner)
    if not isinstance(content, list):
        raise inner.fault(
            "this YAML is neither NeMo's input_cfg nor a lhotse manifest. Give a list of entries, "
            "each with a type, at its top or under the key input_cfg."
        )
    return _group(content, inner)


@lru_cache(64)  # a run opens each corpus by its number
def _load(path: str, version: object) -> Any:
    try:
        with open_text(path) as file:
            return load_yaml(file.read(LARGEST_FILE + 1), FAST_LOADER)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UserError(f"{path}: cannot read this YAML ({cause}). Correct it.") from error


def _group(items: Any, outer: Entry) -> Iterator[Entry]:
    if isinstance(items, str):
        [path, *others] = outer.paths(_path(items, "input_cfg", outer))
        if others:
            raise outer.fault("input_cfg names several files. Give each a group of its own.")
        yield from _file(path, outer)
        return
    if not (items and isinstance(items, list) and all(isinstance(x, dict) for x in items)):
        raise outer.fault("input_cfg is not a list of entries. Give each a type and its paths.")
    shares = _shares([item.get("weight") for item in items], outer)
    for number, (item, share) in enumerate(zip(items, shares, strict=True), 1):
        place = f"{outer.place}.{number}".lstrip(".")
        yield from _item(item, replace(outer, place=place, probability=outer.probability * share))


def _shares(weights: list[Any], entry: Entry) -> list[float]:
    """Without weights, NeMo draws from each entry equally often."""
    if all(weight is None for weight in weights):
        return [1 / len(weights)] * len(weights)
    if None in weights:
        raise entry.fault("some entries have a weight and others none. Give each a weight.")
    try:
        numbers = [float(weight) for weight in weights]  # PyYAML takes 1e-3 for text
    except (TypeError, ValueError, OverflowError):
        numbers = [math.nan]
    if not (min(numbers) >= 0 and 0 < sum(numbers) < math.inf):
        raise entry.fault(f"the weights cannot be {weights}. Give positive numbers.")
    return [number / sum(numbers) for number in numbers]


def _item(item: dict[Any, Any], outer: Entry) -> Iterator[Entry]:
    if not isinstance(kind := item.get("type"), str) or kind not in _PATH_KEYS:
        cause = "there is no type" if kind is None else f"asrkit does not read the type {kind}"
        raise outer.fault(f"{cause}. Give one of: {', '.join(_PATH_KEYS)}.")
    known = (*_COMMON_KEYS, *_PATH_KEYS[kind])
    for key, value in item.items():
        is_unset = value in (None, False, []) or (key, value) == ("duration_field", "duration")
        if key not in (*known, *_IGNORED_KEYS) and not is_unset:
            hint = did_you_mean(str(key), known)
            raise outer.fault(f"asrkit does not apply {key} to a {kind} entry. Remove it.{hint}")
    if not isinstance(tags := item.get("tags") or {}, dict):
        raise outer.fault("tags is not a mapping. Write it as {lang: en}.")
    names: Any = {x: str(item[x]) for x in ("text_field", "audio_field") if item.get(x)}
    # NeMo attaches a group's tags last, so they replace those of its entries.
    tags = {key: x for key, x in json_safe(tags).items() if x is not None} | outer.tags
    entry = replace(outer, tags=tags, options=replace(outer.options, **names))
    key = next((x for x in _PATH_KEYS[kind] if item.get(x) and x not in _TARS), None)
    if key is None:
        raise entry.fault(f"there is no {_PATH_KEYS[kind][0]}. Add it.")
    tars = next(filter(None, map(item.get, _TARS)), None)
    return _group(item[key], entry) if kind == "group" else _corpora(item[key], tars, key, entry)


def _corpora(given: Any, tars: Any, key: str, entry: Entry) -> Iterator[Entry]:
    """A path, a list of paths, or a list of [path] or of [path, weight]. Tars go in step."""
    items = [x if isinstance(x, list) else [x] for x in _as_list(given)]
    archives = _as_list(tars) if tars else [None] * len(items)
    if len(archives) != len(items) or not all(1 <= len(item) <= 2 for item in items):
        raise entry.fault(
            f"{key} is neither a path nor a list of paths, each with its own pattern of tars if "
            "it is tarred. Correct it."
        )
    archives = [x[0] if isinstance(x, list) and len(x) == 1 else x for x in archives]
    sources = [
        (_path(item[0], key, entry), None if own is None else _path(own, _TARS[0], entry))
        for item, own in zip(items, archives, strict=True)
    ]
    if all(len(item) == 1 for item in items):  # NeMo draws from these by size, as from one
        yield replace(entry, sources=tuple(sources))
        return
    shares = _shares([item[1] if len(item) == 2 else None for item in items], entry)
    for source, share in zip(sources, shares, strict=True):
        yield replace(entry, sources=(source,), probability=entry.probability * share)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _path(value: Any, key: str, entry: Entry) -> str:
    if not (isinstance(value, str) and value) or "\0" in value:
        raise entry.fault(f"{key} is not a path. Give a file, a folder or a pattern.")
    if "${" in value:
        raise entry.fault(f"{key} has an interpolation, {value}. Write the path out.")
    return value
