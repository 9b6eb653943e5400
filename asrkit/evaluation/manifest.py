"""Hypotheses as data: the input's rows, each with its prediction, confidence and errors."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from asrkit.data.corpus import Corpus
from asrkit.data.readers.nemo import manifest_line
from asrkit.data.records import Skipped, Utterance
from asrkit.errors import UserError
from asrkit.evaluation.result import Result
from asrkit.inference.transcript import OF_A_HYPOTHESIS, Outcome, Transcript, mean_confidence
from asrkit.limits import LONGEST_UTTERANCE_SECONDS
from asrkit.logs import escape_controls
from asrkit.metrics.error_counts import Score
from asrkit.text.prompts.fields import LANGUAGES, prompt_fields
from asrkit.text.prompts.prompter import Prompter

log = logging.getLogger(__name__)


def manifest_lines(
    corpus: Corpus, outcomes: Sequence[Outcome], prompter: Prompter, result: Result | None
) -> Iterator[str]:
    """A line for each row. `result` has those with a reference, and the rest get pseudo-labels."""
    errors, too_long = error_fields(result) if result else {}, 0
    for number, (row, outcome) in enumerate(zip(corpus, outcomes, strict=True)):
        row = row._replace(fields=own_fields(row))
        if isinstance(outcome, UserError):
            row = skipped(row, f"{Skipped.NOT_DECODED}{outcome}")
        elif number in errors:
            row = with_fields(with_hypothesis(row, outcome, prompter), errors[number])
        else:
            row = pseudo_labelled(row, outcome, prompter)
            too_long += row.duration > LONGEST_UTTERANCE_SECONDS
        yield escape_controls(manifest_line(row).decode().removesuffix("\n")) + "\n"
    if too_long:
        log.warning(
            f"{corpus.path}: no training takes rows of over {LONGEST_UTTERANCE_SECONDS:g} s, and "
            f"it has {too_long:,}. `asrkit segment` cuts long recordings into utterances."
        )


def error_fields(result: Result) -> dict[int, dict[str, Any]]:
    """By row. They add up to the normalised figures where there are any, or else to the raw."""
    scored = result.normalized or result.raw
    # A row that the normaliser leaves out counts for nothing.
    scores = dict.fromkeys(result.raw.rows, Score())
    scores.update(zip(scored.rows, scored.comparison.scores, strict=True))
    steps = result.normalized.steps if result.normalized else None
    return {
        row: {
            "words": score.words.reference_length,
            "errors": score.words.errors,
            "wer": score.words.rate,
            "cer": score.characters.rate,
            "normalizers": steps,
        }
        for row, score in scores.items()
    }


def own_fields(row: Utterance) -> dict[str, Any]:
    """Without what an earlier decoding has added."""
    fields = dict(row.fields or {})
    if str(fields.get(Skipped.KEY)).startswith(Skipped.NOT_DECODED):
        del fields[Skipped.KEY]
    stale = OF_A_HYPOTHESIS if "pred_text" in fields else ()
    return {name: value for name, value in fields.items() if name not in stale}


def with_hypothesis(row: Utterance, found: Transcript, prompter: Prompter) -> Utterance:
    """The row also says which languages were asked for, since `asrkit score` has no model."""
    added: dict[str, Any] = {"pred_text": found.text, "confidence": mean_confidence(found.words)}
    if prompter.format:
        prompt = prompter.prompt(row.fields)
        added |= {"source_lang": prompt.source_lang, "target_lang": prompt.target_lang}
    elif prompt_fields(row.fields).keys() & LANGUAGES:
        added["prompted"] = False
    return with_fields(row, added | ({"fault": found.fault} if found.fault else {}))


def pseudo_labelled(row: Utterance, found: Transcript, prompter: Prompter) -> Utterance:
    """It keeps the prompt under which its text was written. Training leaves a faulty text out."""
    row = row._replace(text=found.text, fields={**prompter.given, **(row.fields or {})})
    row = with_hypothesis(row, found, prompter)
    return skipped(row, "faulty text") if found.fault else row


def skipped(row: Utterance, reason: str) -> Utterance:
    return row if Skipped.is_marked(row.fields) else with_fields(row, {Skipped.KEY: reason})


def with_fields(row: Utterance, fields: dict[str, Any]) -> Utterance:
    return row._replace(fields=(row.fields or {}) | fields)
