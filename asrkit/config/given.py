"""Which of a run's keys the user has set, and which are asrkit's defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Self, cast

from omegaconf import DictConfig, OmegaConf

from asrkit.config.composition import ARCHITECTURE, GROUPS, compose
from asrkit.config.run import Composed
from asrkit.settings import flatten

UNSET = "unset"


@dataclass(frozen=True)
class Given:
    """What one command sets. A run folder keeps that of its latest command."""

    command: str
    overrides: list[str]  # keys
    own: list[str]  # the keys that the user's own config sets
    choices: dict[str, Any]  # by group

    @classmethod
    def of(cls, command: str, composed: Composed) -> Self:
        config, given, choices = composed
        if not (given or choices):  # a whole config
            return cls(command, [], [*map(str, config)], {})
        groups = GROUPS.keys() - (ARCHITECTURE if command == "finetune" else set())
        chosen = {group: choices.get(group) for group in sorted(groups & given)}
        overrides = given - groups
        if overrides & (lengths := {"trainer.max_epochs", "trainer.max_steps"}):
            overrides |= lengths  # one replaces the other
        differing = differing_keys(unresolved(config), defaults_under(command, chosen))
        own = {key for key in differing - overrides if not key.startswith("hydra.")}
        return cls(command, sorted(overrides), sorted(own), chosen)

    def keys_since(self, earlier: "Given | None") -> set[str]:
        """The keys that this command sets. A group sets none while its choice is as it was.

        A key of the user's own config stays set, since it may now have the default's value.
        """
        keys = {*self.overrides, *self.own, *(earlier.own if earlier else ())}
        values = defaults_under(self.command, self.choices)
        for group in self.choices:
            if earlier and group in earlier.choices:
                others = [earlier.choices[group]]
            else:  # all that differs between two recipes would be most of the config
                others = [None] if group == "experiment" else GROUPS[group]
            for other in others:
                changed = defaults_under(self.command, self.choices | {group: other})
                keys |= differing_keys(values, changed)
        return keys


def defaults_under(command: str, choices: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key. A choice that is a file of the user's own is left out."""
    return composed_once(command, *(f"{g}={x}" for g, x in choices.items() if x in GROUPS[g]))


@cache
def composed_once(command: str, *overrides: str) -> dict[str, Any]:
    return unresolved(compose(command, [*overrides]))


def unresolved(config: DictConfig) -> dict[str, Any]:
    return flatten(cast(dict[str, Any], OmegaConf.to_container(config)))


def differing_keys(one: Mapping[str, Any], other: Mapping[str, Any]) -> set[str]:
    return {key for key in {*one, *other} if one.get(key, UNSET) != other.get(key, UNSET)}
