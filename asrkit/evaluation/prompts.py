"""Which rows of a corpus a head is scored on, and under which prompts."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

from asrkit.data.corpus import Corpus
from asrkit.heads import HEADS
from asrkit.inference.recognizer import Recognizer
from asrkit.logs import printable
from asrkit.text.prompts.fields import Fields
from asrkit.text.prompts.format import PromptError
from asrkit.text.prompts.prompter import Prompter

PROMPTS_SHOWN = 12


def rows_for_head(recognizer: Recognizer, corpus: Corpus) -> Corpus:
    """Without the translations, if the head only transcribes and some rows are then left."""
    prompter = recognizer.prompter
    if not prompter.format or HEADS[recognizer.head].takes_prompt:
        return corpus
    kept = [x for x in corpus if not prompter.prompt(x.fields, x.origin).translates]
    return replace(Corpus.of(kept), path=corpus.path) if 0 < len(kept) < len(corpus) else corpus


def describe_prompt(prompter: Prompter, row: Fields | None, *, whole: bool = True) -> str:
    """The languages, and if `whole`, `pnc` and any other field that was asked for."""
    prompt, slots = prompter.prompt(row), prompter.format.slots if prompter.format else ()
    shown = {"source_lang": prompt.source_lang, "target_lang": prompt.target_lang}
    if whole:
        if "pnc" in slots:
            shown["pnc"] = "no"
            with suppress(PromptError):  # a model that never learnt pnc has no token for it
                if prompter.prompt({**(row or {}), "pnc": "yes"}) == prompt:
                    shown["pnc"] = "yes"
        for name, value in prompter.asked(row).items():
            if name in slots and name not in shown:
                shown[name] = "..." if name == "decodercontext" else value  # it may differ by row
    return " ".join(f"{name}={value}" for name, value in shown.items())


def prompt_lines(prompts: Counter[str]) -> list[str]:
    lines = [f"prompt of {n:,}: {printable(x)}" for x, n in prompts.most_common(PROMPTS_SHOWN)]
    if len(prompts) == 1:
        return [f"prompt: {printable(*prompts)}"]
    more = len(prompts) - len(lines)
    return [*lines, f"and {more:,} more prompts"] if more else lines
