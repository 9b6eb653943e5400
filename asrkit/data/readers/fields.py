"""Turn the raw values of a row into those of an utterance, or raise `RowError`."""

import math
import re
import reprlib
import textwrap
import unicodedata
from collections.abc import Mapping
from typing import Any

from asrkit.data.readers.lines import is_unicode
from asrkit.data.records import RowError

MAX_TRANSCRIPT_LENGTH = 10_000  # characters: over 30 a second for the longest utterance
MAX_LONG_TRANSCRIPT_LENGTH = 5_000_000  # of a whole recording: about a hundred hours of speech
_SPEEDS = (0.1, 10.0)
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")

# Each is true with a model, which decides what a row must have, and without one.
USE_FEATURES = (
    "Give data with audio, or use a model that takes stored features. Where there is no model "
    "yet, pass features=precomputed."
)


def required(row: Mapping[str, Any], key: str) -> Any:
    value = row.get(key)
    if value is None:
        if key in row:
            raise RowError(f'"{key}" is null. Give it a value or remove the row.')
        keys = textwrap.shorten(", ".join(row), 120, placeholder=" ...") or "none"
        raise RowError(f'"{key}" is missing (the keys are: {keys}). Add it or correct its name.')
    return value


def transcript(row: Mapping[str, Any], *, strict: bool, is_long: bool = False) -> str:
    text = required(row, "text") if strict else row.get("text")
    if type(text) is int:  # a spreadsheet's export of "42"
        text = str(text)
    return "" if text is None else clean_text(string(text, "text"), is_long)


def clean_text(text: str, is_long: bool = False) -> str:
    """Compose accents and collapse runs of white space. Case and punctuation stay."""
    if len(text) > (limit := MAX_LONG_TRANSCRIPT_LENGTH if is_long else MAX_TRANSCRIPT_LENGTH):
        raise RowError(
            f"the transcript has {len(text):,} characters, and the limit is {limit:,}. Cut the "
            f"recording into {'parts' if is_long else 'utterances, as `asrkit segment` does'}."
        )
    if text.isascii() and text.isprintable() and "  " not in text:  # most are, and it is quicker
        return text.strip()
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


def seconds(value: Any, name: str, *, minimum: float = 0.0, decimal_comma: bool = False) -> float:
    """`decimal_comma` says that 1,250 is one and a quarter, which is otherwise left to the user."""
    if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value := value.strip()):
        if not decimal_comma and _MAYBE_THOUSANDS.fullmatch(value):
            raise RowError(
                f'"{name}" is {value}, whose comma may mark decimals or thousands. '
                f"Write {value.replace(',', '.')} or {value.replace(',', '')}."
            )
        value = value.replace(",", ".")
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number) or number < minimum:
        raise invalid(name, value, "seconds, such as 1.25")
    return number


def speed(value: object) -> float:
    if not isinstance(value, int | float) or not _SPEEDS[0] <= value <= _SPEEDS[1]:
        raise invalid("speed", value, "a factor, such as 1.1")
    return value


def whole_number(value: object, name: str) -> int:
    digits = str(value).removesuffix(".0")
    if not digits.isdecimal() or len(digits) > 12:
        raise invalid(name, value, "a whole number, counted from 0")
    return int(digits)


def channel_numbers(value: object, name: str) -> tuple[int, ...]:
    items = value if isinstance(value, list) and value else [value]
    return tuple(whole_number(item, name) for item in items)


def invalid(name: str, value: object, expected: str) -> RowError:
    return RowError(f'"{name}" cannot be {reprlib.repr(value)}. Write it as {expected}.')
