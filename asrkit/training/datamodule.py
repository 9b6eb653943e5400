"""A run's loaders, and how far it has got through its epochs."""

import math
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader

from asrkit.data.augment import Augmentation
from asrkit.data.dataset import SpeechDataset, batch_loader
from asrkit.data.sampling.epochs import Epochs
from asrkit.data.sampling.plan import Plan, plan_in_length_order, shard_across_ranks
from asrkit.data.sampling.planner import PlanAhead
from asrkit.distributed.collectives import Ranks
from asrkit.settings import construct
from asrkit.text.tokenizer import Tokenizer
from asrkit.training.config import RunConfig
from asrkit.training.corpora import Corpora
from asrkit.training.measure import Measure
from asrkit.training.scorer import refuse_long_utterances
from asrkit.types import Batch

# Counting a run's steps plans whole epochs up to this many rows, and extrapolates past it.
ROWS_PLANNED_TO_COUNT_STEPS = 90_000
TOKENS_A_SECOND = 25  # where data.batch_tokens is null; more than the letters of fast speech


class TrainingData(LightningDataModule):
    def __init__(
        self,
        corpora: Corpora,
        tokenizer: Tokenizer,
        config: RunConfig,
        sample_rate: int,
        ranks: Ranks,
        measure: Measure,
    ) -> None:
        super().__init__()
        self.config = data = config.data
        self.limits = config.trainer
        self.seed = config.seed
        self.ranks = ranks
        self.measure = measure
        self.train = SpeechDataset(
            corpora.train, sample_rate=sample_rate, tokenize=tokenizer.encode_known
        )
        self.val = {
            name: SpeechDataset([corpus], sample_rate=sample_rate)
            for name, corpus in corpora.val.items()
        }
        for dataset in self.val.values():
            refuse_long_utterances(dataset)
        given = {"seed": self.seed, "allow_commands": data.allow_commands}
        augmentation = construct(Augmentation, data.augment, "data.augment", **given)
        augmentation.refuse_idle_keys()
        self.epochs = Epochs(
            dataset=self.train,
            usable=[a + b for a, b in zip(corpora.usable, self.train.first_rows, strict=False)],
            passes=corpora.passes,
            augmentation=augmentation,
            **self.batch_limits(1 if data.batch_duration == "auto" else data.batch_duration),
            buckets=data.buckets,
            seed=self.seed,
            longest_joined=data.max_duration,
        )
        self.num_rows = sum(map(len, corpora.usable))
        self.ahead = PlanAhead()
        self.epoch = 0
        self.batches_done = self.done_in_epoch = 0  # by each rank
        # The epoch's batches for all ranks, once they are planned, and how many are done.
        self.plan, self.position = Plan.of([]), 0
        self.latest: Batch | None = None  # for training or validation
        self.arrived = 0.0  # when it did

    def batch_limits(self, seconds: float) -> dict[str, float]:
        tokens = self.config.batch_tokens or TOKENS_A_SECOND * seconds
        return {"batch_duration": seconds, "batch_tokens": tokens}

    def resize(self, seconds: float) -> None:
        """Call it before any epoch is planned."""
        self.epochs = replace(self.epochs, **self.batch_limits(seconds))  # type: ignore[arg-type]

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        self.latest, self.arrived = batch, time.perf_counter()
        return batch

    def plan_whole_epoch(self, epoch: int) -> Plan:
        with self.ranks.taking_time():
            plan = self.dealt(self.epochs.request(epoch).plan())
        return plan[
            : count_first(len(plan) // len(self.ranks), self.limits.limit_train_batches)
            * len(self.ranks)
        ]

    def dealt(self, plan: Plan) -> Plan:
        return shard_across_ranks(plan, self.train.durations, len(self.ranks))

    def rest_of_epoch(self) -> Plan:
        if self.position == len(self.plan):
            self.plan, self.position = self.plan_whole_epoch(self.epoch), 0
        return self.plan[self.position :]

    def finish_batch(self) -> None:
        was_first = self.position == 0  # planning ahead waits for it: start-up is busy enough
        self.position += len(self.ranks)
        self.batches_done += 1
        self.done_in_epoch += 1
        if self.position == len(self.plan):
            self.epoch, self.done_in_epoch = self.epoch + 1, 0
        elif was_first and self.ranks.world.local_rank == 0 and self.has_another_epoch():
            self.ahead.start(self.epochs.request(self.epoch + 1))

    def ends_share(self, share: float) -> bool:
        """Whether the current batch is the last of such a share of the whole epoch."""
        batches = self.done_in_epoch + (len(self.plan) - self.position) // len(self.ranks)
        return (self.done_in_epoch + 1) % max(1, int(share * batches)) == 0

    def has_another_epoch(self) -> bool:
        steps, epochs = self.limits.step_limit, self.limits.epoch_limit
        batches = self.batches_done + (len(self.plan) - self.position) // len(self.ranks)
        within_steps = steps is None or batches < steps * self.limits.accumulate_grad_batches
        return within_steps and (epochs is None or self.epoch + 1 < epochs)

    def count_steps(self, done: int) -> int:
        """The step on which the run will end, if it has taken `done` so far."""
        step_limit, epoch_limit = self.limits.step_limit, self.limits.epoch_limit
        if epoch_limit is None:
            assert step_limit is not None  # the config has one or the other
            return step_limit

        def steps_in(plan: Plan) -> int:
            return math.ceil(len(plan) / len(self.ranks) / self.limits.accumulate_grad_batches)

        total = done + (steps_in(self.rest_of_epoch()) if self.epoch < epoch_limit else 0)
        if later := range(self.epoch + 1, epoch_limit):
            planned = later[: ROWS_PLANNED_TO_COUNT_STEPS // self.num_rows] or [self.epoch]
            mean = np.mean([steps_in(self.plan_whole_epoch(epoch)) for epoch in planned])
            total += round(len(later) * float(mean))
        return total if step_limit is None else min(total, step_limit)

    def train_dataloader(self) -> DataLoader:
        return self.loader(
            self.epochs.augmented(self.epoch), self.rest_of_epoch()[self.ranks.shard]
        )

    def val_dataloader(self) -> list[DataLoader]:
        loaders = []
        for dataset in self.val.values():
            plan = plan_in_length_order(
                dataset.durations, batch_duration=self.epochs.batch_duration
            )
            own = plan[: count_first(len(plan), self.limits.limit_val_batches)][self.ranks.shard]
            # Lightning would let a rank with no batch skip the end of validation, where all meet.
            loaders.append(self.loader(dataset, own or Plan.of([own.rows])))
        return loaders

    def loader(self, dataset: SpeechDataset, batches: Plan) -> DataLoader:
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return batch_loader(
            dataset, batches, num_workers=self.config.num_workers, pin_memory=on_gpu
        )

    def teardown(self, stage: str) -> None:
        self.ahead.stop()

    def state_dict(self) -> dict[str, Any]:
        pending = self.plan[self.position :]
        return {
            "epoch": self.epoch,
            "batches_done": self.batches_done,
            "done_in_epoch": self.done_in_epoch,
            "ranks": len(self.ranks),
            "batch_limits": [self.epochs.batch_duration, self.epochs.batch_tokens],
            "pending_rows": torch.tensor(pending.rows),
            "pending_bounds": torch.tensor(pending.bounds),
            "normalizes_unasked": self.measure.normalizes_unasked,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epoch, self.batches_done = state_dict["epoch"], state_dict["batches_done"]
        # A run from before this key has ranked its models by the raw WER, and goes on so.
        self.measure.normalizes_unasked = state_dict.get("normalizes_unasked", False)
        if not len(rows := state_dict["pending_rows"]):
            return
        self.done_in_epoch = state_dict.get("done_in_epoch", 0)
        if state_dict["batch_limits"] != [self.epochs.batch_duration, self.epochs.batch_tokens]:
            self.plan = self.dealt(self.epochs.request(self.epoch, np.sort(rows.numpy())).plan())
            return
        self.plan = Plan(rows.numpy(), state_dict["pending_bounds"].numpy())
        if ranks_in(state_dict) != len(self.ranks):
            self.plan = self.dealt(self.plan)


def ranks_in(state: dict[str, Any]) -> int:
    return state.get("ranks", 1)


def count_first(batches: int, limit: float | None) -> int:
    """As Lightning means its limits, a count or a share, except that a share is never no batch."""
    if limit is None:
        return batches
    return max(1, int(limit * batches)) if isinstance(limit, float) else limit
