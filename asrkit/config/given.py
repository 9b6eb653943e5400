"""Which of a run's keys the user has set, and which are asrkit's defaults."""

import copy
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

from asrkit.config.composition import ARCHITECTURE, GROUPS, compose
from asrkit.config.interpolation import unresolved
from asrkit.config.rules import LENGTHS
from asrkit.config.run import Composed

UNSET = "unset"
ALIAS = re.compile(r"\$\{(\w[\w.]*)\}")


@dataclass(frozen=True)
class Given:
    """What one command sets. A run folder keeps that of its latest command."""

    command: str
    keys: list[str]  # as overrides, or in the user's own config
    choices: dict[str, Any]  # by group
    # By dotted key, what the corpus made the defaults when the run began.
    defaults: dict[str, Any] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # for a key that is `${other}`, the other

    @classmethod
    def of(cls, command: str, composed: Composed) -> Self:
        config, overrides, choices, own = composed
        if not (overrides or choices):  # a whole config
            return cls(command, [*map(str, config)], {})
        groups = GROUPS.keys() - (ARCHITECTURE if command == "finetune" else set())
        keys = (overrides | own) - groups
        if overrides & LENGTHS.keys():
            keys |= LENGTHS.keys()  # one replaces the other
        chosen = {group: choices.get(group) for group in sorted(groups & (overrides | own))}
        found = {key: ALIAS.fullmatch(str(x)) for key, x in unresolved(config).items()}
        aliases = {key: x[1] for key, x in found.items() if x and not key.startswith("hydra.")}
        return cls(command, sorted(keys), chosen, aliases=aliases)

    def sets(self, key: str) -> bool:
        """Whether the user has given `key`, its section or, for a length, the other length."""
        return any(is_among(x, self.keys) for x in (LENGTHS if key in LENGTHS else [key]))

    def with_aliases(self, values: dict[str, Any]) -> dict[str, Any]:
        """`values`, and the keys that refer to them. Those were resolved before any was chosen."""
        return values | {key: values[x] for key, x in self.aliases.items() if x in values}

    def keys_since(self, earlier: "Given | None", stored: Mapping[str, Any]) -> set[str]:
        """The keys that this command sets. A group sets none while its choice is as it was."""
        keys, values = set(self.keys), defaults_under(self.command, self.choices)
        recorded = earlier.choices if earlier else {}
        for group in self.choices:
            before = recorded[group] if group in recorded else self.nearest(group, stored)
            changed = defaults_under(self.command, self.choices | {group: before})
            keys.update(differing_values(values, changed))
        return keys

    def nearest(self, group: str, stored: Mapping[str, Any]) -> Any:
        """The choice in `group` from which the `stored` values differ least. A tie is no change."""

        def distance(choice: Any) -> int:
            values = defaults_under(self.command, self.choices | {group: choice})
            return len(differing_values(values, stored).keys() - {*self.keys})

        return min([self.choices[group], None, *GROUPS[group]], key=distance)


def is_among(key: str, keys: Collection[str]) -> bool:
    """Itself, or a section that holds it."""
    return any(f"{key}.".startswith(f"{other}.") for other in keys)


def with_values(config: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with `values`, by dotted key. Those that it has no key for are left out."""
    config = copy.deepcopy(config)
    for key, value in values.items():
        *path, name = key.split(".")
        section: Any = config
        for part in path:
            section = section.get(part) if isinstance(section, dict) else None
        if isinstance(section, dict) and name in section:
            section[name] = value
    return config


def defaults_under(command: str, choices: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key. A choice that is a file of the user's own is left out."""
    return composed_once(command, *(f"{g}={x}" for g, x in choices.items() if x in GROUPS[g]))


@cache
def composed_once(command: str, *overrides: str) -> dict[str, Any]:
    return unresolved(compose(command, [*overrides]))


def differing_values(
    one: Mapping[str, Any], other: Mapping[str, Any]
) -> dict[str, tuple[Any, Any]]:
    pairs = {key: (one.get(key, UNSET), other.get(key, UNSET)) for key in {**one, **other}}
    return {key: (first, second) for key, (first, second) in pairs.items() if first != second}
