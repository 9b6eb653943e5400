"""The prompt of a language-conditioned model, such as Nemotron 3.5: one index for a language."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Literal, Self

from asrkit.settings import Count, CountOrZero, Range
from asrkit.text.prompts.fields import LANGUAGES, language_field
from asrkit.text.prompts.format import (
    Defaults,
    PromptError,
    folded,
    is_table,
    lacks_language,
    without_region,
)
from asrkit.types import Prompt

if TYPE_CHECKING:  # a model is built and trained without SentencePiece
    from asrkit.text.tokenizer import Tokenizer

AUTO = "auto"  # the model works out the language itself


Languages = Annotated[
    dict[str, int],
    Range("languages by name, each with an index", lambda x: is_table(x, CountOrZero)),
]


@dataclass(frozen=True)
class LanguageFormat:
    """A `PromptFormat` whose one token is an index for `model.conditioning`."""

    tokenizer: "Tokenizer"
    format: Literal["language"]
    size: Count  # of the one-hot vector, which has room for more languages
    languages: Languages  # several names may share an index
    defaults: Defaults = field(default_factory=dict)

    slots = LANGUAGES
    required = ()  # `auto` is right for any row, and without it `prompt` asks for a language

    def __post_init__(self) -> None:
        if not self.languages or max(self.languages.values()) >= self.size:
            raise ValueError(f"it needs languages, each with an index below {self.size}")

    def prompt(self, asked: Mapping[str, str], language: str | None = None) -> Prompt:
        name = asked_language(asked) or language or asked_language(self.defaults)
        if name is None and AUTO not in self.languages:
            raise PromptError(
                "the model needs to be told the language. Give the row a target_lang, or set "
                f"decoding.target_lang, as in decoding.target_lang={next(iter(self.languages))}."
            )
        if (known := self.find(name := name or AUTO)) is None:
            # The nearest come first, since a message has no room for all.
            nearest = sorted(self.languages, key=lambda x: (x != AUTO, x[:2] != name[:2].lower()))
            raise lacks_language("language", name, nearest)
        return Prompt((self.languages[known],), known, known)

    def find(self, name: str) -> str | None:
        """The model's own name: en-US for en_us, and ml-IN for ml if it has no other region."""
        if name in self.languages:
            return name
        found = [x for x in self.languages if folded(x) == folded(name)]
        found = found or [x for x in self.languages if without_region(x) == folded(name)]
        return found[0] if len({self.languages[x] for x in found}) == 1 else None

    def pieces_for(self, rows: Iterable[Mapping[str, str]]) -> list[str]:
        for row in rows:
            asked_language(row)  # refuses a translation
        return []

    def taught(self, rows: Iterable[Mapping[str, str]]) -> Self:
        layout = self
        for row in rows:
            name = row.get("target_lang") or row.get("source_lang") or language_field(row)
            if name not in (None, AUTO) and layout.find(name) is None:
                layout = replace(layout, languages=layout.languages | {name: layout.free(name)})
        return layout

    def free(self, name: str) -> int:
        """The highest unused index: published models may have trained a gap lower down."""
        taken = set(self.languages.values())
        if len(taken) == self.size:
            raise PromptError(
                f"All {self.size} of the model's language prompts are taken, so {name[:40]!r} "
                "cannot be added. Give its rows the target_lang of a language that you do not need."
            )
        return next(index for index in reversed(range(self.size)) if index not in taken)


def asked_language(fields: Mapping[str, str]) -> str | None:
    """NeMo's field is target_lang. A source_lang does as well, if the two do not disagree."""
    source, target = fields.get("source_lang"), fields.get("target_lang")
    if source and target and len({without_region(source), without_region(target)} - {AUTO}) > 1:
        raise PromptError(
            f"source_lang is {source[:40]!r} and target_lang is {target[:40]!r}, but this model "
            "does not translate. Give one language."
        )
    return target or source
