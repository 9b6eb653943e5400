"""What a layout of prompts offers. The section `model.prompt` of a config names one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Protocol, Self

from asrkit.errors import UserError
from asrkit.settings import Range, fits
from asrkit.types import Prompt

if TYPE_CHECKING:  # a model is built and trained without SentencePiece
    from asrkit.text.tokenizer import Tokenizer

MOST_SHOWN = 30
TRAIN_ON_IT = "train on rows that have it (in fine-tuning, with vocabulary=extend)"


def is_table(table: Any, kind: Any) -> bool:
    return (
        isinstance(table, dict)
        and fits([*table], list[str])
        and fits([*table.values()], list[kind])
    )


Defaults = Annotated[
    dict[str, str], Range("fields with text for values", lambda x: is_table(x, str))
]


class PromptError(UserError):
    """A bad prompt's "cause. Remedy.". The code that knows its row adds the file and line."""


class PromptFormat(Protocol):
    """A frozen dataclass of the model's tokenizer and of the keys of `model.prompt`.

    Its methods take fields as `prompt_fields` gives them.
    """

    @property
    def tokenizer(self) -> "Tokenizer": ...

    @property
    def defaults(self) -> dict[str, str]:
        """The fields of an utterance for which neither its row nor a key gives them."""

    @property
    def slots(self) -> tuple[str, ...]:
        """The fields that it reads."""

    @property
    def required(self) -> tuple[str, ...]:
        """Those for which training takes no default, since a wrong one would be learnt."""

    def prompt(self, asked: Mapping[str, str], language: str | None = None) -> Prompt:
        """`language` is the row's `language_field`. What the model lacks raises `PromptError`."""

    def pieces_for(self, rows: Iterable[Mapping[str, str]]) -> list[str]:
        """What a tokenizer must have as whole pieces, for the prompts of `rows`."""

    def taught(self, rows: Iterable[Mapping[str, str]]) -> Self:
        """A copy that takes the languages of `rows` too. Each has the `required` fields."""


def lacks_language(name: str, language: str, known: Sequence[str]) -> PromptError:
    return PromptError(
        f"the model has no {name} {language[:40]!r}. Choose from {listed(known)}, or {TRAIN_ON_IT}."
    )


def listed(languages: Sequence[str]) -> str:
    more = f" and {len(languages) - MOST_SHOWN} more" if len(languages) > MOST_SHOWN else ""
    return ", ".join(languages[:MOST_SHOWN]) + more


def folded(language: str) -> str:
    return language.lower().replace("_", "-")


def without_region(language: str) -> str:
    return folded(language).partition("-")[0]
