"""What the rules know of a training corpus. No audio is read for it."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.training.corpora import Corpora

SAMPLED_TEXTS = 5000


@dataclass(frozen=True)
class Speech:
    hours: float
    # The rest are of a sample, which has every character.
    fast_rate: float  # characters a second, which 5% of the utterances exceed
    alphabet: int  # the commonest characters that make up 99% of the text
    mean_duration: float
    different_words: int
    new_words: float  # the fraction of words that occur once, and so of unseen ones in new speech
    new_characters: float  # the fraction that are in no piece of the pretrained model

    @classmethod
    def of(cls, corpora: Corpora, pretrained: ModelBundle | None = None) -> Self:
        sample = corpora.sample_rows(SAMPLED_TEXTS)
        # A sentence counts once, or a few that many speakers read would pass for a closed set.
        uses = Counter(word for text in {row.text for row in sample} for word in text.split())
        characters = Counter("".join(word for row in sample for word in row.text.split()))
        known = set("".join(pretrained.tokenizer.pieces)) if pretrained else characters.keys()
        unknown = sum(characters[x] for x in characters.keys() - known)
        running = np.cumsum([count for _, count in characters.most_common()])
        return cls(
            hours=float(sum(corpora.seconds)) / 3600,
            fast_rate=float(np.percentile([len(row.text) / row.duration for row in sample], 95)),
            alphabet=int((running < 0.99 * characters.total()).sum()) + 1,
            mean_duration=fmean(row.duration for row in sample),
            different_words=len(uses),
            new_words=sum(count == 1 for count in uses.values()) / max(1, uses.total()),
            new_characters=unknown / max(1, characters.total()),
        )
