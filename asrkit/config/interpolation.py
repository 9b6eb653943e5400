"""OmegaConf's `${...}`: when a path holds one, and how far they may expand a config."""

import re
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError
from yaml import YAMLError

from asrkit.plain_yaml import MAX_GROWTH, VALUE_SIZE, grows_too_much
from asrkit.settings import flatten

# After an even number of backslashes: the key or the resolver, and the colon of a resolver.
INTERPOLATION = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*([^\s:${}]+)\s*(:?)")
REFERENCE = re.compile(r"\$\{\s*(?:oc\.[\w.]+:\s*)?(\.*)([^\s:,${}]+)")
Place = tuple[str, ...]  # a key's parts


def literal(text: str) -> str:
    """Escape what OmegaConf would take for an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def all_literal(value: Any) -> Any:
    """A resolved config, in the form in which it resolves to itself."""
    if isinstance(value, dict):
        return {key: all_literal(x) for key, x in value.items()}
    if isinstance(value, list):
        return [*map(all_literal, value)]
    return literal(value) if isinstance(value, str) else value


def unresolved(config: DictConfig) -> dict[str, Any]:
    """By dotted key."""
    return flatten(cast(dict[str, Any], OmegaConf.to_container(config)))


def is_malformed(text: str) -> bool:
    try:
        OmegaConf.create([text])
    except GrammarParseError:
        return True
    return False


def names_nothing(text: str, sections: Collection[Any]) -> bool:
    """Whether a `${...}` in `text` starts with neither a resolver nor one of the `sections`."""
    known = {"", *sections}  # a relative key starts with a dot
    return not all(
        OmegaConf.has_resolver(name) if colon else re.split(r"[.\[]", name)[0] in known
        for name, colon in INTERPOLATION.findall(text)
    )


def check_growth(config: Any) -> None:
    """Refuse a plain `config` whose size would multiply as it is resolved."""
    values = dict(walk(config, ()))
    unfinished: set[Place] = set()

    def own_size(value: Any) -> int:
        return VALUE_SIZE + (len(value) if isinstance(value, str) else 0)

    @cache
    def size(place: Place) -> int:
        if place not in values or place in unfinished:  # OmegaConf reports these itself
            return 0
        unfinished.add(place)
        value = values[place]
        parts = [(*place, key) for key, _ in children(value)]
        for dots, key in REFERENCE.findall(value) if isinstance(value, str) else []:
            parts.append((*(place[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", key)))
        return own_size(value) + sum(map(size, parts))

    if grows_too_much(sum(map(own_size, values.values())), size(())):
        raise YAMLError(f"its interpolations expand it to over {MAX_GROWTH} times its size")


def walk(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    yield place, value
    for key, child in children(value):
        yield from walk(child, (*place, key))


def children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(str(key), child) for key, child in value.items()]
    return [(str(n), child) for n, child in enumerate(value)] if isinstance(value, list) else []
