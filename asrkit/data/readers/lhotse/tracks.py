"""Which tracks of a mixed cut are speech, and what is said in them. Cuts are in their JSON form."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from asrkit.data.readers import fields
from asrkit.data.readers.json_rows import Json
from asrkit.data.readers.lhotse.rows import objects, one_object, other_fields, span
from asrkit.data.records import RowError

OVERHANG_TOLERANCE = 0.05  # seconds; it covers rounded times, and is too short to hold a word
MERGED_CHANNEL = -1  # lhotse's mark of a supervision merged from several tracks
_SLIVER = 1e-3  # seconds


class Track(NamedTuple):
    cut: Json
    start: float  # seconds into the mix
    end: float
    snr: float | None = None


class Spoken(NamedTuple):
    supervision: Json
    start: float  # seconds into the mix
    end: float


def duration_of(cut: Json) -> float:
    return max(track.end for track in _audible(cut)) if "tracks" in cut else span(cut)[1]


def speech_tracks(cut: Json, offset: float = 0.0) -> Iterator[Track]:
    """The unmixed cuts within `cut` that are not added noise."""
    if "tracks" not in cut:
        yield Track(cut, offset, offset + duration_of(cut))
        return
    tracks = _audible(cut)
    speech = [track for track in tracks if track.snr is None and _has_text(track.cut)]
    # lhotse covers a cut with several noise tracks at one SNR, of which some may miss the speech.
    at_snr = (track for track in tracks if track.snr is not None)
    noise_snrs = [t.snr for t in at_snr if any(_overlap(t, other) for other in speech)]
    for track in tracks:
        if track.snr not in noise_snrs:
            yield from speech_tracks(track.cut, offset + track.start)


def spoken_in(track: Track, total: float) -> Iterator[Spoken]:
    """The transcribed supervisions of a track, in a mix that lasts `total` seconds.

    One that is cut through raises `RowError`.
    """
    for supervision in objects(track.cut, "supervisions"):
        if not fields.transcript(supervision, strict=False, is_long=True):
            continue
        offset, duration = span(supervision)
        said = Spoken(supervision, track.start + offset, track.start + offset + duration)
        # merge_supervisions and fill_supervision put a whole mix's supervision on one track.
        fills = abs(said.start) + abs(said.end - total) < _SLIVER
        is_of_mix = fills or supervision.get("channel") == MERGED_CHANNEL
        start, end = (0, total) if is_of_mix else (track.start, track.end)
        overhang = max(start - said.start, said.end - end)
        if overhang <= OVERHANG_TOLERANCE:
            yield said
        elif min(said.end, end) - max(said.start, start) > OVERHANG_TOLERANCE:
            raise RowError(
                f"supervision {supervision.get('id')} reaches {overhang:.2f} s beyond its cut, "
                "so the text has words that the audio lacks. Cut between supervisions, as "
                "trim_to_supervisions(keep_overlapping=False) does."
            )


def fields_of(tracks: Iterable[Track], spoken: Iterable[Spoken]) -> Json:
    """With the speaker. Of two values, a cut's wins over a supervision's, and the earlier wins."""
    found: Json = {}
    for item in [*(track.cut for track in tracks), *(said.supervision for said in spoken)]:
        speaker = {"speaker": item["speaker"]} if item.get("speaker") else {}
        found = other_fields(item) | speaker | found
    return found


def window(cut: Json, start: float, end: float) -> Json:
    """The part of a cut between two times. lhotse's `truncate` would drop a mix's transforms."""
    if "tracks" not in cut:
        moved = {"start": round(span(cut)[0] + start, 9)} if "start" in cut else {}
        return cut | moved | {"duration": round(end - start, 9)}
    kept = []
    for written in cut["tracks"]:
        track = _track(written)
        first, last = max(start, track.start), min(end, track.end)
        if last - first > _SLIVER:
            part = window(track.cut, first - track.start, last - track.start)
            if "tracks" not in part or _sounding(part["tracks"]):  # lhotse mixes no padding alone
                kept.append(written | {"cut": part, "offset": round(first - start, 9)})
    sounding = _sounding(kept)
    if sounding and all(track.get("snr") is not None for track in sounding):
        sounding[0]["snr"] = None  # the track that it was relative to lies outside
    return cut | {"tracks": kept}


def _sounding(tracks: list[Json]) -> list[Json]:
    return [track for track in tracks if track["type"] != "PaddingCut"]


def _audible(cut: Json) -> list[Track]:
    if tracks := [_track(track) for track in objects(cut, "tracks") if not track.get("mute")]:
        return tracks
    raise RowError("the mixed cut has no track that sounds. Remove it.")


def _track(written: Json) -> Track:
    cut, start = one_object(written, "cut"), fields.seconds(written.get("offset", 0.0), "offset")
    return Track(cut, start, start + duration_of(cut), written.get("snr"))


def _has_text(cut: Json) -> bool:
    if "tracks" in cut:
        return any(_has_text(track.cut) for track in _audible(cut))
    return any(supervision.get("text") for supervision in objects(cut, "supervisions"))


def _overlap(a: Track, b: Track) -> bool:
    return min(a.end, b.end) - max(a.start, b.start) > OVERHANG_TOLERANCE
