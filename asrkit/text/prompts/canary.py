"""The prompts of NeMo's Canary models: `canary`, and the later `canary2`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Self

from asrkit.text.prompts.fields import LANGUAGES
from asrkit.text.prompts.format import (
    TRAIN_ON_IT,
    Defaults,
    PromptError,
    lacks_language,
    listed,
    without_region,
)
from asrkit.types import Prompt

if TYPE_CHECKING:  # a model is built and trained without SentencePiece
    from asrkit.text.tokenizer import Tokenizer

END, PADDING = "<|endoftext|>", "<pad>"
# A code such as en, yue or pt-BR, and none of the other tokens that look like one.
LANGUAGE = re.compile(r"<\|(?!(?:pnc|itn|unk)\|)([a-z]{2,3}(?:[-_][A-Za-z0-9]+)*)\|>")
SWITCHES = {"pnc": "yes", "itn": "no", "timestamp": "no", "diarize": "no"}  # with their defaults
YES, NO = ("yes", "true", "1", "1.0"), ("no", "false", "0", "0.0")
TASKS = dict.fromkeys(["asr", "transcribe"], "transcribe")
TASKS |= dict.fromkeys(["ast", "translate", "s2t_translation"], "translate")


@dataclass(frozen=True)
class CanaryFormat:
    """A `PromptFormat` whose tokens are in the vocabulary, and start the decoder's sequence."""

    tokenizer: "Tokenizer"
    format: Literal["canary", "canary2"]
    # Published tokenizers have tokens for more languages than were trained. None allows them all.
    source_langs: list[str] | None = None
    target_langs: list[str] | None = None
    defaults: Defaults = field(default_factory=dict)
    takes_context: bool = True  # if not, no training row had a decodercontext

    @property
    def slots(self) -> tuple[str, ...]:
        if self.format == "canary":
            return "source_lang", "target_lang", "task", "pnc"
        return "source_lang", "target_lang", "emotion", "decodercontext", *SWITCHES

    @property
    def required(self) -> tuple[str, ...]:
        return self.slots if self.format == "canary" else self.slots[:2]

    def prompt(self, asked: Mapping[str, str], language: str | None = None) -> Prompt:
        slots = self.completed(asked, language)
        source, target = slots["source_lang"], slots["target_lang"]
        for name, known in (("source_lang", self.sources), ("target_lang", self.targets)):
            if slots[name] not in known:
                raise lacks_language(name, slots[name], known)
        tokens = self.special_tokens(slots)
        for name, token in tokens.items():
            if token not in self.pieces:
                raise PromptError(
                    f"the model has no token {token}, so it was not trained with "
                    f"{name}={slots.get(name)}. Ask for another, or {TRAIN_ON_IT}."
                )
        first, *others = tokens.values()
        context = slots.get("decodercontext", "") if self.format == "canary2" else ""
        if context and not self.takes_context:
            raise PromptError(
                f"the model was not trained with a decodercontext. Leave it out, or {TRAIN_ON_IT}."
            )
        ids = self.tokenizer.encode(f"{first}{context}{''.join(others)}", target)
        return Prompt(tuple(ids), source, target, self.no_text)

    def completed(self, asked: Mapping[str, str], language: str | None = None) -> dict[str, str]:
        """A language that is asked for alone is transcribed, unless the default translates."""
        slots = {"source_lang": "en", "emotion": "emo:undefined"} | SWITCHES | self.defaults
        if language and not asked.keys() & LANGUAGES:
            asked = {**asked, "source_lang": self.source_for(language)}
        if slots.setdefault("target_lang", slots["source_lang"]) == slots["source_lang"]:
            slots["target_lang"] = asked.get("source_lang", slots["source_lang"])
        return slots | dict(asked)

    def source_for(self, language: str) -> str:
        """The model's code for a row's `lang` or `language`, which may have a region."""
        code = "en" if language.lower() == "english" else language  # as lhotse's recipes write it
        if found := next((x for x in (code, without_region(code)) if x in self.sources), None):
            return found
        raise PromptError(
            f"the row's language is {language[:40]!r}, and the model has {listed(self.sources)}. "
            "Give its code in source_lang or decoding.source_lang, or use another model."
        )

    def special_tokens(self, slots: Mapping[str, str]) -> dict[str, str]:
        """In the prompt's order, by the field that chooses each."""
        names = {"start": "startoftranscript", "source_lang": slots["source_lang"]}
        if self.format == "canary":
            names |= {"task": task_of(slots), "target_lang": slots["target_lang"]}
            names |= {"pnc": switch("pnc", slots["pnc"])}
        else:
            emotion = f"emo:{slots['emotion'].removeprefix('emo:')}"
            first = {"context": "startofcontext", "start": names["start"], "emotion": emotion}
            names = first | names | {"target_lang": slots["target_lang"]}
            names |= {name: switch(name, slots[name]) for name in SWITCHES}
        return {name: f"<|{token}|>" for name, token in names.items()}

    def pieces_for(self, rows: Iterable[Mapping[str, str]]) -> list[str]:
        complete = [*map(self.completed, rows)]
        for name in (row[x] for row in complete for x in LANGUAGES):
            if not language_of_token(f"<|{name}|>"):
                raise PromptError(
                    f"{name[:40]!r} is no language's code. Write one such as en or pt-BR."
                )
        tokens = (x for row in complete for x in self.special_tokens(row).values())
        return [*dict.fromkeys([PADDING, END, *tokens])]

    def taught(self, rows: Iterable[Mapping[str, str]]) -> Self:
        rows = list(rows)

        def joined(known: list[str] | None, name: str) -> list[str] | None:
            return None if known is None else [*dict.fromkeys([*known, *(x[name] for x in rows)])]

        return replace(
            self,
            source_langs=joined(self.source_langs, "source_lang"),
            target_langs=joined(self.target_langs, "target_lang"),
            takes_context=self.takes_context or any("decodercontext" in row for row in rows),
        )

    @cached_property
    def pieces(self) -> set[str]:
        return set(self.tokenizer.pieces)

    @cached_property
    def sources(self) -> list[str]:
        return self.languages if self.source_langs is None else self.source_langs

    @cached_property
    def targets(self) -> list[str]:
        return self.languages if self.target_langs is None else self.target_langs

    @cached_property
    def languages(self) -> list[str]:
        return [*filter(None, map(language_of_token, self.tokenizer.pieces))]

    @cached_property
    def no_text(self) -> tuple[int, ...]:
        """NeMo encodes a text with its end, and a unified tokenizer starts that with a space."""
        return tuple(self.tokenizer.encode(END)[:-1])


def language_of_token(piece: str) -> str | None:
    return match[1] if (match := LANGUAGE.fullmatch(piece)) else None


def switch(name: str, value: str) -> str:
    if value.lower() in (*YES, name):
        return name
    if value.lower() in (*NO, f"no{name}"):
        return f"no{name}"
    raise PromptError(f"{name} is {value[:40]!r}. Write yes or no.")


def task_of(slots: Mapping[str, str]) -> str:
    implied = "transcribe" if slots["source_lang"] == slots["target_lang"] else "translate"
    if TASKS.get(given := slots.get("task", implied)) != implied:
        raise PromptError(
            f"the task is {given[:40]!r}, from {slots['source_lang']} to {slots['target_lang']}. "
            "Write asr for one language, and ast for two."
        )
    return implied
