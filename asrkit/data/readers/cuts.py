"""lhotse cut manifests, as one utterance a supervision.

Rows are read as plain JSON. lhotse's own objects would run any command and fetch any URL that a
manifest names, and would pad or trim audio to fit a wrong duration.
"""

import functools
import json
import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields
from asrkit.data.readers.json_rows import Json, Row, read_json_rows
from asrkit.data.readers.lhotse.composed import check_cut, objects_with
from asrkit.data.readers.lhotse.features import FeatureLocator, check_features
from asrkit.data.readers.lhotse.shar import SharArchive, ShardFault
from asrkit.data.readers.lhotse.yaml_rows import YAML_SUFFIXES, read_yaml_rows
from asrkit.data.readers.lines import parse_rows, row_values
from asrkit.data.readers.locate import AudioLocator
from asrkit.data.records import Items, Problem, RowError, Utterance
from asrkit.data.storage.paths import as_path
from asrkit.data.stored_features import SECONDS_MISSING

__all__ = ["check_cut", "check_features", "id_of", "read_cut_rows", "read_cuts", "read_rows"]

_PLAIN_CUTS = ("MonoCut", "MultiCut", "Cut")
_SAME_TIME = 1e-3  # seconds
_SUPERVISIONS_CACHED = 100_000


def read_cuts(path: str, options: ReadOptions) -> Items:
    return read_cut_rows(path, read_rows(path), "", options)


def read_rows(path: str) -> Iterator[Row | Problem]:
    """Of any lhotse manifest."""
    is_yaml = as_path(path).name.lower().endswith(YAML_SUFFIXES)
    return read_yaml_rows(path) if is_yaml else read_json_rows(path)


def read_cut_rows(
    path: str, cuts: Iterable[Row | Problem], recordings_file: str, options: ReadOptions
) -> Items:
    """`recordings_file` lists the audio files, if `path` does not."""
    locate = Locator(path, recordings_file or path, options)
    # Cuts that overlap repeat a supervision. A bounded memory finds all but the farthest apart.
    recent: dict[tuple[object, ...], object] = {}  # by utterance, the id of its first cut

    def parse_cut(line: int, cut: Json) -> Items:
        rows = [(line, supervision) for supervision in _supervisions(cut, options)]
        return parse_rows(path, rows, functools.partial(parse_supervision, cut), id_of)

    def parse_supervision(cut: Json, line: int, supervision: Json) -> Items:
        nonlocal recent
        try:
            utterance = _utterance(cut, supervision, path, line, locate, options)
        except ShardFault as fault:
            if not locate.has_told_of_shard:
                locate.has_told_of_shard = True
                raise RowError(str(fault)) from None
            return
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
    if options.features and not isinstance(cut.get("features"), dict):
        raise RowError(
            "the cut has no stored features, which features=precomputed needs. Store them with "
            "CutSet.compute_and_store_features, or use a model that takes audio."
        )
    if not options.features and not isinstance(cut.get("recording"), dict):
        if cut.get("features"):
            raise RowError(
                "the cut has stored features and no recording. Train on them with "
                "features=precomputed, or use cuts with audio."
            )
        raise RowError("the cut has no recording. Use cuts with audio.")
    supervisions = _objects(cut, "supervisions")
    if not supervisions and options.strict:
        raise RowError("the cut has no supervision, so no transcript. Add one or remove the cut.")
    return supervisions or [{"id": cut.get("id"), "duration": cut.get("duration")}]


def _utterance(
    cut: Json, supervision: Json, path: str, line: int, locate: "Locator", options: ReadOptions
) -> Utterance:
    start, duration = _span(supervision)
    offset = round(_span(cut)[0] + start, 9)
    if offset < -_SAME_TIME:
        raise RowError(f"the supervision starts {-offset:g} s before its recording. Correct it.")
    if options.features:
        place = _stored(cut, offset, duration, locate)
    else:
        place = _recorded(cut, supervision, offset, duration, locate)
    return Utterance(
        id=fields.label(supervision.get("id", cut.get("id")), "id") or place["audio"],
        file=path,
        line=line,
        text=fields.transcript(supervision, strict=options.strict),
        speaker=fields.label(supervision.get("speaker"), "speaker"),
        offset=max(offset, 0.0),
        duration=duration,
        fields=fields.lhotse_fields(supervision) | fields.lhotse_fields(cut) or None,
        **place,
    )


def _recorded(
    cut: Json, supervision: Json, offset: float, duration: float, locate: "Locator"
) -> Json:
    recording = cut["recording"]
    full_duration = fields.seconds(fields.required(recording, "duration"), "duration")
    source, channels = _source(recording, _channels(cut, supervision))
    to_end = offset <= 0 and abs(duration - full_duration) < _SAME_TIME
    place = locate.audio(source, str(cut.get("id")))
    return place | {"to_end": to_end, "channels": channels, "speed": _speed(recording)}


def _stored(cut: Json, offset: float, duration: float, locate: "Locator") -> Json:
    features, place = locate.features(cut["features"])
    if features["storage_type"] == "shar":
        place = locate.shar_features.locate(str(cut.get("id")))
    first, last = features["start"], features["start"] + features["duration"]
    if offset < first - max(features["frame_shift"], _SAME_TIME) or (
        offset + duration > last + SECONDS_MISSING
    ):
        raise RowError(
            f"the supervision is from {offset:g} s to {offset + duration:g} s, but the features "
            f"are from {first:g} s to {last:g} s. Extract them before cutting, or cut between "
            "supervisions."
        )
    return place | {"features": json.dumps(features), "to_end": False}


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


class Locator:
    """Finds what the cuts of one manifest name. `sources_file` lists their recordings."""

    def __init__(self, path: str, sources_file: str, options: ReadOptions) -> None:
        folder = as_path(path).parent
        self.find_file = AudioLocator(
            lambda: (source["source"] for source in _listed("source", sources_file)),
            folder,
            strict=options.strict,
        )
        self.features = FeatureLocator(path, lambda: _listed("storage_type", path), folder, options)
        self.shar_audio = SharArchive(path, "recording")
        self.shar_features = SharArchive(path, "features")
        self.has_told_of_shard = False

    def audio(self, source: Json, cut_id: str) -> Json:
        """The fields of an utterance that say where its audio is."""
        kind = fields.required(source, "type")
        if kind == "shar":
            return self.shar_audio.locate(cut_id)
        if kind not in ("file", "command", "url"):
            raise RowError(
                f'the audio source is of type "{kind}", which asrkit does not read or fetch. '
                "Write the audio out with CutSet.save_audios."
            )
        written = fields.string(fields.required(source, "source"), "source")
        if kind == "command" or (kind == "url" and written.startswith("pipe:")):
            return {"audio": written.removeprefix("pipe:"), "is_command": True}
        return {"audio": self.find_file(written)}


def _listed(key: str, path: str) -> Iterator[Any]:
    for row in row_values(read_rows(path)):
        yield from objects_with(key, row)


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
