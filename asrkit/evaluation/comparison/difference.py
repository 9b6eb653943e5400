"""The difference between two systems' WERs, as figures and in words."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from asrkit.data.records import Utterance
from asrkit.evaluation.result import Result, Scored
from asrkit.logs import printable
from asrkit.metrics.analysis import Comparison
from asrkit.metrics.significance import Difference, paired_bootstrap

SMALLEST_P_SHOWN = 0.001


@dataclass(frozen=True)
class Paired:
    """Both systems' texts for the rows that their WERs cover, in one order."""

    utterances: list[Utterance]
    first: Comparison
    second: Comparison

    @classmethod
    def of(cls, utterances: list[Utterance], partners: list[int], *sides: Scored) -> Self:
        """`utterances` and `partners` have an item for each row of the first file."""
        first, second = (side.main for side in sides)
        places = {row: n for n, row in enumerate(second.rows)}
        theirs = second.comparison.part([places[partners[row]] for row in first.rows])
        return cls([utterances[row] for row in first.rows], first.comparison, theirs)

    @cached_property
    def extra_errors(self) -> list[int]:
        scores = zip(self.first.scores, self.second.scores, strict=True)
        return [second.words.errors - first.words.errors for first, second in scores]

    @cached_property
    def speakers(self) -> int:
        return len({x.speaker for x in self.utterances} - {None})

    @cached_property
    def over_utterances(self) -> Difference:
        return self._bootstrap([*range(len(self.utterances))])

    @cached_property
    def difference(self) -> Difference:
        """Over speakers if there are several. A row that names none is drawn by itself."""
        if self.speakers < 2:
            return self.over_utterances
        return self._bootstrap([x.speaker or n for n, x in enumerate(self.utterances)])

    def _bootstrap(self, blocks: list[Hashable]) -> Difference:
        words = [score.words.reference_length for score in self.first.scores]
        return paired_bootstrap(self.extra_errors, words, blocks)

    def figures(self) -> dict[str, Any]:
        return {
            "difference": self.difference.value,
            "difference_interval": self.difference.interval,
            "p_value": self.difference.p_value,
            "resampled": "speakers" if self.speakers > 1 else "utterances",
            "speakers": self.speakers,
            "utterances": len(self.utterances),
            "p_value_over_utterances": self.over_utterances.p_value,
        }

    def describe(self, first: str, second: str) -> list[str]:
        found = self.difference
        spread = "too few utterances for a 95% interval"
        if found.interval:
            spread = "95% interval {} to {}, ".format(*map(points, found.interval))
            spread += p_value(found)
        figures = f"{points(found.value)} points of WER; {spread}"
        if found.is_significant:
            better = first if found.value > 0 else second
            return [figures, f"The difference is real: {better} is better."]
        if not any(self.extra_errors):
            return [figures, "There is no difference: both have as many errors in each utterance."]
        if self.over_utterances.is_significant:
            return [
                figures,
                f"The difference may not hold for other speakers: these {self.speakers:,} are too "
                f"few, or vary too much. For them alone, {p_value(self.over_utterances)}.",
            ]
        return [figures, "The difference may be chance: these data do not show which is better."]

    def method(self) -> str:
        if self.speakers > 1:
            unnamed = self.difference.blocks - self.speakers
            more = f" and {unnamed:,} utterances that name none" if unnamed else ""
            return f"By a paired bootstrap over {self.speakers:,} speakers{more}."
        caveat = (
            "Only one speaker is named, so it may not hold for others."
            if self.speakers
            else 'Give the rows a "speaker" to learn whether it holds for other speakers.'
        )
        return f"By a paired bootstrap over {len(self.utterances):,} utterances. {caveat}"


@dataclass(frozen=True)
class TwoSystems:
    first: Result
    second: Result
    raw: Paired
    normalized: Paired | None

    @classmethod
    def of(cls, first: Result, second: Result, partners: list[int]) -> Self:
        """`partners` has the second's row for each row of the first. Either may name a speaker."""
        utterances = [
            x if x.speaker else x._replace(speaker=second.corpus[partner].speaker)
            for x, partner in zip(first.corpus, partners, strict=True)
        ]
        raw, normalized = Paired.of(utterances, partners, first.raw, second.raw), None
        if first.normalized and second.normalized:
            normalized = Paired.of(utterances, partners, first.normalized, second.normalized)
        return cls(first, second, raw, normalized)

    @property
    def names(self) -> tuple[str, str]:
        return self.first.corpus.path, self.second.corpus.path

    def summary(self) -> dict[str, Any]:
        result = {"first": self.names[0], "second": self.names[1], **self.raw.figures()}
        return result | ({"normalized": self.normalized.figures()} if self.normalized else {})

    def lines(self) -> list[str]:
        figures, verdict = self.raw.describe(*self.names)
        lines = ["{1} less {0}: ".format(*self.names) + figures, verdict]
        if self.normalized:
            figures, normalized_verdict = self.normalized.describe(*self.names)
            if self.first.mismatch or self.second.mismatch:
                lines[1] = "That counts case and punctuation, so go by the normalised figures."
            lines += [f"normalised: {figures}", normalized_verdict]
        lines.append(self.raw.method())
        if len(self.raw.utterances) < len(self.first.raw.rows):
            lines.append("The rows that translate are not compared.")
        return lines

    def describe(self) -> str:
        return "\n  ".join(map(printable, self.lines()))


def points(fraction: float) -> str:
    return f"{100 * fraction:+.2f}"


def p_value(difference: Difference) -> str:
    p = difference.p_value
    return f"p < {SMALLEST_P_SHOWN}" if p < SMALLEST_P_SHOWN else f"p = {p:.3f}"
