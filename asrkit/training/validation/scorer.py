"""Scoring a model during training, with the search and the scores that `evaluate` uses."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.dataset import SpeechDataset
from asrkit.data.records import Utterance
from asrkit.decoding.lexicon_beam import DEFAULT_BEAM, trie_of
from asrkit.decoding.search import GREEDY, Method, encode
from asrkit.distributed.collectives import Ranks
from asrkit.errors import UserError
from asrkit.evaluation.evaluate import nothing_to_score
from asrkit.evaluation.result import nothing_left_to_score
from asrkit.heads import HEADS
from asrkit.heads.search import decode
from asrkit.limits import LONGEST_UTTERANCE_SECONDS, too_long
from asrkit.metrics.phones import PhoneErrors
from asrkit.metrics.tasks import Pair, Row, TaskScores, pairs_of
from asrkit.text.lexicon import Lexicon
from asrkit.text.normalization import Name, Normalizer, normalize_target
from asrkit.text.prompts.prompter import Prompter
from asrkit.text.style import Style
from asrkit.text.tokenizer import text_of
from asrkit.training.objective import Objective
from asrkit.training.validation.examples import Examples
from asrkit.types import Batch, Padded

Parts = defaultdict[str, list[TaskScores]]  # by head


@dataclass
class Scorer:
    """Decodes the batches of one corpus, and sums each head's errors against the corpus's text.

    A head that takes no prompt is scored only on the rows that transcribe.
    """

    bundle: ModelBundle
    heads: Sequence[str]
    normalizer: Normalizer | None = None
    objective: Objective | None = None  # for the validation loss
    target_normalizers: Sequence[Name] = ()  # data.normalize
    given: Mapping[str, str] = field(default_factory=dict)  # prompt keys that `bundle` lacks
    loss_sum: float = 0.0
    loss_count: int = 0
    examples: Examples = field(default_factory=Examples)
    raw_parts: Parts = field(default_factory=lambda: defaultdict(list))
    normalized_parts: Parts = field(default_factory=lambda: defaultdict(list))
    faults: Counter[str] = field(default_factory=Counter)  # by head
    reference_style: Style = field(default_factory=Style)
    hypothesis_style: Style = field(default_factory=Style)  # of the first head
    unreadable: list[tuple[int, str]] = field(default_factory=list)  # the row and the reason
    phone_errors: PhoneErrors = field(default_factory=PhoneErrors)

    @property
    def lexicon(self) -> Lexicon | None:
        return own if isinstance(own := self.bundle.tokenizer, Lexicon) else None

    @cached_property
    def prompter(self) -> Prompter:
        # A run may teach prompts to a pretrained model that takes none.
        plain = self.bundle.prompter()
        return self.bundle.prompter(self.given) if plain.format else plain

    @property
    def raw(self) -> dict[str, TaskScores]:
        return {head: settled(self.raw_parts[head]) for head in self.heads}

    @property
    def scores(self) -> dict[str, TaskScores]:
        """By head, normalised if there is a normaliser."""
        parts = self.normalized_parts if self.normalizer else self.raw_parts
        return {head: settled(parts[head]) for head in self.heads}

    @torch.no_grad()
    def add(self, batch: Batch) -> dict[str, list[str]]:
        """Count the errors in `batch`, and return each head's transcripts of it."""
        self.unreadable += batch.unreadable.items()
        if not len(batch):
            return {head: [] for head in self.heads}
        model, tokenizer = self.bundle.model, self.bundle.tokenizer
        prompts = batch.prompts or self.prompter.prompts(fields_of(batch))
        pairs = pairs_of(prompts, len(batch))
        encoded = encode(model, batch.audio, torch.float32, prompts)
        method = Method(DEFAULT_BEAM, trie=trie_of(self.lexicon)) if self.lexicon else GREEDY
        found = decode(model, encoded, self.heads, method, prompts)
        transcripts = {head: [text_of(tokenizer, x) for x in found[head]] for head in found}
        for head, texts in transcripts.items():
            self.count(head, zip(pairs, batch.texts, texts, strict=True))
            self.faults[head] += sum(bool(x.fault) for x in found[head])
        first = self.heads[0]
        for text, hypothesis in zip(batch.texts, found[first], strict=True):
            if greedy := hypothesis.greedy:
                reference = tokenizer.pronunciations(text)
                self.phone_errors += PhoneErrors.between(reference, greedy.tokens)
        # One long loop would outweigh the style of all the other hypotheses.
        sound = [n for n, x in enumerate(found[first]) if follows(first, pairs[n]) and not x.fault]
        self.reference_style += Style.of(batch.texts[row] for row in sound)
        self.hypothesis_style += Style.of(transcripts[first][row] for row in sound)
        for row, pair in enumerate(pairs):
            own = {head: texts[row] for head, texts in transcripts.items() if follows(head, pair)}
            self.examples.add(pair, {"reference": batch.texts[row], **own})
        if self.objective and encoded.lengths.any():
            self.add_loss(self.objective, batch, encoded)
        return transcripts

    def count(self, head: str, rows: Iterable[Row]) -> None:
        rows = [row for row in rows if follows(head, row[0])]
        self.raw_parts[head].append(TaskScores.of(rows))
        if self.normalizer:
            self.normalized_parts[head].append(TaskScores.of(self.normalized(rows)))

    def normalized(self, rows: Iterable[Row]) -> list[Row]:
        if not self.normalizer:
            return [*rows]
        sides = ((pair, self.normalizer.pair(*texts)) for pair, *texts in rows)
        return [(pair, *texts) for pair, texts in sides if texts]

    def as_deleted(self, head: str, utterances: Sequence[Utterance]) -> TaskScores:
        """The scores that `head` would get if it wrote nothing for `utterances`."""
        pairs = pairs_of(self.prompter.prompts(x.fields for x in utterances), len(utterances))
        rows = [(pair, x.text, "") for pair, x in zip(pairs, utterances, strict=True)]
        return TaskScores.of(self.normalized(row for row in rows if follows(head, row[0])))

    def add_loss(self, objective: Objective, batch: Batch, encoded: Padded) -> None:
        """The references are prepared as training targets are. A clip with no frames has none."""
        rows = encoded.lengths.nonzero().flatten().tolist()
        batch, encoded = rows_of(batch, rows), Padded(encoded.values[rows], encoded.lengths[rows])
        targets = [normalize_target(text, self.target_normalizers) for text in batch.texts]
        languages = map(self.prompter.language, batch.fields)
        ids = map(self.bundle.tokenizer.encode_known, targets, languages)
        tokens = Padded.stack([torch.tensor(x, dtype=torch.int64) for x in ids])
        batch = replace(batch, tokens=tokens.to(encoded.values.device), texts=targets)
        batch = objective.prompted(batch, self.prompter.prompts(batch.fields))
        self.loss_sum += float(objective.validation_loss(self.bundle.model, batch, encoded))
        self.loss_count += batch.count

    def all_reduce(self, ranks: Ranks) -> None:
        """Take in what the other ranks have scored."""
        scores = [
            {head: settled(parts[head]) for head in self.heads}
            for parts in (self.raw_parts, self.normalized_parts)
        ]
        sums = self.loss_sum, self.loss_count, self.phone_errors, self.faults, self.unreadable
        gathered = ranks.gather((*scores, self.reference_style, self.hypothesis_style, *sums))
        raw, normalized, references, hypotheses, *counts, phones, faults, unreadable = zip(
            *gathered, strict=True
        )
        for head in self.heads:
            self.raw_parts[head] = [own[head] for own in raw]
            self.normalized_parts[head] = [own[head] for own in normalized]
        self.reference_style = sum(references, Style())
        self.hypothesis_style = sum(hypotheses, Style())
        self.loss_sum, self.loss_count = map(sum, counts)
        self.phone_errors = sum(phones, PhoneErrors())
        self.faults = sum(faults, Counter())
        self.unreadable = [row for rows in unreadable for row in rows]

    def result(self) -> dict[str, TaskScores]:
        """As `scores`, of the heads that had rows. Nothing scored is no perfect score."""
        if not any(x.errors for x in self.raw.values()):
            raise nothing_to_score([reason for _, reason in self.unreadable])
        if not (scores := {head: x for head, x in self.scores.items() if x.errors}):
            raise nothing_left_to_score("data.val")
        return scores


def follows(head: str, pair: Pair) -> bool:
    return HEADS[head].takes_prompt or not pair.translates


def settled(parts: list[TaskScores]) -> TaskScores:
    """Join `parts` in place, so that BLEU and chrF are computed once."""
    if len(parts) != 1:
        parts[:] = [TaskScores.joined(parts)]
    return parts[0]


def fields_of(batch: Batch) -> list[dict]:
    """A loader of the user's own may give none."""
    return batch.fields or [{} for _ in batch.ids]


def rows_of(batch: Batch, rows: list[int]) -> Batch:
    audio, tokens = (Padded(x.values[rows], x.lengths[rows]) for x in (batch.audio, batch.tokens))
    texts, ids = ([names[row] for row in rows] for names in (batch.texts, batch.ids))
    fields = fields_of(batch)
    return Batch(audio, tokens, texts, ids, rows, fields=[fields[row] for row in rows])


def refuse_long_utterances(dataset: SpeechDataset) -> None:
    row = int(np.argmax(dataset.durations))
    if dataset.durations[row] > LONGEST_UTTERANCE_SECONDS:
        raise UserError(too_long(dataset.utterance(row).origin, dataset.durations[row]))
