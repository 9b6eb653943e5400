"""Scores by task and language pair, for validation and `evaluate` alike."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

from asrkit.metrics.error_counts import Score
from asrkit.metrics.translation import Quality, Translation

if TYPE_CHECKING:
    from asrkit.types import Prompt  # loads torch


class Pair(NamedTuple):
    source_lang: str
    target_lang: str

    def __str__(self) -> str:
        return f"{self.source_lang}-{self.target_lang}"

    @property
    def translates(self) -> bool:
        return self.source_lang != self.target_lang

    @property
    def task(self) -> str:
        return "translate" if self.translates else "transcribe"


NO_PAIR = Pair("", "")  # of every row of a model that takes no prompt
Row = tuple[Pair, str, str]  # with the reference and the hypothesis


@dataclass(frozen=True)
class TaskScores:
    """Error counts by pair, and the texts of the translations, which BLEU and chrF need."""

    errors: dict[Pair, Score] = field(default_factory=dict)
    translations: dict[Pair, list[Translation]] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Iterable[Row]) -> Self:
        groups = defaultdict(list)
        for pair, reference, hypothesis in rows:
            groups[pair].append(Translation(reference, hypothesis, pair.target_lang))
        errors = {
            pair: Score.between([x.reference for x in own], [x.hypothesis for x in own])
            for pair, own in groups.items()
        }
        return cls(errors, {pair: own for pair, own in groups.items() if pair.translates})

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        """The scores of several batches, ranks or sets together."""
        whole = cls()
        for part in parts:
            for pair, score in part.errors.items():
                whole.errors[pair] = whole.errors.get(pair, Score()) + score
            for pair, own in part.translations.items():
                whole.translations.setdefault(pair, []).extend(own)
        return whole

    @property
    def pairs(self) -> list[Pair]:
        """Those that transcribe come first. A model that takes no prompt has none."""
        return sorted(self.errors.keys() - {NO_PAIR}, key=lambda pair: (pair.translates, pair))

    def of_task(self, *, translates: bool) -> Score:
        return sum((x for pair, x in self.errors.items() if pair.translates == translates), Score())

    @property
    def total(self) -> Score:
        return sum(self.errors.values(), Score())

    @property
    def main(self) -> Score:
        """Of the rows that transcribe, or of all rows if none does."""
        transcribed = self.of_task(translates=False)
        return transcribed if transcribed.utterances else self.total

    @cached_property
    def qualities(self) -> dict[Pair, Quality]:
        return {pair: Quality.of(own) for pair, own in self.translations.items()}

    @cached_property
    def quality(self) -> Quality | None:
        """Of all the rows that translate, as one corpus."""
        if len(self.translations) > 1:
            return Quality.of([x for own in self.translations.values() for x in own])
        return next(iter(self.qualities.values()), None)


def pairs_of(prompts: Sequence["Prompt"], rows: int) -> list[Pair]:
    """One for each row. `prompts` is empty for a model that takes none."""
    return [Pair(prompt.source_lang, prompt.target_lang) for prompt in prompts] or [NO_PAIR] * rows


def main_rows(pairs: Sequence[Pair]) -> list[int]:
    """The positions of the rows that `TaskScores.main` covers."""
    return [n for n, pair in enumerate(pairs) if not pair.translates] or [*range(len(pairs))]
