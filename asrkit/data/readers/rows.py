"""The row model that tables, JSON rows, Parquet and WebDataset share.

A row is values under names. Each name plays a role, such as the audio or the text, or is a field.
"""

import math
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields
from asrkit.data.readers.locate import AudioLocator
from asrkit.data.records import UNKNOWN_DURATION, RowError, Utterance
from asrkit.data.storage.paths import AnyPath
from asrkit.errors import did_you_mean
from asrkit.text.prompts.fields import PROMPTING
from asrkit.urls import redacted

Names = Mapping[str, Sequence[str]]
Span = tuple[float | None, float | None]  # start and duration, in seconds

# Each role's names, without case, spaces or punctuation. A later group counts only where no
# column has a name from an earlier one.
TABLE_NAMES: Names = {
    "audio": (
        "audiofilepath audiopath audiofile audio wav wavpath wavfile wavfilename",
        "path filepath",
        "file filename",
    ),
    "text": (
        "text sentence transcript transcription wrd words",
        "normalizedtext normalisedtext tgttext",
    ),
    "id": ("id uttid utteranceid segmentid",),
    "speaker": ("speaker speakerid spkid spk", "clientid"),
    "duration": ("duration",),
    "start": ("start begin onset offset",),
    "end": ("end stop",),
    "channel": ("channel",),
}
# For the forms that programs write, whose columns are hard to rename: two labels are no fault.
NAMES: Names = {
    **TABLE_NAMES,
    "text": (*TABLE_NAMES["text"], "txt"),
    "id": ("uttid", "utteranceid", "id", "segmentid", "key"),
    "speaker": ("speaker", "speakerid", "spkid", "spk", "clientid"),
    "duration": ("duration", "audioduration"),
}
# Of a row that holds its audio. Its start, end and channel tell where that was cut from.
CLIP_NAMES: Names = {role: NAMES[role] for role in ("text", "id", "speaker", "duration")}

# These are known by the same spellings as the roles, or Target_Lang would be ignored in silence.
# A column called Task, Emotion or Timestamp may mean anything, so it keeps its name.
_PROMPT_FIELDS = {
    name.replace("_", ""): name
    for name in (*PROMPTING, "taskname", "itn", "diarize", "decodercontext", "lang", "language")
}

TIMES = ("start", "end", "duration")
# A time's name may go on with "time", and with a unit.
_TIME_NAME = re.compile(
    r"(?P<name>(audio)?duration|start|begin|onset|offset|end|stop)(time)?(in)?"
    r"((?P<thousandths>ms|msec|milliseconds)|s|sec|secs|seconds)?"
)
_LIKE_A_BOUND = re.compile(r"(?<![a-z])(start|begin|onset|end|stop)(?![a-z])")
_SAME_TIME = 0.02  # seconds
_SAMPLE_RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000)
_DATA_ROOT = re.compile(r"(\$?\{data_(root|folder)\}|\$data_(root|folder))/+")  # SpeechBrain's


@dataclass(frozen=True)
class Columns:
    names: Sequence[str]
    places: dict[str, int]  # by role
    decimal_comma: bool = False
    long_texts: bool = False

    def by_role(self, values: Sequence[Any]) -> dict[str, Any]:
        """Without the empty ones."""
        given = ((role, values[n]) for role, n in self.places.items() if n < len(values))
        return {role: value for role, value in given if value is not None and value != ""}

    def id_of(self, values: Sequence[Any]) -> str | None:
        row = self.by_role(values)
        name = row.get("id", row.get("audio"))
        return None if name is None else redacted(str(name))

    def utterance(self, values: Sequence[Any], file: str, line: int, name: str) -> Utterance:
        """The row, whose `audio` the reader has yet to give. `name` stands in for an id."""
        row = self.by_role(values)
        start, duration = self._span(row)
        own_id = fields.label(row.get("id"), "id")
        others = ((key, values[n]) for n, key in self._others if n < len(values))
        return Utterance(
            id=own_id or redacted(name),
            audio="",
            file=file,
            line=line,
            text=fields.transcript(row, strict=False, is_long=self.long_texts),
            speaker=fields.label(row.get("speaker"), "speaker"),
            offset=start or 0.0,
            duration=UNKNOWN_DURATION if duration is None else duration,
            to_end=start is None or duration is None,
            channels=_channels(row.get("channel")),
            has_own_id=own_id is not None,
            fields={key: x for key, x in others if x is not None and x != ""} or None,
        )

    def require_text(self, values: Sequence[Any]) -> None:
        """Where a value can be null, an empty transcript is not a missing one."""
        if values[place := self.places["text"]] is None:
            raise RowError(f'"{self.names[place]}" is null. Give it a value or remove the row.')

    @cached_property
    def _others(self) -> list[tuple[int, str]]:
        others = [(n, x) for n, x in enumerate(self.names) if x and n not in self.places.values()]
        return [(n, _PROMPT_FIELDS.get(_bare(x), x)) for n, x in others]

    def _span(self, row: dict[str, Any]) -> Span:
        def seconds(role: str) -> float:
            value = fields.seconds(row[role], role, decimal_comma=self.decimal_comma)
            return value / 1000 if _is_in_thousandths(self.names[self.places[role]]) else value

        return span(*(seconds(role) if role in row else None for role in TIMES))


def span(start: float | None, end: float | None, duration: float | None) -> Span:
    if end is None:
        return start, duration
    start = start or 0.0
    if end < start:
        raise RowError(f"the row ends at {end:g}, before its start at {start:g}. Correct them.")
    if duration is None or abs(end - start - duration) < _SAME_TIME:
        return start, round(end - start, 9)
    for rate in _SAMPLE_RATES:  # SpeechBrain counts start and stop in samples
        if abs((end - start) / rate - duration) < min(_SAME_TIME, duration / 100):
            return start / rate, (end - start) / rate
    raise RowError(
        f"from {start:g} to {end:g} is not the row's duration, {duration:g} s. "
        "Give all three in seconds."
    )


def assign_columns(
    names: Sequence[str], options: ReadOptions, roles: Names, unfit: Collection[str] = ()
) -> Columns:
    """Give each of `roles` its column. Those in `unfit`, such as lists, can only be fields."""
    if options.whole_files:
        roles = {role: x for role, x in roles.items() if role == "audio" or role in CLIP_NAMES}
    places: dict[str, int] = {}
    chosen = {"audio": options.audio_field, "text": options.text_field}
    for role in roles:
        if name := chosen.get(role):
            places[role] = named_column(names, role, name)
    free = ["" if x in unfit or n in places.values() else x for n, x in enumerate(names)]
    for role in (role for role in roles if role not in places):
        if len(found := columns_for(free, role, roles)) > 1:
            rivals = " and ".join(repr(names[n]) for n in found)
            choose = f", or choose one with data.{role}_field" if role in chosen else ""
            raise RowError(
                f"the columns {rivals} could each be the {role}. Rename all but one{choose}."
            )
        if found:
            places[role] = found[0]
    if "start" in roles and "start" not in places:
        _refuse_stray_bounds([x for n, x in enumerate(free) if n not in places.values()], places)
    for role, what in (("audio", "audio"), ("text", "transcripts")):
        if role in roles and role not in places and (role == "audio" or options.strict):
            raise no_column(role, what, names)
    return Columns(names, places, long_texts=options.long_texts)


def no_column(role: str, what: str, names: Iterable[str]) -> RowError:
    return RowError(
        f"no column holds {what} (the columns are: {_listed(names)}). Name that column {role}, or "
        f"give its name as data.{role}_field."
    )


def named_column(names: Sequence[str], role: str, name: str) -> int:
    """The one that `data.audio_field` or `data.text_field` names."""
    if name in names:
        return names.index(name)
    if len(alike := [n for n, x in enumerate(names) if x.lower() == name.lower()]) == 1:
        return alike[0]
    raise RowError(
        f"data.{role}_field={name} names no key or column (there are: {_listed(names)}). "
        f"Correct it.{did_you_mean(name, names)}"
    )


def columns_for(names: Iterable[str], role: str, roles: Names = NAMES) -> list[int]:
    bare = [*map(_role_name, names)]
    matches = ([n for n, name in enumerate(bare) if name in g.split()] for g in roles[role])
    return next(filter(None, matches), [])


def bounds_among(names: Iterable[str]) -> list[str]:
    """Those that may tell where a part of the audio starts or ends."""
    roles = f"{NAMES['start'][0]} {NAMES['end'][0]}".split()
    return [x for x in names if _role_name(x) in roles or _LIKE_A_BOUND.search(x.lower())]


def json_columns(options: ReadOptions, roles: Names) -> Callable[[dict[str, Any]], Columns]:
    """What gives the columns of a JSON object. Rows need not all have the same keys."""

    @lru_cache(256)
    def assign(names: tuple[str, ...], kinds: tuple[type, ...]) -> Columns:
        odd = {names[n] for n, kind in enumerate(kinds) if kind in (list, dict, bool)}
        # The audio may be an object, and the channels a list.
        odd -= {names[n] for role in ("audio", "channel") for n in columns_for(names, role)}
        # Merged manifests have every key, most of them null. A null yields only to an equal name.
        null = {names[n] for n, kind in enumerate(kinds) if kind is type(None)}
        plain = ["" if name in odd else name for name in names]
        for role in ("audio", "text", "start"):
            if (best := {names[n] for n in columns_for(plain, role)}) <= null:
                null -= set(sorted(best)[:1])
        return assign_columns(names, options, roles, odd | null)

    return lambda row: assign(tuple(row), tuple(map(type, row.values())))


def audio_locator(
    list_paths: Callable[[], Iterable[object]], *folders: AnyPath, strict: bool
) -> Callable[[str], str]:
    """An `AudioLocator` that takes a path under SpeechBrain's `{data_root}` as a relative one."""

    def relative(path: Any) -> Any:
        root = _DATA_ROOT.match(path) if isinstance(path, str) else None
        return path[root.end() :] if root else path

    find = AudioLocator(lambda: map(relative, list_paths()), *folders, strict=strict)

    def locate(written: str) -> str:
        if not (root := _DATA_ROOT.match(written)):
            return find(written)
        try:
            return find(relative(written))
        except RowError as error:
            raise RowError(
                f"there is no audio file at {written}, with {root[1]} as {find.base}. Put the "
                f"manifest in the folder that {root[1]} stands for, or run asrkit from there."
            ) from error

    return locate


def json_safe(value: Any) -> Any:
    """As a field can hold it. Dates and decimals become text."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(key): json_safe(item) for key, item in value.items()}
    return [*map(json_safe, value)] if isinstance(value, list | tuple) else str(value)


def _refuse_stray_bounds(others: list[str], places: dict[str, int]) -> None:
    if bounds := [name for name in others if _LIKE_A_BOUND.search(name.lower())]:
        raise RowError(
            f"the column {bounds[0]!r} may bound a part of the audio. If so, give the columns "
            "start and end in seconds; if not, rename it."
        )
    if "end" in places:
        raise RowError("there is an end column but no start. Name the start's column start.")


def _channels(value: object) -> tuple[int, ...] | None:
    return None if value in (None, "average") else fields.channel_numbers(value, "channel")


def _listed(names: Iterable[str]) -> str:
    return textwrap.shorten(", ".join(filter(None, names)), 400, placeholder=" ...") or "none"


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


@lru_cache(1024)
def _role_name(name: str) -> str:
    return time["name"] if (time := _TIME_NAME.fullmatch(_bare(name))) else _bare(name)


@lru_cache(1024)
def _is_in_thousandths(name: str) -> bool:
    return bool((time := _TIME_NAME.fullmatch(_bare(name))) and time["thousandths"])
