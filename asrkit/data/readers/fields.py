"""Turn the raw values of a row into those of an utterance, or raise `RowError`."""

import math
import reprlib
import textwrap
import unicodedata
from collections.abc import Mapping
from typing import Any

from asrkit.data.readers.lines import is_unicode
from asrkit.data.records import RowError


def required(row: Mapping[str, Any], key: str) -> Any:
    value = row.get(key)
    if value is None:
        if key in row:
            raise RowError(f'"{key}" is null. Give it a value or remove the row.')
        keys = textwrap.shorten(", ".join(row), 120, placeholder=" ...") or "none"
        raise RowError(f'"{key}" is missing (the keys are: {keys}). Add it or correct its name.')
    return value


def transcript(row: Mapping[str, Any], *, strict: bool) -> str:
    text = required(row, "text") if strict else row.get("text")
    return "" if text is None else clean_text(string(text, "text"))


def clean_text(text: str) -> str:
    """Compose accents and collapse runs of white space. Case and punctuation stay."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def string(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise invalid(name, value, "a string in quotes")
    if not is_unicode(value):
        raise invalid(name, value, "valid Unicode text")
    return value


def label(value: object, name: str) -> str | None:
    """An id or a speaker, which corpora often write as a number."""
    if value is None or value == "":
        return None
    return str(value) if isinstance(value, int | float) else string(value, name)


def seconds(value: Any, name: str, *, minimum: float = 0.0) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number) or number < minimum:
        raise invalid(name, value, "seconds, such as 1.25")
    return number


def channel_numbers(value: object, name: str) -> tuple[int, ...]:
    items = value if isinstance(value, list) else [value]
    numbers = [str(item).removesuffix(".0") for item in items]
    if not numbers or not all(number.isdecimal() and len(number) < 5 for number in numbers):
        raise invalid(name, value, "a channel number, counted from 0")
    return tuple(map(int, numbers))


def invalid(name: str, value: object, expected: str) -> RowError:
    return RowError(f'"{name}" cannot be {reprlib.repr(value)}. Write it as {expected}.')
