"""What the rules know of a training corpus. No audio is read for it."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np

from asrkit.training.corpora import Corpora

SAMPLED_TEXTS = 5000


@dataclass(frozen=True)
class Speech:
    hours: float
    fast_rate: float  # characters a second, which 5% of the utterances exceed
    alphabet: int  # different characters
    # These two are of a sample.
    different_words: int
    new_words: float  # the fraction of words that occur once, and so of unseen ones in new speech

    @classmethod
    def of(cls, corpora: Corpora) -> Self:
        columns = [corpus.columns[rows] for corpus, rows in corpora.with_usable_rows()]
        rates = np.concatenate([own["characters"] / own["duration"] for own in columns])
        texts = [row.text for row in corpora.sample_rows(SAMPLED_TEXTS)]
        uses = Counter(word for text in texts for word in text.split())
        return cls(
            hours=float(sum(corpora.seconds)) / 3600,
            fast_rate=float(np.percentile(rates, 95)),
            alphabet=len(set().union(*uses)),
            different_words=len(uses),
            new_words=sum(count == 1 for count in uses.values()) / max(1, uses.total()),
        )
