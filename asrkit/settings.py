"""Turn a section of a config into a call, checked against the callee's own signature.

The signature is the only schema: its names are the keys, its annotations their types and ranges.
"""

import difflib
import functools
import inspect
import os
import pkgutil
import reprlib
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

from asrkit.errors import UserError, first_line

Result = TypeVar("Result")
Parameters = ParamSpec("Parameters")
TARGET = "_target_"
# Other toolkits' names for our keys, where no likeness of spelling would find them.
SYNONYMS = {"batch_size": "batch_duration", "learning_rate": "lr", "gpus": "devices"}


@dataclass(frozen=True)
class Range:
    """In `Annotated`, the values that a key takes, and the words for them in an error."""

    description: str
    holds: Callable[[Any], bool]


Count = Annotated[int, Range("a whole number, 1 or more", lambda n: n >= 1)]
CountOrZero = Annotated[int, Range("a whole number, 0 or more", lambda n: n >= 0)]
Layers = Annotated[int, Range("a whole number from 1 to 256", lambda n: 1 <= n <= 256)]
Positive = Annotated[float, Range("a number above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Range("a number, 0 or more", lambda x: x >= 0)]
Fraction = Annotated[float, Range("a number from 0 to 1", lambda x: 0 <= x <= 1)]
BelowOne = Annotated[float, Range("a number from 0 to below 1", lambda x: 0 <= x < 1)]

PLAIN_TYPES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    NoneType: "null",
}


def construct(factory: Callable[..., Result], section: Any, name: str, /, **given: Any) -> Result:
    """Call `factory` with a config section's keys, or raise a `UserError` that names the bad one.

    Args:
        factory: A class or function. A `ValueError` that it raises is the user's too.
        section: Its keyword arguments, from the config.
        name: The section's dotted key, for messages.
        given: Arguments that come from the caller, and that the section must not set.
    """
    check_section(factory, section, name, *given)
    try:
        return factory(**section, **given)
    except ValueError as error:
        raise UserError(f"{name or 'config'}: {first_line(error)}.") from error


def construct_named(
    factories: Mapping[str, Callable[..., Result]], section: Any, name: str, /, **given: Any
) -> Result:
    """As `construct`, with the factory that the section's key `name` chooses."""
    choice = section.get("name") if isinstance(section, Mapping) else None
    if not isinstance(choice, str) or choice not in factories:
        raise UserError(f"{name}.name cannot be {choice!r}. Choose {name}={'|'.join(factories)}.")
    options = {key: value for key, value in section.items() if key != "name"}
    return construct(factories[choice], options, name, **given)


def import_target(target: Any, name: str) -> Callable[..., Any]:
    """The class or function that the `_target_` of the section `name` names."""
    if (here := str(Path.cwd())) not in sys.path:  # as `python -m asrkit` has it
        sys.path.append(here)
    try:
        found = pkgutil.resolve_name(str(target))
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"{name}: cannot import {target} ({first_line(error)}). "
            "Install its package, work in its folder, or add that to PYTHONPATH."
        ) from error
    if not callable(found):
        raise UserError(f"{name}.{TARGET} cannot be {target}. Name a class or a function.")
    return found


def check_section(factory: Callable[..., Any], section: Any, name: str, /, *given: str) -> None:
    """Refuse a section that `factory`, handed the arguments named in `given` too, cannot take."""
    if not isinstance(section, Mapping):
        raise UserError(f"{name} is a group of keys and cannot be {section!r}. Set {name}.KEY.")
    parameters = inspect.signature(factory).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    offered = {key: parameter for key, parameter in named.items() if key not in given}
    takes_any_key = any(p.kind is p.VAR_KEYWORD for p in parameters)
    prefix = f"{name}." if name else ""
    for key, value in section.items():
        if key in offered:
            check_value(f"{prefix}{key}", value, offered[key].annotation)
        elif key in given or not takes_any_key:
            raise unknown_key(f"{prefix}{key}", [prefix + known for known in offered])
    for key, parameter in offered.items():
        if parameter.default is parameter.empty and key not in section:
            raise UserError(
                f"{prefix}{key} is missing. Set it to {describe(parameter.annotation)}."
            )


def unknown_key(key: str, known: Collection[str]) -> UserError:
    """Suggest one of the dotted keys `known` if it is close to `key`, or else list the choices."""
    *sections, name = key.split(".")
    name = SYNONYMS.get(name, name)
    close = [other for other in known if other.rpartition(".")[2] == name]
    path, listing = "", ""
    for part in [*sections, name]:  # one at a time, or a shared section would make keys look alike
        below = [other.removeprefix(path) for other in known if other.startswith(path)]
        choices = dict.fromkeys(other.partition(".")[0] for other in below)
        if part not in choices and not listing:
            listing = f"{path[:-1] or 'The config'} has: {', '.join(choices) or 'no keys'}."
        if not (nearest := difflib.get_close_matches(part, choices, n=1)):
            break
        path += f"{nearest[0]}."
    if nearest and (path[:-1] in close or not close):
        close = [path[:-1]]
    hint = f"Did you mean {' or '.join(close)}?" if close else listing
    return UserError(f"There is no key {key}. {hint}")


def check_value(key: str, value: Any, annotation: Any) -> None:
    if not fits(value, annotation):
        raise UserError(f"{key} cannot be {value!r}. Set it to {describe(annotation)}.")


def check_type(name: str, value: Any, kinds: Any, wanted: str) -> None:
    """For an argument from Python. `kinds` is as for `isinstance`; `wanted` says it in words."""
    if not isinstance(value, kinds):
        kind = type(value)
        shown = reprlib.repr(value) if kind in PLAIN_TYPES else f"this {kind.__name__}"
        raise UserError(f"{name} cannot be {shown}. Give {wanted}.")


def check_path(name: str, value: Any) -> None:
    check_type(name, value, str | os.PathLike, "a path, as a str or a pathlib.Path")


def checks_types(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a call from Python: refuse a keyword argument that is not of its annotation's type."""
    parameters = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*positional: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        for key in keywords.keys() & parameters.keys():
            if not has_type(value := keywords[key], annotation := parameters[key].annotation):
                shown = reprlib.repr(value)
                raise UserError(f"{key} cannot be {shown}. Set it to {describe(annotation)}.")
        return function(*positional, **keywords)

    return checked


def has_type(value: Any, annotation: Any) -> bool:
    """As `fits`, without its ranges, and as lenient as Python is: for numpy, tuples, 1 as True."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    value = value.tolist() if hasattr(value, "tolist") else value
    if origin is Annotated:
        return has_type(value, arguments[0])
    if origin in (Union, UnionType, Literal):
        return any(has_type(value, type(x) if origin is Literal else x) for x in arguments)
    if origin in (list, Sequence):
        is_list = isinstance(value, Collection) and not isinstance(value, str)
        return is_list and all(has_type(item, arguments[0]) for item in value)
    if annotation in (bool, int, float):
        return isinstance(value, Real) and (annotation is float or value % 1 == 0)
    return annotation not in PLAIN_TYPES or isinstance(value, annotation)


def fits(value: Any, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        ranges = [note for note in arguments[1:] if isinstance(note, Range)]
        return fits(value, arguments[0]) and all(limit.holds(value) for limit in ranges)
    if origin in (Union, UnionType):
        return any(fits(value, choice) for choice in arguments)
    if origin is Literal:
        return any(value == choice and type(value) is type(choice) for choice in arguments)
    if origin is list:
        return isinstance(value, list) and all(fits(item, arguments[0]) for item in value)
    if annotation is float:
        return type(value) in (int, float) and abs(value) <= sys.float_info.max
    if annotation is int:
        return type(value) is int and abs(value) < 2**64  # torch takes no more
    # Other annotations come from users' own classes, which check their arguments themselves.
    return type(value) is annotation or annotation not in PLAIN_TYPES


def describe(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        ranges = [note.description for note in arguments[1:] if isinstance(note, Range)]
        return " and ".join(ranges) or describe(arguments[0])
    if origin in (Union, UnionType):
        return ", or ".join(map(describe, arguments))
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin in (list, Sequence):
        return f"a list in which each is {describe(arguments[0])}"
    return PLAIN_TYPES.get(annotation, "a value")


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The config's values by dotted key."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat
