"""Turn planned rows into batches of audio, or of stored features, and tokens."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from asrkit.data.audio.agc import with_agc
from asrkit.data.audio.loading import is_clamped, load_audio
from asrkit.data.augment import ALONE, Augmentation
from asrkit.data.corpus import Corpus
from asrkit.data.records import RowError, Utterance
from asrkit.data.storage.shards import fetch_audio_files
from asrkit.data.stored_features import FeatureFormat, feature_format, load_features
from asrkit.data.validation.formats import first_format, mismatch
from asrkit.data.workers import loader
from asrkit.text.prompts.fields import Fields
from asrkit.types import Batch, Padded


class Example(NamedTuple):
    """One loaded utterance of a batch."""

    row: int
    id: str
    samples: np.ndarray  # (samples,) float32, or stored features (frames, width)
    text: str
    tokens: list[int]
    fields: dict[str, Any]


class SpeechDataset(Dataset[Batch]):
    """Concatenated corpora. It is indexed by a whole batch of rows, and returns a `Batch`.

    Rows of stored features are loaded as those, and must all be of the first one's format.
    """

    def __init__(
        self,
        corpora: Sequence[Corpus],
        *,
        sample_rate: int,  # the model's
        tokenize: Callable[[str, Fields], list[int]] | None = None,
        agc: bool = False,
    ) -> None:
        self.corpora = tuple(corpora)
        self.sample_rate = sample_rate
        self.tokenize, self.agc = tokenize, agc
        self.durations = np.concatenate([np.zeros(0), *(corpus.durations for corpus in corpora)])
        self.first_rows = np.cumsum([0, *map(len, corpora)])
        self._speeds = np.broadcast_to(1.0, len(self))
        self._partners = np.broadcast_to(ALONE, len(self))
        self._effects: Callable[..., np.ndarray] | None = None

    def augmented(
        self,
        augmentation: Augmentation,
        epoch: int,
        usable: Sequence[np.ndarray] = (),
        longest: float = 0,
    ) -> Self:
        """A copy with the epoch's augmentation, whose `durations` are of the augmented audio.

        Rows are concatenated only within each group of `usable` rows, and up to `longest` seconds.
        """
        augmented = copy.copy(self)
        augmented._speeds = augmentation.draw_speeds(epoch, len(self))
        alone = self.durations / augmented._speeds
        augmented._partners = augmentation.draw_partners(epoch, alone, [*usable], longest)
        augmented.durations = augmented.with_partners(alone)
        augmented._effects = partial(augmentation.apply, rate=self.sample_rate, epoch=epoch)
        return augmented

    def with_partners(self, amounts: np.ndarray) -> np.ndarray:
        """Add to each row's amount, such as its seconds, that of the row appended to it."""
        is_joined = self._partners != ALONE
        return amounts + amounts[self._partners] * is_joined if is_joined.any() else amounts

    def __len__(self) -> int:
        return len(self.durations)

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([corpus.columns[name] for corpus in self.corpora])

    def utterance(self, row: int) -> Utterance:
        row = range(len(self))[row]
        index = int(np.searchsorted(self.first_rows, row, side="right")) - 1
        return self.corpora[index][row - self.first_rows[index]]

    def __getitem__(self, rows: Iterable[int]) -> Batch:
        """Bad audio never raises: its row is left out and named in `Batch.unreadable`."""
        examples, unreadable, clamped, differing = [], {}, [], set[str]()
        utterances = [(row, self.utterance(row)) for row in map(int, rows)]
        fetch_audio_files(utterance for _, utterance in utterances)
        for row, utterance in utterances:
            speed = self._speeds[row]
            try:
                samples = self.load(utterance, speed, differing)
            except RowError as error:
                unreadable[row] = f"{utterance.origin}: {error}"
                continue
            if samples.ndim == 1 and is_clamped(utterance, len(samples) * speed / self.sample_rate):
                clamped.append(row)
            samples, text = self.joined(samples, utterance.text, int(self._partners[row]))
            if self._effects:
                samples = self._effects(samples, row=row)
            if self.agc:
                samples = with_agc(samples, self.sample_rate)
            speaker = {"speaker": utterance.speaker} if utterance.speaker else {}
            fields = (utterance.fields or {}) | speaker
            tokens = self.tokens(text, fields)
            examples.append(Example(row, utterance.id, samples, text, tokens, fields))
        return replace(collate(examples, unreadable), clamped=clamped, differing_channels=differing)

    def load(
        self, utterance: Utterance, speed: float, differing: set[str] | None = None
    ) -> np.ndarray:
        if utterance.features is None:
            return load_audio(utterance, self.sample_rate, speed, differing)
        if reason := mismatch(feature_format(utterance), self.first_format):
            raise RowError(reason)
        return load_features(utterance)

    @cached_property
    def first_format(self) -> FeatureFormat:
        return first_format(self.corpora[0])

    def joined(self, samples: np.ndarray, text: str, partner: int) -> tuple[np.ndarray, str]:
        if partner != ALONE:
            with suppress(RowError):  # the partner is reported when it is loaded for itself
                other = self.utterance(partner)
                more = self.load(other, self._speeds[partner])
                return np.concatenate([samples, more]), f"{text} {other.text}".strip()
        return samples, text

    def tokens(self, text: str, fields: Fields | None) -> list[int]:
        return self.tokenize(text, fields or {}) if self.tokenize else []


def batch_loader(
    dataset: SpeechDataset, batches: Iterable[np.ndarray], **options: Any
) -> DataLoader[Batch]:
    """Load `batches` in order, with the DataLoader's `options`. The loader's length is theirs."""
    return loader(dataset, sampler=batches, **options)


def collate(examples: Sequence[Example], unreadable: dict[int, str]) -> Batch:
    return Batch(
        audio=_stack([torch.from_numpy(x.samples) for x in examples], torch.float32),
        tokens=_stack([torch.tensor(x.tokens, dtype=torch.int64) for x in examples], torch.int64),
        texts=[x.text for x in examples],
        ids=[x.id for x in examples],
        rows=[x.row for x in examples],
        unreadable=unreadable,
        fields=[x.fields for x in examples],
    )


def _stack(sequences: list[Tensor], dtype: torch.dtype) -> Padded:
    if sequences:
        return Padded.stack(sequences)
    return Padded(torch.zeros(0, 0, dtype=dtype), torch.zeros(0, dtype=torch.int64))
