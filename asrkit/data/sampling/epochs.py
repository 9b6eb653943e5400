"""What each training epoch holds: its rows, their augmentation, and its batches."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from asrkit.data.augment import Augmentation
from asrkit.data.dataset import SpeechDataset
from asrkit.data.sampling.mix import mixed_rows
from asrkit.data.sampling.planner import PlanRequest
from asrkit.data.sampling.windows import ShardedCorpora
from asrkit.data.storage.cache import ShardCache

MAX_ROWS_TOKENIZED = 20_000  # of each corpus


@dataclass(frozen=True, eq=False, kw_only=True)
class Epochs:
    """Pure functions of the epoch's number, so that any run or rank finds the same."""

    dataset: SpeechDataset
    usable: list[np.ndarray]  # for each corpus, its rows of the dataset
    passes: np.ndarray  # over each corpus in an epoch
    augmentation: Augmentation
    batch_duration: float
    batch_tokens: float
    buckets: int
    seed: int
    longest_joined: float = 0.0  # seconds
    cache: ShardCache = field(default_factory=ShardCache)  # whose size bounds the shuffle windows
    tasks: np.ndarray | None = None  # of each row, if the model tells prompts or languages apart
    prompt_lengths: np.ndarray | None = None  # of each row

    def augmented(self, epoch: int) -> SpeechDataset:
        groups = []
        if self.augmentation.join_share:
            for rows in self.usable:  # only rows of one corpus, shard and task are concatenated
                groups += np.split(rows, np.flatnonzero(np.diff(self.sharded.of_rows[rows])) + 1)
        if self.tasks is not None:
            groups = [x[self.tasks[x] == n] for x in groups for n in np.unique(self.tasks[x])]
        return self.dataset.augmented(self.augmentation, epoch, groups, self.longest_joined)

    def request(self, epoch: int, rows: np.ndarray | None = None) -> PlanRequest:
        """What it takes to plan the whole epoch, or the `rows` that are left of it."""
        if rows is None:
            rows = mixed_rows(self.usable, self.passes, self.seed, epoch)
        # An utterance dense in tokens counts as longer, so that one bound holds both limits.
        augmented = self.augmented(epoch)
        tokens = augmented.with_partners(self.tokens)[rows]
        if self.prompt_lengths is not None:
            tokens = tokens + self.prompt_lengths[rows]
        seconds_per_token = self.batch_duration / self.batch_tokens
        costs = np.maximum(augmented.durations[rows], tokens * seconds_per_token)
        options = {"batch_duration": self.batch_duration, "buckets": self.buckets}
        options |= {"seed": self.seed, "epoch": epoch}
        windows = self.windows(epoch)
        return PlanRequest(rows, costs, None if windows is None else windows[rows], options)

    @cached_property
    def tokens(self) -> np.ndarray:
        """Each row's token count. In a large corpus, most are estimated from their characters."""
        counts = self.dataset.column("characters").astype(np.float32)
        for rows in self.usable:
            sample = rows[:: -(-len(rows) // MAX_ROWS_TOKENIZED)]
            utterances = map(self.dataset.utterance, sample)
            exact = [len(self.dataset.tokens(x.text, x.fields)) for x in utterances]
            counts[rows] *= sum(exact) / max(counts[sample].sum(), 1)
            counts[sample] = exact
        return counts

    @cached_property
    def sharded(self) -> ShardedCorpora:
        return ShardedCorpora(self.dataset.corpora, self.cache.limit)

    def windows(self, epoch: int) -> np.ndarray | None:
        """Of each row of the dataset, or None if the epoch has only one part."""
        windows = self.sharded.shuffled_windows(self.seed, epoch).astype(np.int32)
        return windows[self.sharded.of_rows] if windows.max() > 1 else None
