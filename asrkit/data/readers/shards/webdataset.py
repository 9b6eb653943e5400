"""WebDataset's and WeNet's shards: tar archives in which a sample's members share a key."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO

from asrkit.data.options import ReadOptions
from asrkit.data.readers import rows
from asrkit.data.readers.audio_files import has_audio_suffix
from asrkit.data.readers.lines import MAX_LINE_LENGTH, text_lines, warn_once
from asrkit.data.readers.tarred import MANIFEST, truncated
from asrkit.data.records import Items, Member, Problem, RowError, Utterance
from asrkit.data.storage.paths import as_path
from asrkit.data.storage.patterns import expand_from
from asrkit.data.storage.tar import is_tar, open_archive, whole_members
from asrkit.errors import UserError, first_line
from asrkit.urls import redacted

Sample = tuple[str, dict[str, Member]]  # its key, and its members by suffix

PIPE = "pipe:"
NO_PIPES = "asrkit does not run pipe: addresses. Give the shard's own path or URL, such as s3://..."
_KEY = re.compile(r"(?P<key>(.*/)?[^./]+)\.(?P<suffix>[^/]*)", re.DOTALL)
_HIDDEN = re.compile(r"__[^/]*__($|/)|(.*/)?\.")  # WebDataset's own members, and macOS's
_TEXT_SUFFIXES = ("txt", "text", "cls", "json")


def read_shard(path: str, options: ReadOptions) -> Items:
    archive = str(as_path(path).absolute())
    try:
        members, is_whole = whole_members(archive)
    except RowError as error:
        yield Problem(path, 0, None, str(error).replace(archive, "the file", 1))
        return
    samples = _samples(members, options)
    # If all are so, the fault is the shard's.
    if 0 < len(speech := [x for x in samples if _is_speech(x[1], options)]) < len(samples):
        first = next(key for key, own in samples if not _is_speech(own, options))
        warn_once(
            f"{redacted(path)}: passed over {len(samples) - len(speech):,} of its samples, such as "
            f"{first}, for having neither audio nor text."
        )
        samples = speech
    with open_archive(archive) as file:
        if is_whole:
            yield from _read_samples(path, file, samples, options)
            return
        # The last sample may have lost members, and any other that lacks one is no further fault.
        items = _items(path, file, samples[:-1], options)
        yield from (item for item in items if isinstance(item, Utterance))
    yield Problem(path, 0, None, str(truncated("the shard", members)))


def is_listed(line: str) -> bool:
    """Whether the line is one of a list of shards."""
    return line.startswith(PIPE) or is_tar(line)


def listed_shards(path: str, options: ReadOptions) -> list[str]:
    """Those of WeNet's `data.list`, which has a path or a URL on each line."""
    shards = []
    for line, written in text_lines(path):
        try:
            if written.startswith(PIPE):
                raise RowError(NO_PIPES)
            options.check_url(written, path)
        except RowError as error:
            raise UserError(f"{path}:{line}: {error}") from error
        shards += expand_from(written, path)
    return shards


def _read_samples(path: str, file: BinaryIO, samples: list[Sample], options: ReadOptions) -> Items:
    """A fault that every sample has is the set's, and is said once."""
    items = [*_items(path, file, samples, options)]
    problems = [item for item in items if isinstance(item, Problem)]
    if len(problems) == len(items) > 1:
        raise UserError(str(problems[0]))
    yield from items


def _items(path: str, file: BinaryIO, samples: list[Sample], options: ReadOptions) -> Items:
    archive = str(as_path(path).absolute())
    # The key is the id, and a .txt member comes before a transcript in the JSON.
    roles = {**rows.CLIP_NAMES, "text": ("txt", *rows.CLIP_NAMES["text"]), "id": ()}
    columns_of = rows.json_columns(replace(options, strict=False), roles)
    last_with = {key: line for line, (key, _) in enumerate(samples, 1)}
    for line, (key, members) in enumerate(samples, 1):
        try:
            if last_with[key] != line:  # a member is found again by its name
                raise RowError("the key is that of a later one too. Give each sample its own.")
            row = _row(file, members, options)
            audio = _audio(members, row, options)
            columns, values = columns_of(row), [*row.values()]
            if options.strict and "text" not in columns.places:
                raise _no_transcript(members, row)
            if options.strict:
                columns.require_text(values)
            utterance = columns.utterance(values, path, line, key)
            yield utterance._replace(audio=archive, member=audio, has_own_id=True)
        except RowError as error:
            yield Problem(path, line, key, f"in the sample {key}, {error}")


def _samples(members: list[Member], options: ReadOptions) -> list[Sample]:
    """A key ends at the first dot of the name. WeNet's, as `sp0.9-a`, ends at the last one."""
    names = {member[0] for member in members}
    stems = {name.rpartition(".")[0] for name in names if has_audio_suffix(name)}
    paired = {stem for stem in stems if f"{stem}.txt" in names or f"{stem}.json" in names}
    if "." in f"{options.audio_field}{options.text_field}":
        paired.clear()
    samples: list[Sample] = []
    latest: dict[str, dict[str, Member]] = {}  # `tar` need not store a key's members together
    for member in members:
        if _HIDDEN.match(member[0]) or not (found := _KEY.fullmatch(member[0])):
            continue
        key, _, suffix = member[0].rpartition(".")
        key, suffix = (key, suffix) if key in paired else (found["key"], found["suffix"])
        if key not in latest or suffix.lower() in latest[key]:
            latest[key] = {}
            samples.append((key, latest[key]))
        latest[key][suffix.lower()] = member
    return samples


def _is_speech(members: dict[str, Member], options: ReadOptions) -> bool:
    """Whether it has audio or text. One that has lost the other is a fault."""
    chosen = [x.lower().lstrip(".") for x in (options.audio_field, options.text_field) if x]
    return any(
        x in ("audio", *chosen) or x.endswith(_TEXT_SUFFIXES) or has_audio_suffix(f".{x}")
        for x in members
    )


def _row(file: BinaryIO, members: dict[str, Member], options: ReadOptions) -> dict[str, Any]:
    """The keys of its JSON, and its text members by suffix."""
    row: dict[str, Any] = {}
    chosen = (options.text_field or "").lower()
    for suffix, content in _texts(file, members, chosen):
        if suffix.endswith("json") and isinstance(content, dict):
            row = content | row
        else:
            row[suffix if suffix == chosen else suffix.removesuffix(".txt")] = content
    return row


def _texts(file: BinaryIO, members: dict[str, Member], chosen: str) -> Iterator[tuple[str, Any]]:
    for suffix, (name, start, size) in members.items():
        kind = suffix.rpartition(".")[2]
        if not (kind in _TEXT_SUFFIXES or suffix == chosen):
            continue
        if size > MAX_LINE_LENGTH:
            raise RowError(f"{name} has over {MAX_LINE_LENGTH:,} bytes. Shorten it.")
        content = os.pread(file.fileno(), size, start)
        try:
            text = content.decode(json.detect_encoding(content))
            yield suffix, json.loads(text, strict=False) if kind == "json" else text.strip()
        except (ValueError, RecursionError) as error:
            wanted = "UTF-8 text" if isinstance(error, UnicodeError) else "valid JSON"
            cause = f"{name} is not {wanted} ({first_line(error)})"
            raise RowError(f"{cause}. Write the shard again.") from error


def _audio(members: dict[str, Member], row: dict[str, Any], options: ReadOptions) -> Member:
    if chosen := options.audio_field:
        if named := [member for member in members.values() if member[0] == row.get(chosen)]:
            return named[0]
        return [*members.values()][rows.named_column([*members], "audio", chosen.lstrip("."))]
    found = [x for x in members if x == "audio" or has_audio_suffix(f".{x}")]
    if len(found) == 1:
        return members[found[0]]
    cause = "several members are audio" if found else "no member is audio"
    raise RowError(
        f"{cause} (the suffixes are: {', '.join(members)}). Give the audio's suffix as "
        "data.audio_field, or write the shard again."
    )


def _no_transcript(members: dict[str, Member], row: dict[str, Any]) -> RowError:
    keys = f"; the keys are: {', '.join(row)}" if row else ""
    return RowError(
        f"there is no transcript (the suffixes are: {', '.join(members)}{keys}). Give its key or "
        f"suffix as data.text_field. For a NeMo set, put its {MANIFEST}.json beside the shards; "
        "for a Shar set, give the folder."
    )
