"""A run's data: which utterances it trains on, in what batches, and how far it has got."""

import hashlib
import math
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader

from asrkit.data.augment import Augmentation
from asrkit.data.corpus import Corpus, open_corpus
from asrkit.data.dataset import SpeechDataset, batch_loader
from asrkit.data.plan import plan_epoch, plan_in_length_order
from asrkit.decoding.search import SHORTEST_SPEECH_SECONDS
from asrkit.errors import UserError
from asrkit.inference.scoring import refuse_long_utterances
from asrkit.settings import construct
from asrkit.text.tokenizer import Tokenizer
from asrkit.training.config import DataConfig, RunConfig

# Counting a run's steps plans whole epochs up to this many rows, and extrapolates past it.
ROWS_PLANNED_TO_COUNT_STEPS = 150_000


class Corpora:
    """The corpora of `data.train` and `data.val`, and the training rows that are fit for use."""

    def __init__(self, config: DataConfig) -> None:
        self.train = [open_corpus(path) for path in as_list(config.train)]
        val_paths = as_list(config.val)
        self.val = dict(zip(short_names(val_paths), map(open_corpus, val_paths), strict=True))
        self.durations = np.concatenate([corpus.durations for corpus in self.train])
        shortest = max(config.min_duration, SHORTEST_SPEECH_SECONDS)
        faults = {
            f"under {shortest:g} s (data.min_duration)": self.durations < shortest,
            f"over {config.max_duration:g} s (data.max_duration)": self.durations
            > config.max_duration,
            "with no text": np.fromiter((not text for text in self.all_texts()), bool),
        }
        self.kept = np.ones(len(self.durations), bool)
        self.dropped: dict[str, int] = {}  # utterances by reason
        for reason, faulty in faults.items():
            if count := int((faulty & self.kept).sum()):
                self.dropped[reason] = count
            self.kept &= ~faulty
        if not self.kept.any():
            raise UserError(
                f"data.train has no usable utterance: {self.describe_dropped()}. "
                "Mend the data, or change those limits."
            )

    def describe_dropped(self) -> str:
        return ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.items())

    def all_texts(self) -> Iterator[str]:
        return (text for corpus in self.train for text in corpus.texts())

    def kept_texts(self) -> Iterator[str]:
        return (text for text, kept in zip(self.all_texts(), self.kept, strict=True) if kept)

    def fingerprints(self) -> dict[str, str]:
        """What the rows of each config key hold, wherever their audio lives."""
        return {
            "data.train": fingerprint(self.train),
            "data.val": fingerprint([*self.val.values()]),
        }


class TrainingData(LightningDataModule):
    def __init__(
        self, corpora: Corpora, tokenizer: Tokenizer, config: RunConfig, sample_rate: int
    ) -> None:
        super().__init__()
        self.config = config.data
        self.limits = config.trainer
        self.seed = config.seed
        self.augmentation = construct(
            Augmentation, config.data.augment, "data.augment", seed=self.seed
        )
        self.train = SpeechDataset(
            corpora.train, sample_rate=sample_rate, tokenize=tokenizer.encode
        )
        self.val = {
            name: SpeechDataset([corpus], sample_rate=sample_rate)
            for name, corpus in corpora.val.items()
        }
        for dataset in self.val.values():
            refuse_long_utterances(dataset)
        self.rows = np.flatnonzero(corpora.kept)
        self.epoch = 0
        self.batches_done = 0
        self.pending: deque[np.ndarray] = deque()  # what is left of the epoch, once it is planned

    def plan(self, rows: np.ndarray, epoch: int) -> list[np.ndarray]:
        plan = plan_epoch(
            self.train.augmented(self.augmentation, epoch).durations[rows],
            batch_duration=self.config.batch_duration,
            buckets=self.config.buckets,
            seed=self.seed,
            epoch=epoch,
        )
        return [rows[positions] for positions in plan]

    def plan_whole_epoch(self, epoch: int) -> list[np.ndarray]:
        batches, limit = self.plan(self.rows, epoch), self.limits.limit_train_batches
        if isinstance(limit, float):
            limit = max(1, int(limit * len(batches)))
        return batches[:limit]

    def rest_of_epoch(self) -> deque[np.ndarray]:
        if not self.pending:
            self.pending.extend(self.plan_whole_epoch(self.epoch))
        return self.pending

    def finish_batch(self) -> None:
        self.pending.popleft()
        self.batches_done += 1
        if not self.pending:
            self.epoch += 1

    def count_steps(self, done: int) -> int:
        """The step on which the run will end, if it has taken `done` so far."""
        step_limit, epoch_limit = self.limits.step_limit, self.limits.epoch_limit
        if epoch_limit is None:
            assert step_limit is not None  # the config has one or the other
            return step_limit
        epochs = range(self.epoch, epoch_limit)
        steps = []
        for epoch in epochs[: max(2, ROWS_PLANNED_TO_COUNT_STEPS // len(self.rows))]:
            batches = self.rest_of_epoch() if epoch == self.epoch else self.plan_whole_epoch(epoch)
            steps.append(math.ceil(len(batches) / self.limits.accumulate_grad_batches))
        total = done + sum(steps)
        if unplanned := len(epochs) - len(steps):
            total += round(unplanned * float(np.mean(steps[1:])))  # the first may be a remainder
        return total if step_limit is None else min(total, step_limit)

    def train_dataloader(self) -> DataLoader:
        dataset = self.train.augmented(self.augmentation, self.epoch)
        return self.loader(dataset, list(self.rest_of_epoch()))

    def val_dataloader(self) -> list[DataLoader]:
        batch_duration = self.config.batch_duration
        return [
            self.loader(
                dataset, plan_in_length_order(dataset.durations, batch_duration=batch_duration)
            )
            for dataset in self.val.values()
        ]

    def loader(self, dataset: SpeechDataset, batches: Any) -> DataLoader:
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return batch_loader(
            dataset, batches, num_workers=self.config.num_workers, pin_memory=on_gpu
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "batches_done": self.batches_done,
            "batch_duration": self.config.batch_duration,
            "pending_rows": torch.from_numpy(np.concatenate([self.rows[:0], *self.pending])),
            "pending_sizes": [len(batch) for batch in self.pending],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epoch, self.batches_done = state_dict["epoch"], state_dict["batches_done"]
        rows = state_dict["pending_rows"]
        if not len(rows):
            return
        if state_dict["batch_duration"] == self.config.batch_duration:
            self.pending.extend(batch.numpy() for batch in rows.split(state_dict["pending_sizes"]))
        else:
            self.pending.extend(self.plan(rows.numpy(), self.epoch))


def as_list(paths: str | list[str]) -> list[str]:
    return [paths] if isinstance(paths, str) else paths


def short_names(paths: list[str]) -> list[str]:
    """Names for logs and metrics: the fewest last parts of the paths that tell them apart."""
    parts = [(*Path(path).parts[:-1], Path(path).name.split(".")[0]) for path in paths]
    for depth in range(1, max(map(len, parts))):
        names = ["-".join(path[-depth:]) for path in parts]
        if len(set(names)) == len(names):
            return names
    return [f"{path[-1]}-{number}" for number, path in enumerate(parts, start=1)]


def fingerprint(corpora: list[Corpus]) -> str:
    digest = hashlib.sha256()
    for corpus in corpora:
        digest.update(np.round(corpus.durations * 100).astype("<i8").tobytes())
        for text in corpus.texts():
            digest.update(f"{text}\n".encode())
    return digest.hexdigest()
