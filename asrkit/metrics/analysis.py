"""Per-utterance errors: word alignments, the mixed error rate, and a bootstrap interval."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import jiwer
import numpy as np

from asrkit.cjk import CJK
from asrkit.metrics.error_counts import ErrorCounts, Score, comparable

RESAMPLES = 1000
MIN_BOOTSTRAP_UTTERANCES = 10  # fewer say too little about how they vary
Edit = tuple[str, str]  # a reference word and its hypothesis word; either may be empty


def resampled_rates(counts: Sequence[tuple[int, int]], resamples: int) -> np.ndarray:
    """Errors over words in each seeded bootstrap sample of the (errors, words) in `counts`."""
    kinds = Counter(counts)  # equal counts are drawn together, so a large corpus is quick
    fractions = np.array([*kinds.values()]) / len(counts)
    draws = np.random.default_rng(0).multinomial(len(counts), fractions, resamples)
    errors, words = (draws @ np.array([*kinds])).T
    return np.asarray(errors / np.maximum(words, 1))


@dataclass(frozen=True)
class Comparison:
    references: Sequence[str]
    hypotheses: Sequence[str]

    @cached_property
    def scores(self) -> list[Score]:
        pairs = zip(self.references, self.hypotheses, strict=True)
        return [Score.between([reference], [hypothesis]) for reference, hypothesis in pairs]

    @cached_property
    def total(self) -> Score:
        return sum(self.scores, Score())

    def part(self, numbers: Sequence[int]) -> "Comparison":
        sides = ([side[n] for n in numbers] for side in (self.references, self.hypotheses))
        return Comparison(*sides)

    def mixed(self) -> ErrorCounts | None:
        """The mixed error rate's counts, with each CJK character a word. None without CJK."""
        if not any(map(CJK.search, self.references)):
            return None
        sides = (
            [CJK.sub(r" \1 ", text) for text in side] for side in (self.references, self.hypotheses)
        )
        return Score.between(*sides).words

    def interval(self) -> tuple[float, float] | None:
        """The WER's 95% confidence interval, by a percentile bootstrap over utterances."""
        if len(self.scores) < MIN_BOOTSTRAP_UTTERANCES:
            return None
        counts = [(score.words.errors, score.words.reference_length) for score in self.scores]
        low, high = np.quantile(resampled_rates(counts, RESAMPLES), [0.025, 0.975])
        return float(low), float(high)

    def edits(self, number: int) -> Iterator[Edit]:
        """The word alignment of utterance `number`, hits included."""
        sides = [comparable(side[number]) for side in (self.references, self.hypotheses)]
        output = jiwer.process_words(sides[0], sides[1])
        for chunk in output.alignments[0]:
            reference = output.references[0][chunk.ref_start_idx : chunk.ref_end_idx]
            hypothesis = output.hypotheses[0][chunk.hyp_start_idx : chunk.hyp_end_idx]
            yield from zip_longest(reference, hypothesis, fillvalue="")

    def confusions(self) -> Counter[Edit]:
        wrong = (number for number, score in enumerate(self.scores) if score.words.errors)
        return Counter(edit for n in wrong for edit in self.edits(n) if edit[0] != edit[1])
