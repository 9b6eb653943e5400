"""Errors utterance by utterance: their alignment, a mixed rate, and a confidence interval."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import jiwer
import numpy as np

from asrkit.cjk import CJK
from asrkit.metrics.error_counts import ErrorCounts, Score

RESAMPLES = 1000
FEWEST_FOR_AN_INTERVAL = 10  # utterances; fewer say too little of how they vary
Edit = tuple[str, str]  # a reference word and its transcript's; either may be empty


@dataclass(frozen=True)
class Comparison:
    references: Sequence[str]
    hypotheses: Sequence[str]

    @cached_property
    def scores(self) -> list[Score]:
        pairs = zip(self.references, self.hypotheses, strict=True)
        return [Score.between([reference], [transcript]) for reference, transcript in pairs]

    @cached_property
    def total(self) -> Score:
        return sum(self.scores, Score())

    def mixed(self) -> ErrorCounts | None:
        """With each Han character as a word, if the references have any."""
        if not any(map(CJK.search, self.references)):
            return None
        sides = (
            [CJK.sub(r" \1 ", text) for text in side] for side in (self.references, self.hypotheses)
        )
        return Score.between(*sides).words

    def interval(self) -> tuple[float, float] | None:
        """The middle 95% of the WERs of corpora drawn from these utterances with replacement."""
        if len(self.scores) < FEWEST_FOR_AN_INTERVAL:
            return None
        # Utterances with the same counts are drawn together, so a large corpus is quick.
        kinds = Counter((score.words.errors, score.words.reference_length) for score in self.scores)
        shares = np.array([*kinds.values()]) / len(self.scores)
        draws = np.random.default_rng(0).multinomial(len(self.scores), shares, RESAMPLES)
        errors, words = (draws @ np.array([*kinds])).T
        low, high = np.quantile(errors / np.maximum(words, 1), [0.025, 0.975])
        return float(low), float(high)

    def edits(self, number: int) -> Iterator[Edit]:
        """One utterance's words, side by side."""
        sides = [" ".join(side[number].split()) for side in (self.references, self.hypotheses)]
        output = jiwer.process_words(sides[0], sides[1])
        for chunk in output.alignments[0]:
            said = output.references[0][chunk.ref_start_idx : chunk.ref_end_idx]
            heard = output.hypotheses[0][chunk.hyp_start_idx : chunk.hyp_end_idx]
            yield from zip_longest(said, heard, fillvalue="")

    def confusions(self) -> Counter[Edit]:
        wrong = (number for number, score in enumerate(self.scores) if score.words.errors)
        return Counter(edit for n in wrong for edit in self.edits(n) if edit[0] != edit[1])
