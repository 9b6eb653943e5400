"""The figures of hypotheses against references, whichever system wrote them."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

from asrkit.data.corpus import Corpus
from asrkit.errors import UserError
from asrkit.evaluation.scoring import AUTOMATIC, ENGLISH_HINT
from asrkit.metrics.analysis import Comparison
from asrkit.metrics.tasks import NO_PAIR, Pair, TaskScores, main_rows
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
        rows, pairs = [self.rows[n] for n in numbers], [self.pairs[n] for n in numbers]
        return Scored(rows, pairs, self.comparison.part(numbers))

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
class Result:
    """The scores of a corpus. A subclass adds what is known of the system that was scored."""

    corpus: Corpus
    raw: Scored
    normalized: Normalized | None
    mismatch: str | None  # how the raw texts plainly differ in case or punctuation
    faults: dict[int, str] | None  # by row; None where none can arise
    unreadable: list[str]  # for each row that has no hypothesis, why

    def summary(self) -> dict[str, Any]:
        result = {"data": self.corpus.path, **self.raw.figures(), "mismatch": self.mismatch}
        result["unreadable"] = len(self.unreadable)
        if self.faults is not None:
            result |= {"faulty": len(self.faults), "faults": self.first_faults()}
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

    def describe_model(self) -> str | None:
        return None

    def conditions(self) -> list[str]:
        """Lines on how the hypotheses were made."""
        return []

    def notes(self) -> list[str]:
        """Caveats to print beside the error rates."""
        notes, normalized = [], self.normalized
        if self.faults:
            names = ", ".join("{id} ({origin}: {fault})".format(**x) for x in self.first_faults())
            more = ", and more" if len(self.faults) > FAULTS_NAMED else ""
            notes.append(
                f"Faulty hypotheses, which are scored as they are: {len(self.faults):,}, of "
                f"{names}{more}. A wider decoding.beam may help."
            )
        if self.mismatch and not normalized:
            notes.append(f"Case and punctuation count as errors, though {self.mismatch}.")
        if not normalized:
            return notes
        if normalized.is_automatic and not self.mismatch:
            notes += ["The normalised figures are given since the other file needs them."]
        elif normalized.is_automatic:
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


def normalize(
    raw: Scored, normalizer: Normalizer | None, data: str, *, automatic: bool
) -> Normalized | None:
    """By the user's normaliser, or else with `automatic` by one for case and punctuation."""
    if not normalizer:
        return Normalized.of(raw, AUTOMATIC, automatic=True) if automatic else None
    normalized = Normalized.of(raw, normalizer, automatic=False)
    if not normalized.rows:
        raise nothing_left_to_score(data)
    return normalized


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


def nothing_left_to_score(data: str) -> UserError:
    return UserError(
        f"{data}: the english normaliser leaves no word of any reference, so there is no score. "
        "Use scoring.normalize=[case,punctuation]."
    )
