"""Cuts that only lhotse can load: mixed, padded, transformed, in memory or in several files."""

import functools
import importlib.util
import json

from asrkit.data.audio.sources import MAX_BYTES_IN_MEMORY
from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields
from asrkit.data.readers.json_rows import Json
from asrkit.data.readers.lhotse.features import check_features
from asrkit.data.readers.lhotse.locator import Locator
from asrkit.data.readers.lhotse.rows import objects, objects_with, one_object, span
from asrkit.data.readers.lhotse.tracks import duration_of
from asrkit.data.records import RowError
from asrkit.data.stored_features import storage_of
from asrkit.errors import UserError
from asrkit.limits import SAMPLE_RATES, SAMPLE_RATES_IN_WORDS

PLAIN_CUTS = ("MonoCut", "MultiCut", "Cut")
# lhotse's transforms, each with the package that it needs and that asrkit does not install.
_TRANSFORMS = {
    **dict.fromkeys(("Speed", "Tempo", "Volume", "Resample", "Clipping", "Compress"), ""),
    "ReverbWithImpulseResponse": "",
    "Narrowband": "torchaudio",
    "LoudnessNormalization": "pyloudnorm",
    "DereverbWPE": "nara_wpe",
}
_OF_A_TRACK = ("offset", "snr", "is_snr_reference", "mute")
_OF_PADDING = ("sampling_rate", "feat_value")
_OF_PADDING_AUDIO, _OF_PADDING_FEATURES = (
    ("num_samples",),
    ("num_frames", "num_features", "frame_shift"),
)
_OF_A_RECORDING = ("sampling_rate", "num_samples", "duration")
_is_installed = functools.cache(importlib.util.find_spec)


def resolved(cut: Json, locate: Locator, *, features: bool = False) -> Json:
    """What lhotse needs to load the cut's audio or its `features`, with full paths.

    It has no ids, so that equal sounds have equal JSON.
    """
    kind = cut.get("type", "MonoCut")
    if "tracks" in cut:
        tracks = [_track(track, locate, features) for track in objects(cut, "tracks")]
        return {"type": "MixedCut", "id": "", "tracks": tracks, **_transforms(cut, locate)}
    if kind == "PaddingCut":
        keys = _OF_PADDING + (_OF_PADDING_FEATURES if features else _OF_PADDING_AUDIO)
        return {"type": kind, "id": "", "duration": span(cut)[1], **_taken(cut, keys)}
    if kind not in PLAIN_CUTS:
        raise fields.invalid("type", kind, "MonoCut, MultiCut, MixedCut or PaddingCut")
    require_data(cut, features=features)
    channels = fields.channel_numbers(cut.get("channel", 0), "channel")
    bare: Json = {"type": "MonoCut", "id": "", "channel": channels[0]}
    if len(channels) > 1:
        bare |= {"type": "MultiCut", "channel": list(channels)}
    bare["start"], bare["duration"] = span(cut)
    if features:
        return bare | {"features": locate.features(cut["features"])}
    return bare | {"recording": _recording(cut["recording"], locate, channels)}


def require_data(cut: Json, *, features: bool) -> None:
    """Raise `RowError` if an unmixed cut lacks what the model takes."""
    if isinstance(cut.get("features" if features else "recording"), dict):
        return
    if features:
        raise RowError(
            "the cut has no stored features, which features=precomputed needs. Store them with "
            "CutSet.compute_and_store_features, or use a model that takes audio."
        )
    if cut.get("features"):
        raise RowError(f"the cut has stored features and no recording. {fields.USE_FEATURES}")
    raise RowError("the cut has no recording. Use cuts with audio.")


def loaded_by_lhotse(cut: Json, listed_in: str, options: ReadOptions) -> Json:
    """The fields of the utterance that is the whole of a `resolved` cut."""
    check_cut(cut, listed_in, options)
    place = {"cut": json.dumps(cut), "duration": round(duration_of(cut), 9), "audio": listed_in}
    if options.features:
        if not (stored := next(objects_with("storage_type", cut), None)):
            raise RowError("the cut is padding alone. Remove it.")
        audio, is_command = storage_of(stored)
        return place | {
            "features": json.dumps(stored),
            "audio": audio or listed_in,
            "is_command": is_command,
        }
    source = next(objects_with("source", cut), None)
    if source and source["type"] != "memory":
        place |= {"audio": source["source"], "is_command": source["type"] == "command"}
    return place | {"channels": tuple(range(_count_channels(cut)))}


def check_cut(cut: Json, listed_in: str, options: ReadOptions) -> None:
    """Raise `RowError` if loading it would run a command or fetch a URL that is not allowed.

    Or if it would fill the memory. A package that it needs and that is missing raises `UserError`.
    """
    for source in objects_with("source", cut):
        if source.get("type") == "command" and not options.allow_commands:
            raise RowError(
                "a part of the cut comes from a command. If you trust this corpus to run commands, "
                "pass data.allow_commands=true. Or write the audio out with CutSet.save_audios."
            )
        if source.get("type") != "command":
            options.check_url(fields.string(source["source"], "source"), listed_in)
    for features in objects_with("storage_type", cut):
        check_features(features, listed_in, options)
    for parent in objects_with("transforms", cut):
        for transform in objects(parent, "transforms"):
            _check_transform(transform, listed_in)
    _check_size(cut)


def _check_transform(transform: Json, listed_in: str) -> None:
    name, arguments = fields.string(transform.get("name"), "name"), one_object(transform, "kwargs")
    if name not in _TRANSFORMS:
        raise RowError(
            f"the cut has a {name} transform, which is not one of lhotse's own. "
            "Write the audio out with CutSet.save_audios."
        )
    if name in ("Speed", "Tempo"):
        fields.speed(arguments.get("factor"))
    package = _TRANSFORMS[name]
    if arguments.get("rir_generator") and not arguments.get("rir"):
        name, package = "reverberation with a random impulse response", "torchaudio"
    if package and not _is_installed(package):
        raise UserError(
            f"{listed_in}: lhotse needs {package} for these cuts' {name}, and it is not installed. "
            f"Run pip install {package}, or write the audio out with CutSet.save_audios."
        )


def _check_size(cut: Json) -> None:
    rates = [item["sampling_rate"] for item in objects_with("sampling_rate", cut)]
    for rate in rates or [None]:
        if type(rate) is not int or rate not in SAMPLE_RATES:
            raise fields.invalid("sampling_rate", rate, f"a whole number, {SAMPLE_RATES_IN_WORDS}")
    seconds = max(
        map(duration_of, [cut, *(one_object(t, "cut") for t in objects_with("cut", cut))])
    )
    if 4 * seconds * max(rates) * _count_channels(cut) > MAX_BYTES_IN_MEMORY:
        raise RowError(
            f"the cut lasts {seconds:,.0f} s, and its samples would take over 1 GiB. "
            "Cut it with CutSet.cut_into_windows or trim_to_supervisions."
        )


def _count_channels(cut: Json) -> int:
    if "tracks" not in cut:
        return len(fields.channel_numbers(cut.get("channel", 0), "channel"))
    audible = (track["cut"] for track in cut["tracks"] if not track.get("mute"))
    return max(map(_count_channels, audible))


def _track(track: Json, locate: Locator, features: bool) -> Json:
    cut = one_object(track, "cut")
    cut = resolved(cut | {"type": track.get("type", cut.get("type"))}, locate, features=features)
    return {"type": cut["type"], "cut": cut} | {k: track[k] for k in _OF_A_TRACK if k in track}


def _recording(recording: Json, locate: Locator, channels: tuple[int, ...] | None = None) -> Json:
    sources = []
    for source in objects(recording, "sources"):
        held = fields.channel_numbers(fields.required(source, "channels"), "channels")
        if channels is None or set(held) & set(channels):
            kind, written = locate.source(source)
            sources.append({"type": kind, "channels": list(held), "source": written})
    listed = recording.get("channel_ids") or [n for source in sources for n in source["channels"]]
    if not sources or not set(channels or ()) <= set(fields.channel_numbers(listed, "channel_ids")):
        raise RowError(f"the recording lacks channels {list(channels or ())}. Correct the cut's.")
    bare = {"id": "", "sources": sources, "channel_ids": listed}
    return bare | _taken(recording, _OF_A_RECORDING) | _transforms(recording, locate)


def _transforms(parent: Json, locate: Locator) -> Json:
    transforms = []
    for transform in objects(parent, "transforms"):
        if (arguments := one_object(transform, "kwargs")).get("rir"):
            rir = one_object(arguments, "rir")
            rir = _recording(rir, locate) if "sources" in rir else resolved(rir, locate)
            arguments = arguments | {"rir": rir}
        transforms.append({"name": transform.get("name"), "kwargs": arguments})
    return {"transforms": transforms} if transforms else {}


def _taken(item: Json, keys: tuple[str, ...]) -> Json:
    return {key: fields.required(item, key) for key in keys}
