"""The LightningModule: one training step and one validation step."""

import logging
import math
import os
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.nn.utils import clip_grad_value_, clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from asrkit.checkpoint.model_file import ModelBundle, write_model_file
from asrkit.data.audio.downmix import describe_differing
from asrkit.distributed.collectives import Ranks
from asrkit.distributed.device import autocast_type
from asrkit.errors import UserError
from asrkit.files import expand_home, make_folder
from asrkit.heads.base import WeightedTerms
from asrkit.nn import SpecAugment
from asrkit.settings import check_path
from asrkit.text.normalization import as_names
from asrkit.text.tokenizer import Tokenizer
from asrkit.training.config import RunConfig
from asrkit.training.datamodule import SpeechDataModule, loader_names, ranks_of, warn_if_unsharded
from asrkit.training.finetune.freezing import (
    Freezing,
    cast_frozen_weights,
    changing_names,
)
from asrkit.training.finetune.new_tokens import longer_steps
from asrkit.training.lightning_compat import gradient_group, set_max_steps
from asrkit.training.loggers.trackers import log_transcripts
from asrkit.training.memory.heap import return_freed_tensors
from asrkit.training.objective import Objective
from asrkit.training.optim.ema import Ema
from asrkit.training.optim.optimizers import build_optimizer
from asrkit.training.optim.schedules import Schedule, build_schedule
from asrkit.training.optim.sharing import share_muon
from asrkit.training.optim.time_budget import TimeBudget
from asrkit.training.planned_epochs import PlannedEpochs
from asrkit.training.reports.skipped import NonFiniteSteps, SkippedUtterances, running_statistics
from asrkit.training.reports.steps import StepMetrics
from asrkit.training.speed.paths import speed_up
from asrkit.training.validation.advice import not_learning
from asrkit.training.validation.heads import better_head
from asrkit.training.validation.report import ValidationReport, validation_metrics
from asrkit.training.validation.scorer import Scorer
from asrkit.training.validation.scoring import ValidationScoring
from asrkit.types import Batch

log = logging.getLogger(__name__)


class BatchStats(NamedTuple):
    """Sums over the current batches of all ranks."""

    count: int = 0  # type: ignore[assignment]  # what the loss is a mean over
    samples: int = 0
    reads: int = 0  # utterances, readable or not
    load_errors: int = 0
    stop_signals: int = 0
    dead_workers: int = 0
    milliseconds: int = 0  # of a time budget, by rank 0's clock


class SpeechModule(LightningModule):
    """Trains a speech model on `Batch`es, under `asrkit.train` or any `Trainer`.

    It sets the learning rate itself from the step, and logs the metrics of `metrics.csv`.

    Attributes:
        model: The `SpeechModel` in training, with `features`, `encoder` and its heads.
        tokenizer: Its tokenizer, for `asrkit.data.CutDataset`.
    """

    optimizer: Optimizer
    schedule: Schedule
    time_budget: TimeBudget | None = None

    def __init__(
        self,
        bundle: ModelBundle,
        config: RunConfig,
        scoring: ValidationScoring,
        loss_terms: WeightedTerms | None = None,
        *,
        ranks: Ranks | None = None,  # of `asrkit.train`, which also sets `optimizer` and `schedule`
        device: torch.device | None = None,
        adapters: dict[str, Any] | None = None,  # LoRA's, from a checkpoint
    ) -> None:
        super().__init__()
        self.bundle, self.config, self.scoring = bundle, config, scoring
        self.in_run, self.ranks = ranks is not None, ranks or Ranks()
        self.model = model = bundle.model.train()
        self.prompter = bundle.prompter(config.decoding.prompt_fields)
        self.objective = Objective(config.loss, model, loss_terms, bundle.tokenizer, self.prompter)
        self.loss_modules = nn.ModuleList(self.objective.modules.values())
        self.freezing = Freezing(model, config.finetune, config.seed) if config.finetune else None
        for name, saved in (adapters or {}).items():
            weights = {key: saved[key] for key in ("up", "down")}
            model.get_submodule(name).load_state_dict(weights, strict=False)
        self.autocast_type = autocast_type(config.trainer.precision, device or self.device)
        if config.finetune:  # before the move, so that the float32 values stay on the host
            cast_frozen_weights(model, self.autocast_type)
        self.to(device or "cpu")
        self.changing = changing_names(model)
        # The EMA copies the model now, with LoRA's layers but without `speed`'s wrappers.
        self.ema = Ema(bundle, config.ema.decay) if config.ema.decay else None
        if config.speed.activation_checkpointing and self.device.type == "cpu":
            return_freed_tensors(model.width)
        self.validation_report, self.non_finite = ValidationReport(), NonFiniteSteps(self)
        self.scorers: dict[str, Scorer] = {}  # by validation set
        self.default_head = bundle.default_head  # as of the latest validation
        self.latest_batch: Batch | None = None
        self.is_accumulating = False  # gradients that no optimiser step has used yet
        self.worker_death = ""  # the message, once this rank's loader worker or store has failed

    @property
    def tokenizer(self) -> Tokenizer:
        return self.bundle.tokenizer

    @property
    def eval_bundle(self) -> ModelBundle:
        """What is validated and saved: the EMA model if there is one."""
        return replace(self.ema.bundle if self.ema else self.bundle, default_head=self.default_head)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file, with LoRA merged and the EMA's weights. Only rank 0 writes.

        Args:
            path: A `.safetensors` file, which `asrkit.load` and every command read.
        """
        check_path("path", path)
        if self.global_rank == 0:
            make_folder((file := Path(expand_home(path))).parent)
            write_model_file(replace(self.eval_bundle, step=self.global_step), file)

    def setup(self, stage: str) -> None:
        if self.trainer.precision not in ("32-true", "16-mixed", "bf16-mixed"):
            raise UserError(
                "The weights stay in 32 bits. Use precision 32, bf16-mixed or 16-mixed."
            )
        if not self.in_run:
            self.ranks = ranks_of(self.trainer)
            if self.freezing:
                self.freezing.reset()

    def on_fit_start(self) -> None:
        if not self.in_run:
            paths = self.speed_up(autocast_type(self.trainer.precision, self.device))  # type: ignore[arg-type]
            if paths:
                log.info(f"The model trains with {', '.join(paths)}.")

    def speed_up(self, dtype: torch.dtype) -> list[str]:
        """Choose the model's fast paths for autocast's `dtype` on this device, and name them."""
        seconds = self.config.data.batch_duration
        return speed_up(
            self.model, self.config.speed, dtype, math.inf if seconds == "auto" else seconds
        )

    def teardown(self, stage: str) -> None:
        if not self.in_run:
            self.ranks = Ranks()

    def new_optimizer(
        self, *, fused: bool, lr: float | None = None, may_be_gentle: bool = True
    ) -> Optimizer:
        finetune = self.config.finetune
        return build_optimizer(
            self.config.optim | {"lr": lr} if lr else self.config.optim,
            self.model,
            self.loss_modules,
            fused=fused,
            encoder_lr_factor=finetune.encoder_lr_factor if finetune else 1.0,
            gentle=may_be_gentle and self.config.only_adjusts_weights,
        )

    def configure_optimizers(self) -> Optimizer:
        if not self.in_run:
            steps = self.trainer.estimated_stepping_batches
            if not 0 < steps < float("inf"):
                raise UserError("The schedule needs the run's length. Give the Trainer max_steps.")
            self.optimizer = self.new_optimizer(fused=self.scaler is None)
            self.schedule = build_schedule(self.config.schedule, self.optimizer, int(steps))
        return self.optimizer

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def on_train_start(self) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        source = data.source if isinstance(data, SpeechDataModule) else None
        self.planned_epochs = source if isinstance(source, PlannedEpochs) else None
        self.log_interval: int = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        self.started_batch, self.is_accumulating = -1, False
        self.skipped, self.step_metrics = SkippedUtterances(self), StepMetrics(self)
        self.non_finite.start()
        if self.time_budget:
            self.time_budget.start()
        warn_if_unsharded(self.trainer)
        if self.ema:
            self.ema.follow(self.model)
        share_muon(self.optimizer, self.ranks, gradient_group(self.trainer))

    def on_train_end(self) -> None:
        share_muon(self.optimizer, self.ranks, None)  # or the module would keep the group alive

    def prompted(self, batch: Batch) -> Batch:
        """Prompts are made here, so that a user's loader need give only its rows' fields."""
        if not self.prompter.format:
            return batch
        prompts = map(self.prompter.prompt, batch.fields or [{}] * len(batch), batch.ids)
        return self.objective.prompted(batch, [*prompts])

    def receive(self, batch: Batch) -> None:
        if not isinstance(batch, Batch):
            raise UserError(
                f"The loader yields a {type(batch).__name__}, and asrkit takes a Batch. Load cuts "
                "with DataLoader(asrkit.data.CutDataset(module.tokenizer), sampler=..., "
                "batch_size=None)."
            )
        self.latest_batch, self.batch_arrived = batch, time.perf_counter()
        if names := batch.differing_channels:
            self.validation_report.warn_once("channels", describe_differing({min(names)}))

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        """Derive all that varies from the position, so that a resumed run is the same run.

        `asrkit.train` calls it ahead of the user's callbacks too. It acts once for each batch.
        """
        if (position := self.trainer.fit_loop.total_batch_idx) == self.started_batch:
            return
        self.receive(batch)
        self.started_batch, step = position, self.global_step + 1
        self.ranks.progress(f"step {step}")
        budget = self.time_budget
        sums = self.ranks.sum(
            self.prompted(batch).count,
            int(batch.audio.lengths.sum()),
            len(batch) + len(batch.unreadable),
            len(batch.unreadable) + len(batch.clamped),
            len(self.ranks.stop.received),
            bool(self.worker_death),
            1000 * budget.clock() if budget and self.ranks.is_rank_zero else 0,
        )
        self.batch_stats = BatchStats(*map(int, sums))
        if budget:
            budget.spent = self.batch_stats.milliseconds / 1000
            last = max(step, budget.last_step(self.global_step))
            self.schedule = replace(self.schedule, total_steps=last)
            set_max_steps(self.trainer, last)
        if self.freezing:
            self.freezing.update(step)
        if not self.trainer.lr_scheduler_configs:  # as SWA and `Tuner.lr_find` add
            self.schedule.set_lr(self.optimizer, step)
        if isinstance(self.model.augment, SpecAugment):
            # A model that meets full masking before it has found any alignment can stay all blank.
            self.model.augment.strength = self.schedule.warmed_up(step)
        entropy = np.random.SeedSequence([self.config.seed, position, self.ranks.world.rank])
        torch.manual_seed(int(entropy.generate_state(1)[0]))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        self.is_accumulating, batch = True, self.prompted(batch)
        progress = min(1.0, self.global_step / max(1, self.schedule.total_steps))
        losses = self.objective(batch, self.global_step + 1, progress) if len(batch) else None
        self.step_metrics.add(batch, losses)
        self.too_short = losses.too_short if losses else None
        if losses:
            total = losses.total
        else:  # a rank with no readable utterance must still take part in DDP's all-reduce
            trained = [x for x in self.parameters() if x.requires_grad]
            # A run's DDP looks for unused parameters. A user's may wait for every gradient.
            used = trained[:1] if self.in_run else trained
            total = 0.0 * torch.stack([x.sum() for x in used]).sum()
        # DDP takes the mean over ranks, and this makes it the mean over all their tokens.
        loss = total / (max(1, self.batch_stats.count) / len(self.ranks))
        return self.non_finite.watch(batch, loss)

    def on_after_backward(self) -> None:
        self.non_finite.restore_batch_norms()

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        # Lightning's own clipping refuses a fused optimiser even in bf16, where nothing is scaled.
        trained = [parameter for parameter in self.parameters() if parameter.grad is not None]
        foreach = self.device.type != "mps"
        norm = get_total_norm([x.grad for x in trained if x.grad is not None], foreach=foreach)
        if gradient_clip_val and gradient_clip_algorithm == "value":
            clip_grad_value_(trained, gradient_clip_val, foreach)
        elif gradient_clip_val:
            clip_grads_with_norm_(trained, gradient_clip_val, norm, foreach)
        self.step_metrics.add_gradient_norm(norm)
        self.non_finite.skip_if_non_finite(self.optimizer, norm)

    def optimizer_step(self, *arguments: Any, **keywords: Any) -> None:
        """All that follows a step is done here, so that callbacks find it done."""
        with self.new_tokens_sped_up():
            super().optimizer_step(*arguments, **keywords)
        self.is_accumulating, step = False, self.global_step + 1
        self.ranks.progress(f"the end of step {step}")
        if self.ema:
            self.ema.update(step)
        assert self.latest_batch is not None
        if metrics := self.step_metrics.finish_step(step, self.latest_batch):
            self.log_metrics(metrics, step)

    def new_tokens_sped_up(self) -> AbstractContextManager[None]:
        if not (self.config.finetune and (rate := self.config.finetune.token_lr)):
            return nullcontext()
        return longer_steps(
            self.model, self.bundle.new_tokens, rate / self.optimizer.defaults["lr"]
        )

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        self.skipped.add(batch, batch_idx, self.too_short)
        self.step_metrics.mark_idle()

    def on_train_epoch_end(self) -> None:
        self.non_finite.report_last_step()
        self.skipped.report_totals()

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        """As `log_dict`, for values that are already the same on every rank, at a given step."""
        tensors = {name: torch.tensor(float(value)) for name, value in metrics.items()}
        self.trainer.callback_metrics.update(tensors)
        self.trainer.logged_metrics.update(tensors)
        shown = metrics.keys() & {"train/loss", "val/wer"}
        self.trainer.progress_bar_metrics.update({name: metrics[name] for name in sorted(shown)})
        for logger in self.loggers:
            logger.log_metrics(dict(metrics), step)
            logger.save()

    @property
    def validates_in_training(self) -> bool:
        return self.trainer.state.fn == TrainerFn.FITTING and not self.trainer.sanity_checking

    def on_validation_start(self) -> None:
        self.validation_started = time.perf_counter()
        if self.validates_in_training:
            self.non_finite.report_last_step()
        # Each rank's batch norms have met other batches. Rank 0's are those that are saved.
        if len(self.ranks) > 1:
            statistics = running_statistics(self.eval_bundle.model)
            firsts = self.ranks.broadcast(lambda: [x.cpu() for x in statistics])
            for statistic, first in zip(statistics, firsts, strict=True):
                statistic.copy_(first)
        loss = self.objective, as_names(self.config.data.normalize)
        scorer = partial(Scorer, self.eval_bundle, self.model.heads, given=self.prompter.given)
        self.scorers = {
            name: scorer(self.scoring.normalizer, *loss)
            for name in loader_names(self.trainer.val_dataloaders)
        }

    def validation_step(
        self, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, list[str]]:
        """Return each head's hypotheses."""
        self.receive(batch)
        self.ranks.progress(f"the validation after step {self.global_step}")
        return list(self.scorers.values())[dataloader_idx].add(batch)

    def on_validation_epoch_end(self) -> None:
        for scorer in self.scorers.values():
            scorer.all_reduce(self.ranks)
        if self.trainer.sanity_checking:
            return
        step, title = self.global_step, f"Step {self.global_step}"
        if self.in_run or self.validates_in_training:
            self.default_head = better_head(self.scorers)
            self.log_validation(self.scorers, title, step)
            for topic, advice in not_learning(self.scorers, step, self.schedule, self.config):
                self.validation_report.warn_once(topic, advice)
        else:  # `Trainer.validate` returns only what went through `log`
            self.log_validation(self.scorers, title, None)
            self.log_dict(validation_metrics(self.scorers))

    def on_validation_end(self) -> None:
        if self.validates_in_training:
            self.step_metrics.started += time.perf_counter() - self.validation_started
            self.step_metrics.mark_idle()

    def log_validation(self, scorers: dict[str, Scorer], title: str, step: int | None) -> None:
        """To the log and, given a step, to the loggers."""
        self.validation_report.log(scorers, title, with_examples=bool(step))
        if step is not None:
            self.log_metrics(validation_metrics(scorers), step)
            for logger in self.loggers if self.ranks.is_rank_zero else ():
                log_transcripts(logger, scorers, step)
