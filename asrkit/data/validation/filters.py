"""The `filter` keys of `asrkit check`, which drop sound rows whose text is in doubt."""

import math
from contextlib import suppress
from dataclasses import dataclass

from asrkit.data.records import Utterance
from asrkit.errors import UserError
from asrkit.settings import Fraction, Positive

RATE = "chars_per_second"


@dataclass(frozen=True)
class Filters:
    """Each key is `min_` or `max_` and the name of what it bounds. A row at the bound is kept."""

    min_confidence: Fraction | None = None
    max_wer: Fraction | None = None
    max_cer: Fraction | None = None
    min_chars_per_second: Positive | None = None
    max_chars_per_second: Positive | None = None

    def __post_init__(self) -> None:
        if (self.min_chars_per_second or 0) > (self.max_chars_per_second or math.inf):
            raise ValueError(f"min_{RATE} is above max_{RATE}, so no row is left. Swap them")

    @property
    def bounds(self) -> dict[str, float]:
        """Those that are set, by key."""
        return {key: bound for key, bound in vars(self).items() if bound is not None}

    def dropping(self, row: Utterance) -> str | None:
        """The first key that drops the row, whose duration must be known."""
        failed = []
        for key, bound in self.bounds.items():
            side, _, name = key.partition("_")
            value = speaking_rate(row) if name == RATE else field_of(row, name, key)
            if value < bound if side == "min" else value > bound:
                failed.append(key)
        return next(iter(failed), None)


def speaking_rate(row: Utterance) -> float:
    """Characters a second, with the spaces."""
    return len(row.text) / row.duration if row.duration else math.inf


def field_of(row: Utterance, name: str, key: str) -> float:
    value = (row.fields or {}).get(name)
    if value is None:
        which = "" if name == "confidence" else ", for rows that have a reference"
        raise UserError(
            f'{row.origin}: filter.{key} needs "{name}", and the row has none. `asrkit transcribe '
            f"--format manifest` and `asrkit evaluate -o` add it{which}. Or leave the key out."
        )
    with suppress(TypeError, ValueError, OverflowError):  # a table's numbers are text
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    raise UserError(
        f'{row.origin}: filter.{key} needs a number as "{name}", such as 0.9. Correct the row.'
    )
