"""Apply the rules to a new run's config, around what the user has given."""

import logging
from dataclasses import fields
from typing import Any, NamedTuple

import torch

from asrkit.config.composition import GROUPS
from asrkit.config.features import is_precomputed, waveform_keys
from asrkit.config.given import Given, defaults_under, differing_values, with_values
from asrkit.config.resume import may_change
from asrkit.heads import HEADS
from asrkit.settings import TARGET, construct, flatten
from asrkit.training.config import TrainerConfig
from asrkit.training.defaults.rules import FINETUNING, TRAINING, Choice, Run
from asrkit.training.defaults.speech import Speech

log = logging.getLogger(__name__)


class Chosen(NamedTuple):
    config: dict[str, Any]
    choices: list[Choice]  # as they were applied
    defaults: dict[str, Any]  # for `Given.defaults`


def follow_corpus(
    config: dict[str, Any], given: Given, speech: Speech, device: torch.device
) -> Chosen:
    """A recipe has chosen everything already, so `experiment` leaves the config as it is."""
    if given.choices.get("experiment"):
        return Chosen(config, [], {})
    choices: list[Choice] = []
    defaults: dict[str, Any] = {}
    on_cpu = device.type == "cpu"
    for rule in FINETUNING if "finetune" in config else TRAINING:
        trainer = construct(TrainerConfig, config["trainer"], "trainer")
        if not (choice := rule(Run(speech, flatten(config), trainer, given, on_cpu))):
            continue
        values = {key: x for key, x in by_key(choice, given).items() if can_take(config, key, x)}
        free = {key: x for key, x in values.items() if not given.sets(key)}
        # A resumed run may drop a key that may change, which then takes the rule's value.
        defaults |= free | {key: x for key, x in values.items() if may_change(key)}
        shown = {key: x for key, x in choice.values.items() if key in free or key in GROUPS}
        if free:
            config = with_values(config, given.with_aliases(free))
            choices.append(Choice(shown, choice.reason))
    return Chosen(config, choices, defaults)


def by_key(choice: Choice, given: Given) -> dict[str, Any]:
    """The choice's values, with those that a group sets in the group's place."""
    groups = {key: x for key, x in choice.values.items() if key in GROUPS}
    before, after = (defaults_under(given.command, given.choices | x) for x in ({}, groups))
    values = {key: new for key, (_, new) in differing_values(before, after).items()}
    return values | {key: x for key, x in choice.values.items() if key not in groups}


def can_take(config: dict[str, Any], key: str, value: Any) -> bool:
    """Not if the model lacks that part, or a class of the user's own might read the key."""
    keys, section = flatten(config), key.rpartition(".")[0]
    if key not in keys or not str(keys.get(f"{section}.{TARGET}", "asrkit.")).startswith("asrkit."):
        return False
    if section == "data.augment" and is_precomputed(config):
        return not waveform_keys({key.removeprefix("data."): value})
    if section == "loss":
        options = {f"loss.{x.name}": name for name in HEADS for x in fields(HEADS[name].Options)}
        return f"model.{options[key]}.{TARGET}" in keys
    return True


def log_choices(choices: list[Choice]) -> None:
    if choices:
        log.info("Defaults   chosen for this corpus, where no key is given:")
    for values, reason in choices:
        keys = " ".join(f"{key}={as_override(x)}" for key, x in values.items())
        log.info(f"           {reason}: {keys}")


def as_override(value: Any) -> str:
    return "null" if value is None else str(value).replace(" ", "")
