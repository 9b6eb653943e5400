"""lhotse cut manifests, as one utterance a supervision, or a mixed cut.

Rows are read as plain JSON, which is many times faster than making lhotse's objects. A cut that is
more than a stretch of one file keeps its JSON, and lhotse loads it when its samples are needed.
"""

import functools
import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields
from asrkit.data.readers.json_rows import Json, Row
from asrkit.data.readers.lhotse import composed, tracks
from asrkit.data.readers.lhotse.locator import Locator, read_rows
from asrkit.data.readers.lhotse.rows import id_of, objects, other_fields, span
from asrkit.data.readers.lhotse.shar import ShardFault
from asrkit.data.readers.lines import parse_rows
from asrkit.data.records import Items, Problem, RowError, Utterance
from asrkit.data.storage.paths import as_path
from asrkit.data.stored_features import SECONDS_MISSING, storage_of

_SAME_TIME = 1e-3  # seconds
_SUPERVISIONS_CACHED = 100_000
_NO_SUPERVISION = "the cut has no supervision, so no transcript. Add one or remove the cut."


def read_cuts(path: str, options: ReadOptions) -> Items:
    return read_cut_rows(path, read_rows(path), "", options)


def read_cut_rows(
    path: str, cuts: Iterable[Row | Problem], recordings_file: str, options: ReadOptions
) -> Items:
    """`recordings_file` lists the audio files, if `path` does not."""
    return parse_rows(path, cuts, _Reader(path, recordings_file, options).read_cut, id_of)


class _Reader:
    def __init__(self, path: str, recordings_file: str, options: ReadOptions) -> None:
        self.path, self.options = path, options
        self.full_path = str(as_path(path).absolute())
        self.locate = Locator(path, recordings_file or path, options)
        # Cuts that overlap repeat a supervision. A bounded memory finds all but the farthest apart.
        self.recent: dict[tuple[object, ...], object] = {}  # by utterance, the id of its first cut
        self.has_told_of_shard = False
        self.is_text_only = options.text_only

    def read_cut(self, line: int, cut: Json) -> Items:
        if cut.get("type", "MonoCut") not in composed.PLAIN_CUTS or "tracks" in cut:
            try:
                return iter(list(self._read_mix(line, cut)))
            except RecursionError:
                raise RowError("the cut's mixes nest too deep. Remove it.") from None
        if not self.is_text_only:
            composed.require_data(cut, features=self.options.features)
        supervisions = objects(cut, "supervisions")
        if not supervisions and self.options.strict:
            raise RowError(_NO_SUPERVISION)
        whole = {"id": cut.get("id"), "duration": cut.get("duration")}
        rows = [(line, supervision) for supervision in supervisions or [whole]]
        return parse_rows(self.path, rows, functools.partial(self._read_supervision, cut), id_of)

    def _read_supervision(self, cut: Json, line: int, supervision: Json) -> Iterator[Utterance]:
        start, duration = span(supervision)
        offset = round(span(cut)[0] + start, 9)
        if offset < -_SAME_TIME:
            cause = f"the supervision starts {-offset:g} s before its recording"
            raise RowError(f"{cause}. Correct it.")
        place_of = self._stored if self.options.features else self._recorded
        try:
            if self.is_text_only:
                place: Json = {"audio": self.path}
            else:
                place = place_of(cut, supervision, max(offset, 0.0), duration)
        except ShardFault:
            if self.has_told_of_shard:
                return
            self.has_told_of_shard = True
            raise
        utterance = self._utterance(line, cut, supervision, place)
        described = hash((utterance.cut, utterance.features))  # either may hold megabytes
        bare = utterance._replace(line=0, offset=0, fields=None, cut=None, features=None)
        same = (*bare, round(offset, 3), described)
        if self.recent.setdefault(same, cut.get("id")) == cut.get("id"):
            yield utterance
        if len(self.recent) > _SUPERVISIONS_CACHED:
            self.recent = dict(islice(self.recent.items(), _SUPERVISIONS_CACHED // 2, None))

    def _read_mix(self, line: int, cut: Json) -> Iterator[Utterance]:
        sound = cut
        if not self.is_text_only:
            sound = composed.resolved(cut, self.locate, features=self.options.features)
        speech, total = list(tracks.speech_tracks(cut)), tracks.duration_of(cut)
        spoken = [list(tracks.spoken_in(track, total)) for track in speech]
        if any(len(of_track) > 1 for of_track in spoken):  # a long recording, and no utterance
            for track, of_track in zip(speech, spoken, strict=True):
                for supervision, start, end in of_track:
                    part = tracks.window(sound, max(start, 0), min(end, total))
                    yield self._utterance(line, track.cut, supervision, self._by_lhotse(part))
            return
        if self.options.strict and not any(spoken):
            if not (listed := [x for t in speech for x in objects(t.cut, "supervisions")]):
                raise RowError(_NO_SUPERVISION)
            if fields.transcript(listed[0], strict=True):  # an empty text is a transcript too
                raise RowError("the cut's supervisions lie outside it. Correct their times.")
        in_order = sorted(chain(*spoken), key=lambda said: said.start)
        text = " ".join(
            fields.transcript(said.supervision, strict=True, is_long=True) for said in in_order
        )
        others = tracks.fields_of(speech, in_order)
        whole = {"text": text, "speaker": others.pop("speaker", None), "custom": others}
        yield self._utterance(line, cut, whole, self._by_lhotse(sound))

    def _utterance(self, line: int, cut: Json, supervision: Json, place: Json) -> Utterance:
        return Utterance(
            id=fields.label(supervision.get("id", cut.get("id")), "id") or place["audio"],
            file=self.path,
            line=line,
            text=fields.transcript(
                supervision, strict=self.options.strict, is_long=self.options.long_texts
            ),
            speaker=fields.label(supervision.get("speaker"), "speaker"),
            fields=other_fields(supervision) | other_fields(cut) or None,
            **place,
        )

    def _by_lhotse(self, sound: Json) -> Json:
        if self.is_text_only:
            return {"audio": self.path}
        return composed.loaded_by_lhotse(sound, self.full_path, self.options)

    def _recorded(self, cut: Json, supervision: Json, offset: float, duration: float) -> Json:
        """The fields of an utterance that say where its audio is."""
        recording, channels = cut["recording"], _channels(cut, supervision)
        full_duration = fields.seconds(fields.required(recording, "duration"), "duration")
        source, positions = _source(recording, channels)
        if not source or source.get("type") == "memory" or (speed := _speed(recording)) is None:
            part = cut | {"start": offset, "duration": duration}
            sound = composed.resolved(part, self.locate)
            return self._by_lhotse(sound) | {"channels": _positions(sound, channels)}
        if source.get("type") == "shar":
            place = self.locate.shar_audio.locate(str(cut.get("id")))
        else:
            kind, written = self.locate.source(source)
            place = {"audio": written, "is_command": kind == "command"}
        to_end = offset <= 0 and abs(duration - full_duration) < _SAME_TIME
        times = {"offset": offset, "duration": duration, "to_end": to_end, "speed": speed}
        return place | times | {"channels": positions}

    def _stored(self, cut: Json, supervision: Json, offset: float, duration: float) -> Json:
        """Those that say where its features are."""
        features = self.locate.features(cut["features"])
        first, last = features["start"], features["start"] + features["duration"]
        if offset < first - features["frame_shift"] or offset + duration > last + SECONDS_MISSING:
            raise RowError(
                f"the supervision is from {offset:g} s to {offset + duration:g} s, but the "
                f"features are from {first:g} s to {last:g} s. Extract them before cutting, or cut "
                "between supervisions."
            )
        if features["storage_type"] == "shar":
            place = self.locate.shar_features.locate(str(cut.get("id")))
        else:
            storage, is_command = storage_of(features)
            place = {"audio": storage or self.full_path, "is_command": is_command}
        times = {"offset": offset, "duration": duration, "to_end": False}
        return place | times | {"features": json.dumps(features)}


def _channels(cut: Json, supervision: Json) -> tuple[int, ...]:
    of_cut = fields.channel_numbers(cut.get("channel", 0), "channel")
    if supervision.get("channel") == tracks.MERGED_CHANNEL:
        return of_cut
    spoken = fields.channel_numbers(supervision.get("channel", list(of_cut)), "channel")
    # A supervision left at its default, channel 0, means the channels of its cut.
    return tuple(channel for channel in spoken if channel in of_cut) or of_cut


def _source(recording: Json, channels: tuple[int, ...]) -> tuple[Json | None, tuple[int, ...]]:
    """The one source that holds all of `channels`, if there is one, and their positions in it."""
    for source in objects(recording, "sources"):
        held = fields.channel_numbers(fields.required(source, "channels"), "channels")
        if set(channels) <= set(held):
            return source, tuple(held.index(channel) for channel in channels)
    return None, ()


def _positions(sound: Json, channels: tuple[int, ...]) -> tuple[int, ...]:
    """Of `channels`, among those that lhotse loads for a cut: in the order of its sources."""
    of_cut = fields.channel_numbers(sound["channel"], "channel")
    held = [n for source in sound["recording"]["sources"] for n in source["channels"]]
    # An impulse response of several channels makes channels that no source holds.
    loaded = [n for n in dict.fromkeys([*held, *of_cut]) if n in of_cut]
    return tuple(loaded.index(channel) for channel in channels)


def _speed(recording: Json) -> float | None:
    """None if it has other transforms. All audio is resampled to the model's rate anyway."""
    speed = 1.0
    for transform in objects(recording, "transforms"):
        name, options = transform.get("name"), transform.get("kwargs")
        if name == "Speed" and isinstance(options, dict):
            speed *= fields.speed(options.get("factor"))
        elif name != "Resample":
            return None
    return speed
