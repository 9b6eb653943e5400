"""Read another library's config: each key is translated, known not to matter, or refused."""

import reprlib
from typing import Any, NoReturn, Self

from asrkit.errors import UserError, first_line
from asrkit.settings import describe, fits

FETCH_AGAIN = "Download or copy the model again."


def damaged(fault: str, cause: Exception) -> UserError:
    return UserError(f"{fault} ({first_line(cause)}). {FETCH_AGAIN}")


class Section:
    """A section of another library's config, which remembers the keys that have been read."""

    def __init__(self, values: Any, name: str, dropped: list[str] | None = None) -> None:
        if not isinstance(values, dict):
            raise UserError(
                f"its config has no {name.rstrip('.') or 'keys'}, so it is not a speech recogniser."
            )
        self.values, self.name = values, name
        self.seen: set[str] = set()
        self.dropped = [] if dropped is None else dropped

    def get(self, key: str, default: Any = None, kind: Any = object) -> Any:
        self.seen.add(key)
        if not fits(value := self.values.get(key, default), kind):
            self.refuse(key, describe(kind))
        return value

    def section(self, key: str) -> Self:
        return type(self)(self.get(key), f"{self.name}{key}.", self.dropped)

    def one_of(self, key: str, *allowed: Any) -> Any:
        """The value of `key`, which must be one of `allowed` and defaults to the first."""
        if (value := self.get(key, allowed[0])) not in allowed:
            self.refuse(key, " or ".join(map(str, allowed)))
        return value

    def only(self, **allowed: tuple[Any, ...]) -> None:
        for key, values in allowed.items():
            self.one_of(key, *values)

    def training_only(self, **neutral: Any) -> None:
        """Note in `dropped` the regularisers in use that asrkit lacks. Inference needs none."""
        for key, value in neutral.items():
            if self.get(key, value) not in (value, None):
                self.dropped.append(f"{self.name}{key}")

    def finish(self, *without_effect: str) -> None:
        if others := self.values.keys() - self.seen - set(without_effect):
            self.refuse(min(others, key=str), "models without it")

    def refuse(self, key: str, implemented: str) -> NoReturn:
        value: Any = self.values.get(key)
        is_word = isinstance(value, str) and value[:1].isalpha()  # "32" must not look like 32
        shown = value[:200] if is_word else reprlib.repr(value)
        raise UserError(
            f"{self.name}{key} is {shown if key in self.values else 'missing'}, and asrkit "
            f"implements only {implemented}. Use another model."
        )
