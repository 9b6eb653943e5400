"""A row's prompt: its own fields, then the user's keys, then the model's defaults."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from asrkit.errors import UserError
from asrkit.settings import construct
from asrkit.text.prompts.canary import CanaryFormat
from asrkit.text.prompts.fields import Fields, language_field, prompt_fields
from asrkit.text.prompts.format import PromptError, PromptFormat
from asrkit.text.prompts.language import LanguageFormat
from asrkit.text.tokenizer import Tokenizer
from asrkit.types import Prompt

FORMATS: dict[str, Callable[..., PromptFormat]] = {
    "canary": CanaryFormat,
    "canary2": CanaryFormat,
    "language": LanguageFormat,
}
MOST_CACHED = 4096  # prompts; with a context, each row may have its own


def prompt_format(section: Any, tokenizer: Tokenizer) -> PromptFormat | None:
    """From the section `model.prompt`, which a model that takes no prompt lacks."""
    if section is None:
        return None
    name = section.get("format") if isinstance(section, Mapping) else section
    if not isinstance(section, Mapping) or not isinstance(name, str) or name not in FORMATS:
        raise UserError(f"model.prompt.format cannot be {name!r}. Choose {' or '.join(FORMATS)}.")
    return construct(FORMATS[name], section, "model.prompt", tokenizer=tokenizer)


def section_of(layout: Any) -> dict[str, Any]:
    """The reverse of `prompt_format`."""
    return {x.name: getattr(layout, x.name) for x in fields(layout) if x.name != "tokenizer"}


@dataclass(frozen=True)
class Prompter:
    """Makes the prompts of one model. For a model that takes none, it makes none."""

    format: PromptFormat | None = None
    given: Mapping[str, str] = field(default_factory=dict)  # by the `decoding` keys
    cache: dict[Any, Prompt] = field(default_factory=dict, init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in self.given:
            if self.format is None:
                raise UserError(
                    f"decoding.{name} is part of a prompt, and this model takes none. Leave it "
                    "out, or use a model that was trained with prompts, such as a Canary."
                )
            if name not in self.format.slots:
                raise UserError(
                    f"decoding.{name} has no effect: this model's prompt has only "
                    f"{', '.join(self.format.slots)}. Leave it out."
                )

    def asked(self, row: Fields | None) -> dict[str, str]:
        return {**self.given, **prompt_fields(row)}

    def prompt(self, row: Fields | None, origin: str = "") -> Prompt:
        """Of a model that takes prompts. An error begins with `origin`, the row's place."""
        assert self.format is not None
        asked, language = self.asked(row), language_field(row)
        if (key := (language, *asked.items())) not in self.cache:
            if len(self.cache) == MOST_CACHED:
                self.cache.clear()
            try:
                self.cache[key] = self.format.prompt(asked, language)
            except PromptError as error:
                keys = " ".join(f"decoding.{name}={x}" for name, x in self.given.items())
                place = origin if prompt_fields(row) or not keys else keys
                raise PromptError(f"{place or 'The prompt'}: {error}") from None
        return self.cache[key]

    def prompts(self, rows: Iterable[Fields | None]) -> list[Prompt]:
        return [*map(self.prompt, rows)] if self.format else []

    def language(self, row: Fields | None) -> str | None:
        """That of the row's text, by which an aggregate tokenizer encodes it."""
        if self.format:
            return self.prompt(row).target_lang
        return prompt_fields(row).get("target_lang") or language_field(row)
