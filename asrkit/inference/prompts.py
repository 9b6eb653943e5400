"""The prompts of the rows to be decoded, checked before any of them is."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from asrkit.data.records import Utterance
from asrkit.errors import UserError, did_you_mean
from asrkit.heads import Head
from asrkit.settings import construct
from asrkit.text.aggregate import AggregateTokenizer
from asrkit.text.prompts.fields import (
    LANGUAGES,
    NAMES,
    Fields,
    PromptKeys,
    asks_to_translate,
    prompt_fields,
)
from asrkit.text.prompts.prompter import Prompter
from asrkit.text.tokenizer import Tokenizer
from asrkit.types import Prompt

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptCheck:
    """Refuses the prompts that a model lacks, or that its chosen `head` cannot follow."""

    prompter: Prompter
    head: Head
    is_rescored: bool = False  # by a head that reads the prompt
    warns: bool = True  # on one rank
    warned: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        if not (given := self.prompter.given):
            return
        # Whether a task suits the languages shows only with a row's own.
        replace(self.prompter, given={k: x for k, x in given.items() if k != "task"}).prompt(None)
        unread = [name for name in given if name not in (*LANGUAGES, "task")]
        if unread and not self.is_read:
            raise UserError(
                f"decoding.{unread[0]} has no effect on the {self.head.title} head, which reads no "
                "prompt. Leave it out, or choose another decoding.head."
            )

    @property
    def is_read(self) -> bool:
        """Whether a head reads the whole prompt, and not only its languages."""
        return self.head.takes_prompt or self.is_rescored

    def with_keys(self, keys: Mapping[str, Any]) -> Self:
        """A copy in which `keys`, from a call in Python, replace those that were given."""
        if unknown := [key for key in keys if key not in NAMES]:
            raise UserError(
                f"This call takes no {unknown[0]}=.{did_you_mean(unknown[0], NAMES)} Beside its "
                f"own arguments it takes {', '.join(NAMES)}. Give other keys to `asrkit.load`."
            )
        given = {**self.prompter.given, **construct(PromptKeys, keys, "decoding").prompt_fields}
        return replace(self, prompter=replace(self.prompter, given=given))

    def prompt(self, row: Fields | None = None, origin: str = "") -> Prompt | None:
        """That of a row at `origin`, or of audio that has no row. None if the model takes none."""
        if self.prompter.format is None:
            return None
        prompt = self.prompter.prompt(row, origin)
        if prompt.translates and not self.head.takes_prompt:
            remedy = (
                "Leave decoding.rescore out" if self.is_rescored else "Choose another decoding.head"
            )
            raise UserError(
                f"{asks_for(prompt, origin)}, and the {self.head.title} head only transcribes. "
                f"{remedy}, or {to_transcribe(prompt, row)}."
            )
        return prompt

    def for_arrays(self, count: int) -> list[Prompt]:
        """The prompts of `count` clips that have no rows."""
        return [prompt] * count if count and (prompt := self.prompt()) else []

    def check(self, rows: Iterable[Utterance], *, has_arrays: bool = False) -> None:
        used = set(self.prompter.given) if has_arrays and self.prompt() else set()
        overruled = set[str]()
        for row in rows:
            own = prompt_fields(row.fields)
            for name in self.prompter.given:
                (overruled if name in own else used).add(name)
            if self.prompt(row.fields, row.origin) is None and asks_to_translate(own):
                self.warn_once(
                    "translation",
                    f"{row.origin}: the row asks for a translation, but this model takes no "
                    "prompt. It decodes every row as it was trained to.",
                )
        for name in sorted(overruled - used):
            self.warn_once(
                name,
                f"decoding.{name} has no effect: every row has its own {name}, which comes first.",
            )

    def warn_once(self, topic: str, message: str) -> None:
        if self.warns and topic not in self.warned:
            self.warned.add(topic)
            log.warning("%s", message)


def text_language(prompter: Prompter, tokenizer: Tokenizer, row: Utterance) -> str | None:
    """The language in which to encode the row's text. One that the model lacks is refused."""
    if prompter.format:
        prompter.prompt(row.fields, row.origin)
    return part_for(tokenizer, row, prompter.language(row.fields))


def part_for(tokenizer: Tokenizer, row: Utterance, language: str | None) -> str | None:
    """For an aggregate tokenizer, its part for `language`, or else one for the row's whole text."""
    if not isinstance(tokenizer, AggregateTokenizer):
        return language
    try:
        return tokenizer.language_for(row.text, language)
    except UserError as error:
        raise UserError(f"{row.origin}: {error}") from None


def asks_for(prompt: Prompt, origin: str) -> str:
    """How a message begins that refuses a translation."""
    subject = f"{origin}: its prompt" if origin else "The prompt"
    return f"{subject} asks for a translation from {prompt.source_lang} to {prompt.target_lang}"


def to_transcribe(prompt: Prompt, row: Fields | None) -> str:
    """The remedy that makes a translation a transcript. No key can, if the row itself asks."""
    if "target_lang" in prompt_fields(row):
        return "leave out the rows that translate"
    return f"set decoding.target_lang={prompt.source_lang}"
