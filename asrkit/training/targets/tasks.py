"""The tasks of a run's rows, which decide a new model's prompts and are checked before a step."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.corpus import Corpus
from asrkit.data.records import Utterance
from asrkit.errors import UserError
from asrkit.evaluation.prompts import PROMPTS_SHOWN, describe_prompt
from asrkit.heads import heads_of
from asrkit.text.prompts.fields import (
    LANGUAGES,
    PROMPTING,
    asks_to_translate,
    language_field,
    prompt_fields,
)
from asrkit.text.prompts.format import PromptError, PromptFormat
from asrkit.text.prompts.prompter import Prompter, prompt_format, section_of
from asrkit.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

UNTRAINED = {"source_langs": [], "target_langs": [], "takes_context": False}


@dataclass(frozen=True)
class Tasks:
    """The different prompts and languages of some rows. All contexts count as one."""

    first_rows: list[Utterance]  # of each task
    of_rows: list[np.ndarray]  # for each corpus, the number of each row's task, or -1

    @classmethod
    def of(cls, corpora: Sequence[tuple[Corpus, np.ndarray]]) -> Self:
        numbers: dict[Any, int] = {}
        first_rows, of_rows = list[Utterance](), []
        for corpus, rows in corpora:
            of_rows.append(own := np.full(len(corpus), -1, np.int32))
            for row in rows.tolist():
                fields = prompt_fields((utterance := corpus[row]).fields)
                has_context = bool(fields.pop("decodercontext", None))
                key = language_field(utterance.fields), has_context, *fields.items()
                own[row] = numbers.setdefault(key, len(numbers))
                if len(numbers) > len(first_rows):
                    first_rows.append(utterance)
        return cls(first_rows, of_rows)

    @property
    def counts(self) -> list[int]:
        return np.bincount(np.concatenate(self.of_rows) + 1)[1:].tolist()

    def asked(self, given: Mapping[str, str]) -> list[dict[str, str]]:
        """Each task's fields, with `given` for those that its rows lack."""
        return [{**given, **prompt_fields(row.fields)} for row in self.first_rows]

    def need_prompts(self, given: Mapping[str, str]) -> bool:
        return bool(given) or any(PROMPTING & fields.keys() for fields in self.asked(given))

    def refuse_missing_fields(self, layout: PromptFormat, given: Mapping[str, str]) -> None:
        for row, fields in zip(self.first_rows, self.asked(given), strict=True):
            if missing := [name for name in layout.required if name not in fields]:
                keys = " ".join(f"decoding.{name}=VALUE" for name in missing)
                raise UserError(
                    f"{row.origin}: it has no {' or '.join(missing)}, which the model's prompt "
                    f"needs. Add that to the row, or give all such rows one with {keys}."
                )

    def refuse_several(self, given: Mapping[str, str]) -> None:
        """For a decoder without prompt tokens, which would have to guess what each row wants."""
        asked = [{x: fields.get(x) for x in PROMPTING} for fields in self.asked(given)]
        for row, fields in zip(self.first_rows, asked, strict=True):
            if fields != asked[0]:
                raise UserError(
                    f"{row.origin}: its prompt is not that of {self.first_rows[0].origin}, and "
                    "this model takes none. vocabulary=extend adds the tokens of prompts."
                )

    def are_taken_by(self, bundle: ModelBundle, given: Mapping[str, str]) -> bool:
        try:
            return bool(bundle.prompter(given).prompts(row.fields for row in self.first_rows))
        except UserError:
            return False

    def check(self, prompter: Prompter) -> None:
        """Refuse the first row whose prompt is not whole, or is not one that the model takes."""
        assert prompter.format is not None
        self.refuse_missing_fields(prompter.format, prompter.given)
        for row in self.first_rows:
            prompter.prompt(row.fields, row.origin)


def first_section(section: Any, tasks: Tasks, given: Mapping[str, str]) -> Any:
    """`model.prompt` for a vocabulary that is new, and so has no language yet."""
    if not isinstance(section, Mapping):
        return section
    if taken := section.keys() & {*UNTRAINED, "defaults"}:
        raise UserError(f"model.prompt.{min(taken)} comes from data.train. Leave it out.")
    asked = tasks.asked(given)

    def preference(number: int) -> tuple[bool, int]:
        fields = asked[number]
        return fields.get("source_lang") == fields.get("target_lang"), counts[number]

    counts = tasks.counts
    usual = asked[max(range(len(asked)), key=preference)]
    # Any other default would change the prompt of the rows that lack the field.
    names = [x for x in usual if x not in ("task", "decodercontext") and all(x in y for y in asked)]
    defaults = {name: usual[name] for name in names}
    return {**section, **UNTRAINED, "defaults": defaults}


def taught_section(
    section: Any, tokenizer: Tokenizer, tasks: Tasks, given: Mapping[str, str]
) -> tuple[dict[str, Any], list[str]]:
    """`model.prompt` with the languages of `tasks`, and the pieces that their prompts need."""
    layout = prompt_format(section, tokenizer)
    assert layout is not None
    tasks.refuse_missing_fields(layout, given)
    rows = zip(tasks.first_rows, tasks.asked(given), strict=True)
    layout = layout.taught({"lang": language_field(row.fields) or "", **x} for row, x in rows)
    pieces = []
    for row, fields in zip(tasks.first_rows, tasks.asked(given), strict=True):
        try:
            pieces += layout.pieces_for([fields])
        except PromptError as error:
            raise PromptError(f"{row.origin}: {error}") from None
    return section_of(layout), [*dict.fromkeys(pieces)]


def with_defaults_given(section: Any, tasks: Tasks, given: Mapping[str, str]) -> Any:
    """The run's keys become the model's defaults, so that `evaluate` asks what validation did."""
    if not section:
        return section
    defaults = dict(section.get("defaults", {}))
    if keys := given.keys() & LANGUAGES:
        # A key for one language takes the other from the rows that it serves.
        rows = (prompt_fields(row.fields) for row in tasks.first_rows)
        served = next((fields for fields in rows if not keys & fields.keys()), {})
        defaults = {name: x for name, x in defaults.items() if name not in LANGUAGES}
        defaults |= {name: served[name] for name in LANGUAGES if name in served}
    # A task follows from the languages, which a later command may change.
    return section | {"defaults": defaults | {k: x for k, x in given.items() if k != "task"}}


def log_tasks(tasks: Tasks, bundle: ModelBundle, prompter: Prompter) -> None:
    rows = Counter[str]()
    for row, count in zip(tasks.first_rows, tasks.counts, strict=True):
        rows[describe_prompt(prompter, row.fields)] += count
    default = "none"
    with suppress(PromptError):  # a language-conditioned model may need to be told
        default = describe_prompt(bundle.prompter(), None)
    log.info(f"Prompts    the model's default is {default}")
    for prompt, count in rows.most_common(PROMPTS_SHOWN):
        log.info(f"           {count:,} utterances with {prompt}")
    if len(rows) > PROMPTS_SHOWN:
        log.info(f"           and {len(rows) - PROMPTS_SHOWN:,} more prompts")
    idle = [head.title for head in heads_of(bundle.model).values() if not head.takes_prompt]
    if idle and all(prompter.prompt(row.fields).translates for row in tasks.first_rows):
        log.warning(
            f"Every training row translates, so the {' and '.join(idle)} head will learn nothing. "
            "Add rows that transcribe, or leave that head out."
        )


def warn_if_prompts_are_ignored(rows: Sequence[Utterance]) -> None:
    """For a model that takes none. It may still learn one task, even a translation."""
    if row := next((x for x in rows if asks_to_translate(prompt_fields(x.fields))), None):
        log.warning(
            f"{row.origin}: the row asks for a translation, but this model takes no "
            "prompt, so source_lang and target_lang are ignored. For a model that takes them, "
            "train with heads=attention, or fine-tune a Canary."
        )
