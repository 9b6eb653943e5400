"""Score a model's hypotheses against the references of a corpus."""

import time
from dataclasses import dataclass
from typing import Any, Self

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.corpus import Corpus
from asrkit.errors import UserError
from asrkit.evaluation.scoring import AUTOMATIC, ENGLISH_HINT
from asrkit.inference.recognizer import Recognizer
from asrkit.inference.transcript import Transcript
from asrkit.metrics.analysis import Comparison
from asrkit.text.normalization import Normalizer
from asrkit.text.style import Style, mismatch


@dataclass(frozen=True)
class Normalized:
    """The comparison after both references and hypotheses are normalised."""

    normalizer: Normalizer
    is_automatic: bool  # the user did not ask for it
    rows: list[int]  # those that were scored
    comparison: Comparison

    @classmethod
    def of(cls, raw: Comparison, rows: list[int], normalizer: Normalizer, automatic: bool) -> Self:
        pairs = map(normalizer.pair, raw.references, raw.hypotheses)
        scored = {row: pair for row, pair in zip(rows, pairs, strict=True) if pair}
        comparison = Comparison([x[0] for x in scored.values()], [x[1] for x in scored.values()])
        return cls(normalizer, automatic, [*scored], comparison)

    @property
    def steps(self) -> list[str]:
        steps: list[str] = [*self.normalizer.names]
        if self.normalizer.substitutions:
            steps.append("substitutions")
        return steps


@dataclass(frozen=True)
class Evaluation:
    bundle: ModelBundle
    corpus: Corpus
    head: str
    rows: list[int]  # those that were scored
    raw: Comparison
    normalized: Normalized | None
    mismatch: str | None  # how the raw texts plainly differ in case or punctuation
    unreadable: list[str]
    seconds_taken: float

    def summary(self) -> dict[str, Any]:
        bundle = self.bundle
        result = {
            "data": self.corpus.path,
            "model": str(bundle.path) if bundle.path else None,
            "step": bundle.step,
            "interpolation": bundle.interpolation,
            "base_model": bundle.base.name if bundle.base else None,
            "head": self.head,
            "utterances": len(self.rows),
            **figures(self.raw),
            "rtfx": float(self.corpus.durations[self.rows].sum()) / self.seconds_taken,
            "unreadable": len(self.unreadable),
            "mismatch": self.mismatch,
        }
        if normalized := self.normalized:
            result["normalized"] = {
                "normalizers": normalized.steps,
                "automatic": normalized.is_automatic,
                "utterances": len(normalized.rows),
                **figures(normalized.comparison),
            }
        return result

    def notes(self) -> list[str]:
        """Caveats to print beside the error rates."""
        notes, normalized = [], self.normalized
        if self.mismatch and not normalized:
            notes.append(f"Case and punctuation count as errors, though {self.mismatch}.")
        if not normalized:
            return notes
        if normalized.is_automatic:
            notes += [f"The raw figures count case and punctuation, but {self.mismatch}."]
            notes += [ENGLISH_HINT]
        elif remaining := mismatch_in(normalized.comparison):
            notes.append(f"Even after normalising, {remaining}. See scoring.normalize.")
        if skipped := len(self.rows) - len(normalized.rows):
            notes.append(
                f"The normalised figures leave out {skipped:,} of the utterances, whose references "
                "have no words left, as the Open ASR Leaderboard does."
            )
        return notes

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


def figures(comparison: Comparison) -> dict[str, Any]:
    words, mixed = comparison.total.words, comparison.mixed()
    return {
        "words": words.reference_length,
        "substitutions": words.substitutions,
        "deletions": words.deletions,
        "insertions": words.insertions,
        "wer": words.rate,
        "wer_interval": comparison.interval(),
        "cer": comparison.total.characters.rate,
        **({"mer": mixed.rate} if mixed else {}),
    }


def mismatch_in(comparison: Comparison) -> str | None:
    return mismatch(Style.of(comparison.references), Style.of(comparison.hypotheses))


def evaluate(
    recognizer: Recognizer, corpus: Corpus, normalizer: Normalizer | None, *, automatic: bool
) -> Evaluation:
    """With `automatic`, texts that plainly differ in case or punctuation are also normalised."""
    started = time.perf_counter()
    outcomes = recognizer.transcribe_corpora([corpus])
    taken = time.perf_counter() - started
    texts = {row: x.text for row, x in enumerate(outcomes) if isinstance(x, Transcript)}
    unreadable = [str(outcome) for outcome in outcomes if isinstance(outcome, UserError)]
    if not texts:
        raise nothing_to_score(unreadable)
    rows, raw = [*texts], Comparison([corpus[row].text for row in texts], [*texts.values()])
    reason, normalized = mismatch_in(raw), None
    if normalizer:
        normalized = Normalized.of(raw, rows, normalizer, automatic=False)
        if not normalized.rows:
            raise nothing_left_to_score(corpus.path)
    elif automatic and reason:
        normalized = Normalized.of(raw, rows, AUTOMATIC, automatic=True)
    bundle, head = recognizer.bundle, recognizer.head
    return Evaluation(bundle, corpus, head, rows, raw, normalized, reason, unreadable, taken)


def nothing_to_score(reasons: list[str]) -> UserError:
    return UserError(f"No audio could be read, so there is no score. {reasons[0]}")


def nothing_left_to_score(data: str) -> UserError:
    return UserError(
        f"{data}: the english normaliser leaves no word of any reference, so there is no score. "
        "Use scoring.normalize=[case,punctuation]."
    )
