"""NeMo manifests: one JSON object a line, with `audio_filepath` and `text`."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from more_itertools import all_unique

from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields
from asrkit.data.readers.json_rows import Json, Row, read_json_rows
from asrkit.data.readers.lhotse.composed import check_cut
from asrkit.data.readers.lhotse.features import check_features
from asrkit.data.readers.lines import parse_rows, read_problem, row_values, warn_once
from asrkit.data.readers.locate import AudioLocator
from asrkit.data.readers.rows import bounds_among, columns_for, named_column
from asrkit.data.records import (
    UNKNOWN_DURATION,
    Cell,
    Items,
    Member,
    Problem,
    RowError,
    Skipped,
    Utterance,
)
from asrkit.data.storage.parquet import cells_of, open_parquet
from asrkit.data.storage.paths import as_path
from asrkit.data.storage.tar import ARCHIVES_CACHED, list_members, missing_member, unlisted_member
from asrkit.urls import redacted, without_user

# Maps the path as written, and its row, to the file and any tar member. None skips the row.
Locate = Callable[[str, Json], tuple[str, Member | None] | None]

OWN_KEY = "asrkit"  # holds what NeMo's keys cannot express, such as a tar member or a command
PLAIN_KEYS = {"audio_filepath", "duration", "text"}  # all that most manifests have
# Any other key goes to `Utterance.fields`.
RESERVED_KEYS = {
    *(*PLAIN_KEYS, OWN_KEY, "id", "offset", "shard_id"),
    *("channel", "channel_selector", "speaker", "speaker_id"),
}
_ROWS_TO_COMPARE = 10_000
_AS_WRITTEN = "`asrkit check --write-good` did"


def read_nemo(path: str, options: ReadOptions) -> Items:
    return read_nemo_rows(path, read_json_rows(path), nemo_locator(path, options), options)


def nemo_locator(path: str, options: ReadOptions) -> AudioLocator:
    list_paths = partial(_audio_paths, path, options)
    return AudioLocator(list_paths, as_path(path).parent, strict=options.strict)


def warn_of_unread_times(path: str, first_rows: list[Json], options: ReadOptions) -> None:
    """Where each row has a file of its own, they only tell where that was cut from."""
    whole = (row for row in map(lower_keys, first_rows) if row.get("offset") is None)
    bounds = bounds_among({key: None for row in whole for key in _unreserved(row)})
    if bounds and not all_unique(map(str, islice(_audio_paths(path, options), _ROWS_TO_COMPARE))):
        warn_once(
            f"{redacted(path)}: rows share an audio file, and each is read as all of it, since "
            f"{bounds[0]!r} is no key of a NeMo manifest. For parts, give offset and duration."
        )


def read_nemo_rows(
    path: str, rows: Iterable[Row | Problem], find: AudioLocator, options: ReadOptions
) -> Items:
    members_of = lru_cache(ARCHIVES_CACHED)(list_members)

    def locate(written: str, row: Json) -> tuple[str, Member | None]:
        if OWN_KEY not in row:
            return find(written), None
        own = _own_part(row)
        is_held = own.keys() & {"cut", "features"} and not written.startswith("/")  # as its bytes
        audio = written if own.get("command") is True or is_held else find(written)
        if "member" not in own:
            return audio, None
        if member := unlisted_member(audio, name := fields.string(own["member"], "member")):
            return audio, member
        if name not in members_of(audio):
            raise missing_member(name, audio)
        return audio, members_of(audio)[name]

    return read_rows(path, rows, locate, options)


def read_rows(
    path: str, rows: Iterable[Row | Problem], locate: Locate, options: ReadOptions
) -> Items:
    is_renamed = bool(options.text_field or options.audio_field)
    cells_in = lru_cache(ARCHIVES_CACHED)(_cells_in)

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
        text = fields.transcript(row, strict=options.strict, is_long=options.long_texts)
        if is_plain:  # `_details` would give the same, and double the time that a row takes
            details: Json = {"duration": fields.seconds(row["duration"], "duration")}
        else:
            details = _details(row, others)
        if place := locate(written, row):
            start = own_id or redacted(written), place[0], path, line, text
            utterance = Utterance(*start, member=place[1], has_own_id=bool(own_id), **details)
            is_own = not is_plain and OWN_KEY in row and not options.text_only
            yield _restored(utterance, row[OWN_KEY], cells_in, options) if is_own else utterance

    return parse_rows(path, rows, parse, _id_of)


def _id_of(row: Json) -> str | None:
    name, key = _first_given(lower_keys(row), "id", "audio_filepath")
    return redacted(str(name)) if key else None


def _split_row(original: Json, options: ReadOptions) -> tuple[Json, Json | None]:
    """The row under NeMo's own keys, and its fields. The transcript may have a table's name."""
    row = lower_keys(original)
    others = {} if original.keys() <= RESERVED_KEYS else _unreserved(original)
    keys, names = {}, [*original]
    if options.audio_field:
        keys["audio_filepath"] = names[named_column(names, "audio", options.audio_field)]
    if options.text_field:
        keys["text"] = names[named_column(names, "text", options.text_field)]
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


def _restored(
    utterance: Utterance, own: Json, cells_in: Callable[..., list[Cell]], options: ReadOptions
) -> Utterance:
    """With the rest of what `manifest_line` wrote under `OWN_KEY`, which anyone may have edited."""
    changes: Json = {}
    for key, check in (("cut", check_cut), ("features", check_features), ("fields", None)):
        if key in own and not isinstance(own[key], dict):
            raise fields.invalid(key, own[key], _AS_WRITTEN)
        if key in own and check:
            check(own[key], utterance.file, options)
            changes[key] = json.dumps(own[key])
    if "features" in own and not options.features:
        raise RowError(f"the row has stored features and no audio. {fields.USE_FEATURES}")
    if "fields" in own:
        changes["fields"] = (utterance.fields or {}) | own["fields"]
    if "name" in own and not utterance.has_own_id:
        changes["id"] = fields.string(own["name"], "name")
    if "cell" in own:
        if not (isinstance(own["cell"], list) and [*map(type, own["cell"])] == [str, int, int]):
            raise fields.invalid("cell", own["cell"], _AS_WRITTEN)
        column, group, row = own["cell"]
        options.check_url(utterance.audio, utterance.file)
        if row not in range(len(cells := cells_in(utterance.audio, column, group))):
            raise RowError(f"{utterance.audio} has changed, and lacks this row. Check it again.")
        changes["cell"] = cells[row]
    return utterance._replace(**changes)


def _cells_in(path: str, column: str, group: int) -> list[Cell]:
    try:
        with open_parquet(path) as file:
            return cells_of(file, column, group) if group in range(file.num_row_groups) else []
    except OSError as error:
        raise RowError(str(read_problem(path, 0, error))) from error


def manifest_line(utterance: Utterance) -> bytes:
    """A row that reads back as the same utterance, from any folder."""
    whole, others = utterance.to_end and not utterance.offset, utterance.fields or {}
    own = {
        "member": utterance.member and utterance.member[0],
        "command": utterance.is_command or None,
        "speed": None if utterance.speed == 1 else utterance.speed,
        "cell": utterance.cell and utterance.cell[:3],
        "name": utterance.id if utterance.cell and not utterance.has_own_id else None,
        "cut": utterance.cut and json.loads(utterance.cut),
        "features": utterance.features and json.loads(utterance.features),
        # Beside NeMo's keys, a field named id or offset would change what the row means.
        "fields": {key: x for key, x in others.items() if key.strip().lower() in RESERVED_KEYS},
    }
    row = {
        "id": utterance.unique_id if utterance.has_own_id else None,
        "audio_filepath": utterance.direct_audio,
        "offset": None if whole else utterance.offset,
        "duration": round(utterance.duration, 6),
        "text": utterance.text,
        "speaker": utterance.speaker,
        "channel_selector": utterance.channels,
        **_unreserved(others),
        OWN_KEY: {key: value for key, value in own.items() if value} or None,
    }
    given = {key: value for key, value in row.items() if value is not None}
    if "://" in (line := json.dumps(given, ensure_ascii=False)):
        line = json.dumps(_without_users(given) | {"text": utterance.text}, ensure_ascii=False)
    return f"{line}\n".encode(errors="backslashreplace")


def _without_users(value: Any) -> Any:
    """A signed URL keeps its query, since it could not be read back without it."""
    if isinstance(value, dict):
        return {key: _without_users(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_without_users, value)]
    return without_user(value) if isinstance(value, str) else value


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
        raise fields.invalid(OWN_KEY, own, _AS_WRITTEN)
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
