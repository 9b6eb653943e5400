"""`features=precomputed`: the keys that only audio has, and those that the data decides."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from asrkit.config.composition import GROUPS, defaults
from asrkit.errors import UserError
from asrkit.settings import TARGET, flatten

log = logging.getLogger(__name__)

PRECOMPUTED, FRONT_END = "asrkit.nn.PrecomputedFeatures", f"model.features.{TARGET}"
SUBSAMPLING = "model.encoder.subsampling"
FROM_THE_DATA = {SUBSAMPLING, *(f"model.features.{x}" for x in ("width", "frame_shift", "kind"))}
USUAL_FRAME_SHIFT = 0.01  # seconds; the configs' subsampling factors are meant for it


def is_precomputed(config: Mapping[str, Any]) -> bool:
    return flatten(config).get(FRONT_END) == PRECOMPUTED


def waveform_keys(data: Mapping[str, Any]) -> list[str]:
    """The keys of the section `data` that are set, and that only act on audio."""
    usual = flatten(defaults("train")["data"])
    return [
        f"data.{key}"
        for key, value in flatten(data).items()
        if key.startswith(("augment.", "channels", "audio_field"))
        and key != "augment.join_share"
        and value != usual.get(key, value)
    ]


def refuse_waveform_keys(data: Mapping[str, Any]) -> None:
    if keys := waveform_keys(data):
        raise UserError(f"{keys[0]} has no effect on stored features. Leave it out.")


def drop_audio_keys(config: dict[str, Any], given: Collection[str]) -> None:
    """A recipe is written for audio. Its keys for that are dropped, and the user's refused."""
    section, data, dropped = config["model"]["features"], config["data"], []
    for name in defaults("features/logmel")["model"]["features"]:
        if name in section and name not in defaults("features/precomputed")["model"]["features"]:
            if (key := f"model.features.{name}") in given:
                raise UserError(f"{key} has no effect on stored features. Leave it out.")
            del section[name]
            dropped.append(key)
    for key in waveform_keys({"augment": data.get("augment")}):
        if not {key, "data", "data.augment"} & {*given}:
            name = key.removeprefix("data.augment.")
            data["augment"][name] = defaults("train")["data"]["augment"][name]
            dropped.append(key)
    if dropped:
        log.info(f"Stored features leave out the recipe's keys for audio: {', '.join(dropped)}.")


def keep_only_choice(config: dict[str, Any], given: Collection[str]) -> None:
    """MODEL has its own front end, so beside it the group `features` only names a class."""
    section = config["model"]["features"]
    for name in section.keys() - {TARGET, "dither"}:
        if f"model.features.{name}" not in given:
            del section[name]


def chosen_front_end(config: Mapping[str, Any]) -> str | None:
    """The class that the group `features` names, for a command that builds no model."""
    choices = (defaults(f"features/{name}")["model"] for name in GROUPS["features"])
    if "model" in config and config["model"] not in choices:
        raise UserError("model.features has no keys here, since no model is built. Leave them out.")
    return flatten(config).get(FRONT_END)


def refuse_other_front_end(chosen: str | None, model_config: Mapping[str, Any]) -> None:
    if chosen and chosen != (own := model_config["features"][TARGET]):
        takes = "stored features" if own == PRECOMPUTED else "audio"
        raise UserError(
            f"features= cannot change what a model takes, and this one takes {takes}. Leave it "
            "out, or train a new model with `asrkit train`."
        )


def scaled_subsampling(factor: int, frame_shift: float) -> int:
    """Halve `factor` until the encoder's frames are about as long as they are at 10 ms."""
    longest = 1.4 * factor * USUAL_FRAME_SHIFT
    while factor > 2 and factor * frame_shift > longest:
        factor //= 2
    return factor
