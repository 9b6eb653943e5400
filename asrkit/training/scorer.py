"""Scoring a model during training, with the search and the error counts that `evaluate` uses."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.dataset import SpeechDataset
from asrkit.distributed.collectives import Ranks
from asrkit.errors import UserError
from asrkit.evaluation.evaluate import nothing_left_to_score, nothing_to_score
from asrkit.heads.search import search
from asrkit.limits import LONGEST_UTTERANCE_SECONDS, too_long
from asrkit.metrics.error_counts import Score
from asrkit.text.normalization import Normalizer
from asrkit.text.style import Style
from asrkit.types import Batch


@dataclass
class Scorer:
    """Decodes the batches of one corpus, and sums each head's errors against the corpus's text."""

    bundle: ModelBundle
    heads: Sequence[str]
    normalizer: Normalizer | None = None
    raw: dict[str, Score] = field(default_factory=dict)  # by head
    normalized: dict[str, Score] = field(default_factory=dict)
    reference_style: Style = field(default_factory=Style)
    hypothesis_style: Style = field(default_factory=Style)  # of the first head
    unreadable: list[str] = field(default_factory=list)

    @property
    def scores(self) -> dict[str, Score]:
        return self.normalized if self.normalizer else self.raw

    def add(self, batch: Batch) -> dict[str, list[str]]:
        """Count the errors in `batch`, and return each head's transcripts of it."""
        model, tokenizer = self.bundle.model, self.bundle.tokenizer
        transcripts = {
            head: [tokenizer.decode(hypothesis.tokens) for hypothesis in hypotheses]
            for head, hypotheses in search(model, batch.audio, self.heads).items()
        }
        for head, texts in transcripts.items():
            self.raw[head] = self.raw.get(head, Score()) + Score.between(batch.texts, texts)
            if self.normalizer:
                pairs = [*filter(None, map(self.normalizer.pair, batch.texts, texts))]
                score = Score.between([pair[0] for pair in pairs], [pair[1] for pair in pairs])
                self.normalized[head] = self.normalized.get(head, Score()) + score
        self.reference_style += Style.of(batch.texts)
        self.hypothesis_style += Style.of(transcripts.get(self.heads[0], []))
        self.unreadable += batch.unreadable.values()
        return transcripts

    def join(self, ranks: Ranks) -> None:
        """Take in what the other ranks have scored."""
        own = self.raw, self.normalized, self.reference_style, self.hypothesis_style
        shares = ranks.gather((*own, self.unreadable))
        raw, normalized, references, hypotheses, unreadable = zip(*shares, strict=True)
        self.raw, self.normalized = self.summed(raw), self.summed(normalized)
        self.reference_style = sum(references, Style())
        self.hypothesis_style = sum(hypotheses, Style())
        self.unreadable = [reason for reasons in unreadable for reason in reasons]

    def summed(self, shares: Sequence[dict[str, Score]]) -> dict[str, Score]:
        return {
            head: sum((own.get(head, Score()) for own in shares), Score()) for head in self.heads
        }

    def result(self) -> dict[str, Score]:
        """By head, normalised if there is a normaliser. Nothing scored is no perfect score."""
        if not self.raw[self.heads[0]].utterances:
            raise nothing_to_score(self.unreadable)
        if not self.scores[self.heads[0]].utterances:
            raise nothing_left_to_score("data.val")
        return self.scores


def refuse_long_utterances(dataset: SpeechDataset) -> None:
    row = int(np.argmax(dataset.durations))
    if dataset.durations[row] > LONGEST_UTTERANCE_SECONDS:
        raise UserError(too_long(dataset.utterance(row).origin, dataset.durations[row]))
