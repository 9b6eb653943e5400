"""Scoring a model during training, with the search and the error counts that `evaluate` uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.dataset import SpeechDataset
from asrkit.decoding.search import encode
from asrkit.distributed.collectives import Ranks
from asrkit.errors import UserError
from asrkit.evaluation.evaluate import nothing_left_to_score, nothing_to_score
from asrkit.heads import heads_of
from asrkit.heads.search import decode
from asrkit.limits import LONGEST_UTTERANCE_SECONDS, too_long
from asrkit.metrics.error_counts import Score
from asrkit.text.normalization import Name, Normalizer, normalize_target
from asrkit.text.prompts.prompter import Prompter
from asrkit.text.style import Style
from asrkit.training.objective import Objective
from asrkit.types import Batch, Padded, Prompt

EXAMPLES = 8  # of each validation set, for the loggers


@dataclass
class Scorer:
    """Decodes the batches of one corpus, and sums each head's errors against the corpus's text."""

    bundle: ModelBundle
    heads: Sequence[str]
    normalizer: Normalizer | None = None
    objective: Objective | None = None  # for the validation loss
    target_normalizers: Sequence[Name] = ()  # data.normalize
    given: Mapping[str, str] = field(default_factory=dict)  # prompt keys that `bundle` lacks
    loss_sum: float = 0.0
    loss_count: int = 0
    examples: list[dict[str, str]] = field(default_factory=list)  # reference, then each head
    raw: dict[str, Score] = field(default_factory=dict)  # by head
    normalized: dict[str, Score] = field(default_factory=dict)
    reference_style: Style = field(default_factory=Style)
    hypothesis_style: Style = field(default_factory=Style)  # of the first head
    unreadable: list[tuple[int, str]] = field(default_factory=list)  # the row and the reason

    @cached_property
    def prompter(self) -> Prompter:
        # A run may teach prompts to a pretrained model that takes none.
        plain = self.bundle.prompter()
        return self.bundle.prompter(self.given) if plain.format else plain

    @property
    def scores(self) -> dict[str, Score]:
        return self.normalized if self.normalizer else self.raw

    @torch.no_grad()
    def add(self, batch: Batch) -> dict[str, list[str]]:
        """Count the errors in `batch`, and return each head's transcripts of it."""
        self.unreadable += batch.unreadable.items()
        if not len(batch):
            return {head: [] for head in self.heads}
        model, tokenizer = self.bundle.model, self.bundle.tokenizer
        prompts = self.prompter.prompts(batch.fields)
        encoded = encode(model, batch.audio, torch.float32, prompts)
        transcripts = {
            head: [tokenizer.decode(hypothesis.tokens) for hypothesis in hypotheses]
            for head, hypotheses in decode(model, encoded, self.heads, prompts=prompts).items()
        }
        for head, texts in transcripts.items():
            rows = [*range(len(batch))]
            if prompts and not heads_of(model)[head].takes_prompt:
                rows = [row for row in rows if not prompts[row].translates]
            sides = [batch.texts[row] for row in rows], [texts[row] for row in rows]
            self.raw[head] = self.raw.get(head, Score()) + Score.between(*sides)
            if self.normalizer:
                score = self.score(*sides)
                self.normalized[head] = self.normalized.get(head, Score()) + score
        self.reference_style += Style.of(batch.texts)
        self.hypothesis_style += Style.of(transcripts[self.heads[0]])
        columns = {"reference": batch.texts, **transcripts}
        for row in range(min(len(batch), EXAMPLES - len(self.examples))):
            self.examples.append({source: texts[row] for source, texts in columns.items()})
        if self.objective and encoded.lengths.any():
            self.add_loss(self.objective, batch, encoded, prompts)
        return transcripts

    def score(self, references: Sequence[str], hypotheses: Sequence[str]) -> Score:
        if not self.normalizer:
            return Score.between(references, hypotheses)
        pairs = [*filter(None, map(self.normalizer.pair, references, hypotheses))]
        return Score.between([pair[0] for pair in pairs], [pair[1] for pair in pairs])

    def add_loss(
        self, objective: Objective, batch: Batch, encoded: Padded, prompts: list[Prompt]
    ) -> None:
        """The references are prepared as training targets are. A clip with no frames has none."""
        rows = encoded.lengths.nonzero().flatten().tolist()
        targets = [normalize_target(batch.texts[row], self.target_normalizers) for row in rows]
        fields = [batch.fields[row] if batch.fields else {} for row in rows]
        languages = map(self.prompter.language, fields)
        ids = map(self.bundle.tokenizer.encode_known, targets, languages)
        tokens = Padded.stack([torch.tensor(x, dtype=torch.int64) for x in ids])
        audio, encoded = (Padded(x.values[rows], x.lengths[rows]) for x in (batch.audio, encoded))
        names = [batch.ids[row] for row in rows]
        batch = Batch(audio, tokens.to(audio.values.device), targets, names, rows, fields=fields)
        if prompts:
            batch = objective.prompted(batch, [prompts[row] for row in rows])
        self.loss_sum += float(objective.validation_loss(self.bundle.model, batch, encoded))
        self.loss_count += batch.count

    def all_reduce(self, ranks: Ranks) -> None:
        """Take in what the other ranks have scored."""
        own = self.raw, self.normalized, self.reference_style, self.hypothesis_style
        gathered = ranks.gather((*own, self.unreadable, self.loss_sum, self.loss_count))
        raw, normalized, references, hypotheses, unreadable, *loss = zip(*gathered, strict=True)
        self.loss_sum, self.loss_count = map(sum, loss)
        self.raw, self.normalized = self.summed(raw), self.summed(normalized)
        self.reference_style = sum(references, Style())
        self.hypothesis_style = sum(hypotheses, Style())
        self.unreadable = [row for rows in unreadable for row in rows]

    def summed(self, by_rank: Sequence[dict[str, Score]]) -> dict[str, Score]:
        return {
            head: sum((own.get(head, Score()) for own in by_rank), Score()) for head in self.heads
        }

    def result(self) -> dict[str, Score]:
        """By head, normalised if there is a normaliser. Nothing scored is no perfect score."""
        if not self.raw[self.heads[0]].utterances:
            raise nothing_to_score([reason for _, reason in self.unreadable])
        if not self.scores[self.heads[0]].utterances:
            raise nothing_left_to_score("data.val")
        return self.scores


def refuse_long_utterances(dataset: SpeechDataset) -> None:
    row = int(np.argmax(dataset.durations))
    if dataset.durations[row] > LONGEST_UTTERANCE_SECONDS:
        raise UserError(too_long(dataset.utterance(row).origin, dataset.durations[row]))
