"""Decode a corpus with a model, and score the hypotheses against its references."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.corpus import Corpus
from asrkit.errors import UserError
from asrkit.evaluation.prompts import describe_prompt, prompt_lines, rows_for_head
from asrkit.evaluation.result import Result, Scored, normalize
from asrkit.heads import HEADS
from asrkit.inference.recognizer import Recognizer
from asrkit.inference.transcript import Outcome, Transcript
from asrkit.metrics.analysis import Comparison
from asrkit.metrics.phones import PhoneErrors
from asrkit.metrics.tasks import pairs_of
from asrkit.text.lexicon import Lexicon
from asrkit.text.normalization import Normalizer
from asrkit.text.prompts.prompter import Prompter
from asrkit.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Evaluation(Result):
    bundle: ModelBundle
    head: str
    outcomes: list[Outcome]  # by row
    seconds_taken: float
    prompts: Counter[str]  # in words, with the number of rows that were scored under each
    untranslated: int  # rows that were left out, since the head only transcribes
    is_rescored: bool
    phone_errors: PhoneErrors | None = None  # of a model with a lexicon

    def summary(self) -> dict[str, Any]:
        bundle = self.bundle
        result = {
            "data": self.corpus.path,
            "model": str(bundle.path) if bundle.path else None,
            "step": bundle.step,
            "interpolation": bundle.interpolation,
            "base_model": bundle.base.name if bundle.base else None,
            "head": self.head,
            **super().summary(),
            "rtfx": float(self.corpus.durations[self.raw.rows].sum()) / self.seconds_taken,
        }
        if errors := self.phone_errors:
            result |= {"phones": errors.reference_length, "per": errors.rate}
        if self.is_rescored:
            result["rescored"] = True
        if self.prompts:
            result["prompts"] = [{"prompt": x, "utterances": n} for x, n in self.prompts.items()]
            result["translations_left_out"] = self.untranslated
        return result

    def notes(self) -> list[str]:
        notes = []
        if self.untranslated:
            notes.append(
                f"The {self.head} head only transcribes, so the rows that translate are left out: "
                f"{self.untranslated:,}."
            )
        notes += super().notes()
        if self.mismatch and any("pnc=" in prompt for prompt in self.prompts):
            notes.append(
                "The prompt's pnc says whether to write capitals and punctuation. Set it as the "
                "references are written, in the rows or with decoding.pnc."
            )
        return notes

    def conditions(self) -> list[str]:
        return prompt_lines(self.prompts)

    def describe_model(self) -> str:
        """The model's file, with its training step and its base model where it has those."""
        parts = [str(self.bundle.path or "not saved")]
        if self.bundle.step is not None:
            parts.append(f"step {self.bundle.step:,}")
        if self.bundle.interpolation is not None:
            parts.append(f"interpolated at weight {self.bundle.interpolation:g}")
        if self.bundle.base:
            parts.append(f"from {self.bundle.base.name}")
        return ", ".join(parts)


def evaluate(
    recognizer: Recognizer, corpus: Corpus, normalizer: Normalizer | None, *, automatic: bool
) -> Evaluation:
    """With `automatic`, texts that plainly differ in case or punctuation are also normalised."""
    given, corpus = len(corpus), rows_for_head(recognizer, corpus)
    # The time that a killed job took for the hypotheses which are reused counts too.
    started = time.perf_counter() + recognizer.journal.seconds_saved
    outcomes = recognizer.transcribe_corpora([corpus])
    taken = time.perf_counter() + recognizer.journal.seconds_saved - started
    found = {row: x for row, x in enumerate(outcomes) if isinstance(x, Transcript)}
    unreadable = [str(outcome) for outcome in outcomes if isinstance(outcome, UserError)]
    if not found:
        raise nothing_to_score(unreadable)
    prompter, head, is_read = recognizer.prompter, recognizer.head, recognizer.prompts.is_read
    result = compare(corpus, found, prompter, normalizer, automatic=automatic)
    references = result.raw.comparison.references
    fields = (corpus[row].fields for row in found if prompter.format)
    may_be_faulty = result.faults or prompter.format or HEADS[head].takes_prompt
    return Evaluation(
        corpus=corpus,
        raw=result.raw,
        normalized=result.normalized,
        mismatch=result.mismatch,
        bundle=recognizer.bundle,
        head=head,
        unreadable=unreadable,
        outcomes=outcomes,
        seconds_taken=taken,
        prompts=Counter(describe_prompt(prompter, x, whole=is_read) for x in fields),
        untranslated=given - len(corpus),
        faults=result.faults if may_be_faulty else None,
        is_rescored=recognizer.prompts.is_rescored,
        phone_errors=phone_errors(recognizer.bundle.tokenizer, references, found.values()),
    )


def compare(
    corpus: Corpus,
    found: dict[int, Transcript],
    prompter: Prompter,
    normalizer: Normalizer | None,
    *,
    automatic: bool,
) -> Result:
    """Score the transcripts of some rows against those rows' texts."""
    utterances = [corpus[row] for row in found]
    pairs = pairs_of(prompter.prompts(x.fields for x in utterances), len(found))
    texts = Comparison([x.text for x in utterances], [x.text for x in found.values()])
    raw, faults = Scored([*found], pairs, texts), {n: x.fault for n, x in found.items() if x.fault}
    reason = raw.mismatch(faults)
    normalized = normalize(raw, normalizer, corpus.path, automatic=automatic and bool(reason))
    return Result(corpus, raw, normalized, reason, faults, unreadable=[])


def phone_errors(
    tokenizer: Tokenizer, references: Iterable[str], transcripts: Iterable[Transcript]
) -> PhoneErrors | None:
    if not isinstance(tokenizer, Lexicon):
        return None
    ids = {phone: number for number, phone in enumerate(tokenizer.pieces)}
    found = ([ids[phone.word] for phone in x.phones] for x in transcripts)
    each = map(PhoneErrors.between, map(tokenizer.pronunciations, references), found)
    return sum(each, PhoneErrors())


def nothing_to_score(reasons: list[str]) -> UserError:
    return UserError(f"No audio could be read, so there is no score. {reasons[0]}")
