"""lhotse cut manifests, as one utterance a supervision.

Rows are read as plain JSON. lhotse's own objects would run any command and fetch any URL that a
manifest names, and would pad or trim audio to fit a wrong duration.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields
from asrkit.data.readers.json_rows import Json, Row, read_json_rows
from asrkit.data.readers.lines import parse_rows, row_values
from asrkit.data.readers.locate import AudioLocator
from asrkit.data.records import Items, Member, Problem, RowError, Utterance
from asrkit.data.storage.tar import list_members, missing_member

_PLAIN_CUTS = ("MonoCut", "MultiCut", "Cut")
_SAME_TIME = 1e-3  # seconds
_SUPERVISIONS_CACHED = 100_000
_SHAR_CUTS = re.compile(r"cuts(\.\d+)?\.jsonl")
# From a source, and the id of its cut, to the fields of an utterance that say where its audio is.
Locate = Callable[[Json, str], Json]


def read_cuts(path: str, options: ReadOptions) -> Items:
    return read_cut_rows(path, read_json_rows(path), "", options)


def read_cut_rows(
    path: str, cuts: Iterable[Row | Problem], recordings_file: str, options: ReadOptions
) -> Items:
    """`recordings_file` lists the audio files, if `path` does not."""
    list_paths = functools.partial(_audio_paths, recordings_file or path)
    locate = _source_locator(
        path, AudioLocator(list_paths, Path(path).parent, strict=options.strict)
    )
    # Cuts that overlap repeat a supervision. A bounded memory finds all but the farthest apart.
    recent: dict[tuple[object, ...], object] = {}  # by utterance, the id of its first cut

    def parse_cut(line: int, cut: Json) -> Items:
        rows = [(line, supervision) for supervision in _supervisions(cut, options)]
        return parse_rows(path, rows, functools.partial(parse_supervision, cut), id_of)

    def parse_supervision(cut: Json, line: int, supervision: Json) -> Items:
        nonlocal recent
        utterance = _utterance(cut, supervision, path, line, locate, options)
        same = utterance._replace(line=0, offset=round(utterance.offset, 3), fields=None)
        if recent.setdefault(same, cut.get("id")) == cut.get("id"):
            yield utterance
        if len(recent) > _SUPERVISIONS_CACHED:
            recent = dict(islice(recent.items(), _SUPERVISIONS_CACHED // 2, None))

    return parse_rows(path, cuts, parse_cut, id_of)


def _supervisions(cut: Json, options: ReadOptions) -> list[Json]:
    kind = cut.get("type", "MonoCut")
    if kind not in _PLAIN_CUTS:
        raise RowError(
            f"a {kind} is not a stretch of one recording. Use the cuts from before padding or "
            "mixing, or write their audio out with CutSet.save_audios."
        )
    if not isinstance(cut.get("recording"), dict):
        raise RowError("the cut has no recording. Use cuts with audio, not features alone.")
    supervisions = _objects(cut, "supervisions")
    if not supervisions and options.strict:
        raise RowError("the cut has no supervision, so no transcript. Add one or remove the cut.")
    return supervisions or [{"id": cut.get("id"), "duration": cut.get("duration")}]


def _utterance(
    cut: Json, supervision: Json, path: str, line: int, locate: Locate, options: ReadOptions
) -> Utterance:
    recording = cut["recording"]
    start, duration = _span(supervision)
    offset = round(_span(cut)[0] + start, 9)
    if offset < -_SAME_TIME:
        raise RowError(f"the supervision starts {-offset:g} s before its recording. Correct it.")
    full_duration = fields.seconds(fields.required(recording, "duration"), "duration")
    source, channels = _source(recording, _channels(cut, supervision))
    place = locate(source, str(cut.get("id")))
    return Utterance(
        id=fields.label(supervision.get("id", cut.get("id")), "id") or place["audio"],
        file=path,
        line=line,
        text=fields.transcript(supervision, strict=options.strict),
        speaker=fields.label(supervision.get("speaker"), "speaker"),
        offset=max(offset, 0.0),
        duration=duration,
        to_end=offset <= 0 and abs(duration - full_duration) < _SAME_TIME,
        channels=channels,
        speed=_speed(recording),
        fields=fields.lhotse_fields(supervision) | fields.lhotse_fields(cut) or None,
        **place,
    )


def _span(item: Json) -> tuple[float, float]:
    """Start and duration. A supervision's start counts from its cut's, and may be negative."""
    start = fields.seconds(item.get("start", 0.0), "start", minimum=-math.inf)
    return start, fields.seconds(fields.required(item, "duration"), "duration")


def _channels(cut: Json, supervision: Json) -> tuple[int, ...]:
    of_cut = fields.channel_numbers(cut.get("channel", 0), "channel")
    spoken = fields.channel_numbers(supervision.get("channel", list(of_cut)), "channel")
    # A supervision left at its default, channel 0, means the channels of its cut.
    return tuple(channel for channel in spoken if channel in of_cut) or of_cut


def _source(recording: Json, channels: tuple[int, ...]) -> tuple[Json, tuple[int, ...]]:
    """The source that holds the recording's `channels`, and their positions in it."""
    for source in _objects(recording, "sources"):
        held = fields.channel_numbers(fields.required(source, "channels"), "channels")
        if set(channels) <= set(held):
            return source, tuple(held.index(channel) for channel in channels)
    raise RowError(
        f"no one file of the recording holds channels {list(channels)}. "
        "Choose a channel that it has, or write the audio out with CutSet.save_audios."
    )


def _audio_paths(path: str) -> Iterator[object]:
    """The audio sources in a manifest of cuts or of recordings."""
    for row in row_values(read_json_rows(path)):
        with suppress(KeyError, TypeError):  # the reader reports a malformed row
            yield from (source["source"] for source in row.get("recording", row)["sources"])


def _source_locator(path: str, find_file: AudioLocator) -> Locate:
    manifest = Path(path)
    shard = _SHAR_CUTS.match(manifest.name)
    archive = str(manifest.absolute().with_name(f"recording{(shard and shard[1]) or ''}.tar"))

    @functools.cache
    def shar_audio() -> dict[str, Member]:
        """By cut id. Each cut's audio is followed by its metadata."""
        parts = ((*name.rpartition("."), m) for name, m in list_members(archive).items())
        return {cut: m for cut, _, kind, m in parts if kind not in ("json", "nodata", "nometa")}

    def locate(source: Json, cut_id: str) -> Json:
        kind = fields.required(source, "type")
        if kind == "shar":
            if cut_id not in shar_audio():
                raise missing_member(cut_id, archive)
            return {"audio": archive, "member": shar_audio()[cut_id]}
        if kind not in ("file", "command"):
            raise RowError(
                f'the audio source is of type "{kind}", which asrkit does not read or fetch. '
                "Write the audio out with CutSet.save_audios."
            )
        written = fields.string(fields.required(source, "source"), "source")
        if kind == "command":
            return {"audio": written, "is_command": True}
        return {"audio": find_file(written)}

    return locate


def _speed(recording: Json) -> float:
    speed = 1.0
    for transform in _objects(recording, "transforms"):
        name, options = transform.get("name"), transform.get("kwargs")
        if name == "Speed" and isinstance(options, dict):
            speed *= fields.speed(options.get("factor"))
        elif name != "Resample":  # all audio is resampled to the model's rate anyway
            raise RowError(
                f"the recording has a {name} transform, which asrkit does not apply. "
                "Use the cuts from before it, or write the audio out with CutSet.save_audios."
            )
    return speed


def _objects(parent: Json, key: str) -> list[Json]:
    items = parent.get(key) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise fields.invalid(key, items, "a list of objects")
    return items


def id_of(item: Json) -> str | None:
    return str(item["id"]) if "id" in item else None
