"""asrkit's own source of batches: each epoch is planned whole, so its position can be saved."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.augment import Augmentation
from asrkit.data.dataset import SpeechDataset, batch_loader
from asrkit.data.sampling.epochs import Epochs
from asrkit.data.sampling.plan import Plan, shard_across_ranks
from asrkit.data.sampling.planner import PlanAhead
from asrkit.data.sampling.prefetch import Prefetching
from asrkit.data.sampling.windows import TRAINING_SHARE
from asrkit.data.storage.cache import use_cache
from asrkit.distributed.collectives import Ranks
from asrkit.settings import construct
from asrkit.training.config import RunConfig, count_first
from asrkit.training.corpora import Corpora
from asrkit.training.targets.rows import target_tokens, task_columns
from asrkit.types import Batch

# Counting a run's steps plans whole epochs up to this many rows, and extrapolates past it.
ROWS_PLANNED_TO_COUNT_STEPS = 90_000
TOKENS_A_SECOND = 25  # where data.batch_tokens is null; more than the letters of fast speech


class PlannedEpochs:
    def __init__(
        self, config: RunConfig, corpora: Corpora, bundle: ModelBundle, ranks: Ranks
    ) -> None:
        self.config = data = config.data
        self.limits, self.ranks = config.trainer, ranks
        prompter = bundle.prompter(config.decoding.prompt_fields)
        self.dataset = SpeechDataset(
            corpora.train,
            sample_rate=bundle.model.sample_rate,
            tokenize=partial(target_tokens, bundle.tokenizer, prompter),
        )
        # The channels and the column names are the speech's, and not the noise's.
        keys = data.read_keys() | {"channels": "average", "text_field": None, "audio_field": None}
        given = {"seed": config.seed, "read_keys": keys}
        augmentation = construct(Augmentation, data.augment, "data.augment", **given)
        augmentation.refuse_idle_keys()
        self.epochs = Epochs(
            dataset=self.dataset,
            usable=[a + b for a, b in zip(corpora.usable, self.dataset.first_rows, strict=False)],
            passes=corpora.passes,
            augmentation=augmentation,
            **self.batch_limits(1 if data.batch_duration == "auto" else data.batch_duration),
            buckets=data.buckets,
            seed=config.seed,
            longest_joined=data.max_duration,
            cache=data.cache,
            **task_columns(corpora, bundle.tokenizer, prompter),
        )
        self.num_rows = sum(map(len, corpora.usable))
        self.ahead = PlanAhead()
        self.epoch = 0
        self.batches_done = self.done_in_epoch = 0  # by each rank
        # The epoch's batches for all ranks, once they are planned, and how many are done.
        self.plan, self.position = Plan.of([]), 0

    def batch_limits(self, seconds: float) -> dict[str, Any]:
        tokens = self.config.batch_tokens or TOKENS_A_SECOND * seconds
        return {"batch_duration": seconds, "batch_tokens": tokens}

    def resize(self, seconds: float) -> None:
        """Set the batch duration, before any epoch is planned."""
        self.epochs = replace(self.epochs, **self.batch_limits(seconds))

    def drawn_as(self, epoch: int) -> int:
        """The epoch whose order and augmentation `epoch` has."""
        return 0 if self.limits.overfit_batches else epoch

    def plan_whole_epoch(self, epoch: int) -> Plan:
        with self.ranks.no_timeout():
            plan = self.sharded(self.epochs.request(self.drawn_as(epoch)).plan(), epoch)
        batches = count_first(len(plan) // len(self.ranks), self.limits.train_batch_limit)
        return plan[: batches * len(self.ranks)]

    def sharded(self, plan: Plan, epoch: int) -> Plan:
        windows = self.epochs.windows(self.drawn_as(epoch))
        first_parts = None if windows is None else windows[:, 0]
        return shard_across_ranks(plan, self.dataset.durations, len(self.ranks), first_parts)

    def rest_of_epoch(self) -> Plan:
        if self.position == len(self.plan):
            self.plan, self.position = self.plan_whole_epoch(self.epoch), 0
        return self.plan[self.position :]

    def loader(self, epoch: int, *, pin_memory: bool) -> Prefetching[Batch]:
        if epoch != self.epoch:  # a user's Trainer does not call `finish_batch`
            self.epoch, self.plan, self.position = epoch, Plan.of([]), 0
        use_cache(self.config.cache)  # the program may have opened other data since
        plan = self.rest_of_epoch()
        batches = batch_loader(
            self.epochs.augmented(self.drawn_as(epoch)),
            plan[self.ranks.shard],
            num_workers=self.config.num_workers,
            pin_memory=pin_memory,
        )
        return Prefetching(batches, self.epochs.sharded, plan, len(self.ranks), TRAINING_SHARE)

    @property
    def batches_left(self) -> int:
        """In this epoch, for each rank."""
        return (len(self.plan) - self.position) // len(self.ranks)

    def finish_batch(self) -> None:
        # The next epoch is planned only after the first batch, since start-up is busy enough.
        was_first = self.position == 0
        self.position += len(self.ranks)
        self.batches_done += 1
        self.done_in_epoch += 1
        if self.position == len(self.plan):
            self.epoch, self.done_in_epoch = self.epoch + 1, 0
        elif was_first and self.ranks.world.local_rank == 0 and self.has_another_epoch():
            self.ahead.start(self.epochs.request(self.drawn_as(self.epoch + 1)))

    def ends_fraction(self, fraction: float) -> bool:
        """Whether the current batch is the last of such a fraction of the whole epoch."""
        batches = self.done_in_epoch + self.batches_left
        return (self.done_in_epoch + 1) % max(1, int(fraction * batches)) == 0

    def has_another_epoch(self) -> bool:
        steps, epochs = self.limits.step_limit, self.limits.epoch_limit
        batches = self.batches_done + self.batches_left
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
        }

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        self.epoch, self.batches_done = state["epoch"], state["batches_done"]
        if not len(rows := state["pending_rows"]):
            return
        self.done_in_epoch = state.get("done_in_epoch", 0)
        if state["batch_limits"] != [self.epochs.batch_duration, self.epochs.batch_tokens]:
            request = self.epochs.request(self.drawn_as(self.epoch), np.sort(rows.numpy()))
            self.plan = self.sharded(request.plan(), self.epoch)
            return
        self.plan = Plan(rows.numpy(), state["pending_bounds"].numpy())
        if ranks_in(state) != len(self.ranks):
            self.plan = self.sharded(self.plan, self.epoch)


def ranks_in(state: dict[str, Any]) -> int:
    return state.get("ranks", 1)
