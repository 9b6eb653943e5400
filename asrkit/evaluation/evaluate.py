"""Score a model's hypotheses against the references of a corpus."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.corpus import Corpus
from asrkit.errors import UserError
from asrkit.evaluation.prompts import describe_prompt, rows_for_head
from asrkit.evaluation.scoring import AUTOMATIC, ENGLISH_HINT
from asrkit.heads import HEADS
from asrkit.inference.recognizer import Recognizer
from asrkit.inference.transcript import Transcript
from asrkit.metrics.analysis import Comparison
from asrkit.metrics.tasks import NO_PAIR, Pair, TaskScores, main_rows, pairs_of
from asrkit.text.normalization import Normalizer
from asrkit.text.style import Style, mismatch

FAULTS_NAMED = 5


@dataclass(frozen=True)
class Scored:
    """The references and hypotheses of some rows of a corpus, with each row's language pair."""

    rows: list[int]
    pairs: list[Pair]
    comparison: Comparison

    def part(self, numbers: Sequence[int]) -> "Scored":
        """The rows at these positions, which are in order."""
        if len(numbers) == len(self.rows):
            return self
        texts = self.comparison
        references, hypotheses = (
            [side[n] for n in numbers] for side in (texts.references, texts.hypotheses)
        )
        rows, pairs = [self.rows[n] for n in numbers], [self.pairs[n] for n in numbers]
        return Scored(rows, pairs, Comparison(references, hypotheses))

    def of_pair(self, pair: Pair) -> "Scored":
        return self.part([n for n, own in enumerate(self.pairs) if own == pair])

    @cached_property
    def main(self) -> "Scored":
        """The rows that transcribe, or all rows if none does."""
        return self.part(main_rows(self.pairs))

    @cached_property
    def tasks(self) -> TaskScores:
        """Empty for a model that takes no prompt."""
        texts = self.comparison
        rows = zip(self.pairs, texts.references, texts.hypotheses, strict=True)
        return TaskScores.of(row for row in rows if row[0] != NO_PAIR)

    def figures(self) -> dict[str, Any]:
        result = {"utterances": len(self.main.rows), **figures(self.main.comparison)}
        if quality := self.tasks.quality:
            result |= asdict(quality)
        if self.tasks.pairs:
            result["tasks"] = [pair_figures(self.tasks, pair) for pair in self.tasks.pairs]
        return result

    def mismatch(self, faulty: Collection[int]) -> str | None:
        """How the sides plainly differ in case or punctuation, in one of the two tasks.

        The `faulty` rows have no say, since one long loop would outweigh all the others.
        """
        sound = [(n, x) for n, x in enumerate(self.pairs) if self.rows[n] not in faulty]
        for translates, place in ((False, ""), (True, "in the translations ")):
            texts = self.part([n for n, x in sound if x.translates == translates]).comparison
            if reason := mismatch(Style.of(texts.references), Style.of(texts.hypotheses)):
                return place + reason
        return None


@dataclass(frozen=True)
class Normalized(Scored):
    """The rows that are left to score, after both references and hypotheses are normalised."""

    normalizer: Normalizer
    is_automatic: bool  # the user did not ask for it

    @classmethod
    def of(cls, raw: Scored, normalizer: Normalizer, automatic: bool) -> Self:
        sides = map(normalizer.pair, raw.comparison.references, raw.comparison.hypotheses)
        scored = {number: texts for number, texts in enumerate(sides) if texts}
        comparison = Comparison([x[0] for x in scored.values()], [x[1] for x in scored.values()])
        left = raw.part([*scored])
        return cls(left.rows, left.pairs, comparison, normalizer, automatic)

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
    raw: Scored
    normalized: Normalized | None
    mismatch: str | None  # how the raw texts plainly differ in case or punctuation
    unreadable: list[str]
    seconds_taken: float
    prompts: Counter[str]  # in words, with the number of rows that were scored under each
    untranslated: int  # rows that were left out, since the head only transcribes
    faults: dict[int, str] | None  # by row; None where none can arise
    is_rescored: bool

    def summary(self) -> dict[str, Any]:
        bundle = self.bundle
        result = {
            "data": self.corpus.path,
            "model": str(bundle.path) if bundle.path else None,
            "step": bundle.step,
            "interpolation": bundle.interpolation,
            "base_model": bundle.base.name if bundle.base else None,
            "head": self.head,
            **self.raw.figures(),
            "rtfx": float(self.corpus.durations[self.raw.rows].sum()) / self.seconds_taken,
            "unreadable": len(self.unreadable),
            "mismatch": self.mismatch,
        }
        if self.is_rescored:
            result["rescored"] = True
        if self.prompts:
            result["prompts"] = [{"prompt": x, "utterances": n} for x, n in self.prompts.items()]
            result["translations_left_out"] = self.untranslated
        if self.faults is not None:
            result["faulty"] = len(self.faults)
            result["faults"] = self.first_faults()
        if normalized := self.normalized:
            result["normalized"] = {
                "normalizers": normalized.steps,
                "automatic": normalized.is_automatic,
                **normalized.figures(),
            }
        return result

    def first_faults(self) -> list[dict[str, str]]:
        """The rows of one clip's several tasks may share an id, so each has its place too."""
        first = [*(self.faults or {}).items()][:FAULTS_NAMED]
        return [
            {"id": self.corpus[row].id, "origin": self.corpus[row].origin, "fault": fault}
            for row, fault in first
        ]

    def notes(self) -> list[str]:
        """Caveats to print beside the error rates."""
        notes = []
        if self.untranslated:
            notes.append(
                f"The {self.head} head only transcribes, so the rows that translate are left out: "
                f"{self.untranslated:,}."
            )
        if self.faults:
            names = ", ".join("{id} ({origin}: {fault})".format(**x) for x in self.first_faults())
            more = ", and more" if len(self.faults) > FAULTS_NAMED else ""
            notes.append(
                f"Faulty hypotheses, which are scored as they are: {len(self.faults):,}, of "
                f"{names}{more}. A wider decoding.beam may help."
            )
        notes += self.notes_on_style()
        if self.mismatch and any("pnc=" in prompt for prompt in self.prompts):
            notes.append(
                "The prompt's pnc says whether to write capitals and punctuation. Set it as the "
                "references are written, in the rows or with decoding.pnc."
            )
        return notes

    def notes_on_style(self) -> list[str]:
        notes, normalized = [], self.normalized
        if self.mismatch and not normalized:
            notes.append(f"Case and punctuation count as errors, though {self.mismatch}.")
        if not normalized:
            return notes
        if normalized.is_automatic:
            notes += [f"The raw figures count case and punctuation, but {self.mismatch}."]
            notes += [ENGLISH_HINT]
        elif remaining := normalized.mismatch(self.faults or ()):
            notes.append(f"Even after normalising, {remaining}. See scoring.normalize.")
        if skipped := len(self.raw.rows) - len(normalized.rows):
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


def pair_figures(tasks: TaskScores, pair: Pair) -> dict[str, Any]:
    score, quality = tasks.errors[pair], tasks.qualities.get(pair)
    return {
        "task": pair.task,
        **pair._asdict(),
        "utterances": score.utterances,
        "words": score.words.reference_length,
        "wer": score.words.rate,
        "cer": score.characters.rate,
        **(asdict(quality) if quality else {"bleu": None, "chrf": None}),
    }


def evaluate(
    recognizer: Recognizer, corpus: Corpus, normalizer: Normalizer | None, *, automatic: bool
) -> Evaluation:
    """With `automatic`, texts that plainly differ in case or punctuation are also normalised."""
    given, corpus = len(corpus), rows_for_head(recognizer, corpus)
    started = time.perf_counter()
    outcomes = recognizer.transcribe_corpora([corpus])
    taken = time.perf_counter() - started
    found = {row: x for row, x in enumerate(outcomes) if isinstance(x, Transcript)}
    unreadable = [str(outcome) for outcome in outcomes if isinstance(outcome, UserError)]
    if not found:
        raise nothing_to_score(unreadable)
    prompter, utterances = recognizer.prompter, [corpus[row] for row in found]
    fields = [x.fields for x in utterances]
    pairs = pairs_of(prompter.prompts(fields), len(found))
    texts = Comparison([x.text for x in utterances], [x.text for x in found.values()])
    raw, faults = Scored([*found], pairs, texts), {n: x.fault for n, x in found.items() if x.fault}
    reason, normalized = raw.mismatch(faults), None
    if normalizer:
        normalized = Normalized.of(raw, normalizer, automatic=False)
        if not normalized.rows:
            raise nothing_left_to_score(corpus.path)
    elif automatic and reason:
        normalized = Normalized.of(raw, AUTOMATIC, automatic=True)
    head = recognizer.head
    is_read = recognizer.prompts.is_read
    return Evaluation(
        recognizer.bundle,
        corpus,
        head,
        raw,
        normalized,
        reason,
        unreadable,
        taken,
        prompts=Counter(
            describe_prompt(prompter, x, whole=is_read) for x in fields if prompter.format
        ),
        untranslated=given - len(corpus),
        faults=faults if faults or prompter.format or HEADS[head].takes_prompt else None,
        is_rescored=recognizer.prompts.is_rescored,
    )


def nothing_to_score(reasons: list[str]) -> UserError:
    return UserError(f"No audio could be read, so there is no score. {reasons[0]}")


def nothing_left_to_score(data: str) -> UserError:
    return UserError(
        f"{data}: the english normaliser leaves no word of any reference, so there is no score. "
        "Use scoring.normalize=[case,punctuation]."
    )
