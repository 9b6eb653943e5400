"""NeMo manifests: one JSON object a line, with `audio_filepath` and `text`."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields
from asrkit.data.readers.json_rows import Json, Row, read_json_rows
from asrkit.data.readers.lines import parse_rows, row_values
from asrkit.data.readers.locate import AudioLocator
from asrkit.data.readers.rows import columns_for, named_column
from asrkit.data.records import UNKNOWN_DURATION, Items, Member, Problem, Skipped, Utterance
from asrkit.data.storage.paths import as_path
from asrkit.data.storage.tar import ARCHIVES_CACHED, list_members, missing_member
from asrkit.urls import redacted

# Maps the path as written, and its row, to the file and any tar member. None skips the row.
Locate = Callable[[str, Json], tuple[str, Member | None] | None]

OWN_KEY = "asrkit"  # holds what NeMo's keys cannot express: a tar member, a command or a speed
PLAIN_KEYS = {"audio_filepath", "duration", "text"}  # all that most manifests have
# Any other key goes to `Utterance.fields`.
RESERVED_KEYS = {
    *(*PLAIN_KEYS, OWN_KEY, "id", "offset", "shard_id"),
    *("channel", "channel_selector", "speaker", "speaker_id"),
}


def read_nemo(path: str, options: ReadOptions) -> Items:
    return read_nemo_rows(path, read_json_rows(path), nemo_locator(path, options), options)


def nemo_locator(path: str, options: ReadOptions) -> AudioLocator:
    list_paths = partial(_audio_paths, path, options)
    return AudioLocator(list_paths, as_path(path).parent, strict=options.strict)


def read_nemo_rows(
    path: str, rows: Iterable[Row | Problem], find: AudioLocator, options: ReadOptions
) -> Items:
    members_of = lru_cache(ARCHIVES_CACHED)(list_members)

    def locate(written: str, row: Json) -> tuple[str, Member | None]:
        if OWN_KEY not in row:
            return find(written), None
        own = _own_part(row)
        audio = written if own.get("command") is True else find(written)
        if "member" not in own:
            return audio, None
        if (name := fields.string(own["member"], "member")) not in members_of(audio):
            raise missing_member(name, audio)
        return audio, members_of(audio)[name]

    return read_rows(path, rows, locate, options)


def read_rows(
    path: str, rows: Iterable[Row | Problem], locate: Locate, options: ReadOptions
) -> Items:
    is_renamed = bool(options.text_field or options.audio_field)

    def parse(line: int, original: Json) -> Items:
        is_plain = original.keys() == PLAIN_KEYS and type(original["duration"]) is float
        row, others = original, None
        if is_renamed or not is_plain:
            if options.strict and Skipped.is_marked(original):  # first, since it may be faulty
                yield Skipped(path, line, None, Skipped.KEY)
                return
            is_plain, (row, others) = False, _split_row(original, options)
        written = fields.string(fields.required(row, "audio_filepath"), "audio_filepath")
        own_id = None if is_plain else fields.label(row.get("id"), "id")
        text = fields.transcript(row, strict=options.strict)
        if is_plain:  # `_details` would give the same, and double the time that a row takes
            details: Json = {"duration": fields.seconds(row["duration"], "duration")}
        else:
            details = _details(row, others)
        if place := locate(written, row):
            start = own_id or redacted(written), place[0], path, line, text
            yield Utterance(*start, member=place[1], has_own_id=bool(own_id), **details)

    return parse_rows(path, rows, parse, _id_of)


def _id_of(row: Json) -> str | None:
    name, key = _first_given(lower_keys(row), "id", "audio_filepath")
    return redacted(str(name)) if key else None


def _split_row(original: Json, options: ReadOptions) -> tuple[Json, Json | None]:
    """The row under NeMo's own keys, and its fields. The transcript may have a table's name."""
    row = lower_keys(original)
    others = {} if original.keys() <= RESERVED_KEYS else _unreserved(original)
    keys = {}
    if options.audio_field:
        keys["audio_filepath"] = [*original][
            named_column([*original], "audio", options.audio_field)
        ]
    if options.text_field:
        keys["text"] = [*original][named_column([*original], "text", options.text_field)]
    elif "text" not in row:
        names = [key for key, value in others.items() if isinstance(value, str)]
        if len(found := columns_for(names, "text")) == 1:
            keys["text"] = names[found[0]]
    for role, key in keys.items():
        if key.lower() != role and row.get(role) is not None:
            others[role] = row[role]
        others.pop(key, None)
        row = row | {role: original[key]}
    return row, others or None


def _details(row: Json, others: Json | None) -> Json:
    """The optional fields of an `Utterance`."""
    offset, duration = _optional_seconds(row, "offset"), _optional_seconds(row, "duration")
    own, (channel, key) = _own_part(row), _first_given(row, "channel_selector", "channel")
    return {
        "speaker": fields.label(*_first_given(row, "speaker", "speaker_id")),
        "offset": offset or 0.0,
        "duration": UNKNOWN_DURATION if duration is None else duration,
        # Without an offset the transcript is of the whole file, whatever the duration says.
        "to_end": offset is None or duration is None,
        "channels": None if channel in (None, "average") else fields.channel_numbers(channel, key),
        "speed": fields.speed(own["speed"]) if "speed" in own else 1.0,
        "is_command": own.get("command") is True,
        "fields": others,
    }


def manifest_line(utterance: Utterance) -> bytes:
    """A row that reads back as the same utterance, from any folder."""
    whole = utterance.to_end and not utterance.offset
    own = {
        "member": utterance.member and utterance.member[0],
        "command": utterance.is_command or None,
        "speed": None if utterance.speed == 1 else utterance.speed,
    }
    row = {
        "id": utterance.unique_id if utterance.has_own_id else None,
        "audio_filepath": utterance.audio,
        "offset": None if whole else utterance.offset,
        "duration": round(utterance.duration, 6),
        "text": utterance.text,
        "speaker": utterance.speaker,
        "channel_selector": utterance.channels,
        **_unreserved(utterance.fields or {}),
        OWN_KEY: {key: value for key, value in own.items() if value} or None,
    }
    line = json.dumps({k: v for k, v in row.items() if v is not None}, ensure_ascii=False)
    return f"{line}\n".encode(errors="backslashreplace")


def lower_keys(row: Json) -> Json:
    """A key already in lower case wins over its other spellings."""
    if all(map(str.islower, row)):
        return row
    return {key.strip().lower(): value for key, value in row.items()} | row


def _audio_paths(path: str, options: ReadOptions) -> Iterator[object]:
    key = (options.audio_field or "audio_filepath").lower()
    return (lower_keys(row).get(key) for row in row_values(read_json_rows(path)))


def _unreserved(row: Json) -> Json:
    given = (key for key in row if row[key] is not None)
    return {key: row[key] for key in given if key.strip().lower() not in RESERVED_KEYS}


def _own_part(row: Json) -> Json:
    own = row.get(OWN_KEY, {})
    if not isinstance(own, dict):
        raise fields.invalid(OWN_KEY, own, "`asrkit check --write-good` did")
    return own


def _first_given(row: Json, *keys: str) -> tuple[Any, str]:
    """The first value given, and its key. Merged manifests have every key, most of them null."""
    for key in keys:
        if row.get(key) not in (None, ""):
            return row[key], key
    return None, ""


def _optional_seconds(row: Json, key: str) -> float | None:
    value = row.get(key)
    return None if value is None or value == "" else fields.seconds(value, key)
