"""A training run from its config to its last model."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from asrkit.checkpoint.build import names_foreign_class
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.checkpoint.run_checkpoint import RunCheckpoint, read_run_checkpoint
from asrkit.config.resume import BATCH_SIZE_KEYS, LENGTH_KEYS, with_later_keys
from asrkit.distributed.collectives import Ranks
from asrkit.distributed.device import autocast_type, device_of_rank
from asrkit.errors import Preempted, UserError
from asrkit.nn.lora import lora_layers
from asrkit.settings import construct_named, flatten
from asrkit.training import training_wer
from asrkit.training.bad_steps import BadSteps
from asrkit.training.callbacks.checkpoint import Saving, Validations, position_of
from asrkit.training.callbacks.monitor import Progress, training_metric_names
from asrkit.training.callbacks.skipped import LeftOut
from asrkit.training.callbacks.validation_report import ValidationReport, validation_metric_names
from asrkit.training.config import RunConfig
from asrkit.training.corpora import Corpora
from asrkit.training.datamodule import TrainingData, ranks_in
from asrkit.training.finetune.freezing import Freezing, cast_frozen_weights, changing_names
from asrkit.training.finetune.interpolation import try_interpolations
from asrkit.training.initial_model import adapted_bundle, fresh_bundle
from asrkit.training.log_file import capture_log
from asrkit.training.logger import MetricsLog
from asrkit.training.measure import Measure
from asrkit.training.memory.batch_size import (
    lack_of_memory,
    settle_batch_size,
    try_costliest_batches,
)
from asrkit.training.memory.heap import return_freed_tensors
from asrkit.training.memory.probe import Shape, Trials, is_out_of_memory
from asrkit.training.module import SpeechTraining
from asrkit.training.objective import Objective
from asrkit.training.optim.ema import MovingAverage
from asrkit.training.optim.optimizers import build_optimizer
from asrkit.training.optim.schedules import SCHEDULES
from asrkit.training.run_folder import RunFolder
from asrkit.training.scorer import Scorer
from asrkit.training.speed import speed_up
from asrkit.training.summary import log_end, log_start
from asrkit.training.trainer import build_trainer, place_trainer
from asrkit.training.validation import validate_and_choose_measure

log = logging.getLogger(__name__)


def train(raw_config: dict[str, Any], ranks: Ranks) -> None:
    """Start the run, or continue it. All that can refuse it comes before the first write.

    Every rank runs this, and rank 0 alone writes.
    """
    raw_config = with_later_keys(raw_config)
    config = RunConfig.parse(raw_config)
    folder = RunFolder(Path(config.run_dir))
    with capture_log() as log_file, folder.held() if ranks.is_rank_zero else nullcontext():
        run = Run(config, raw_config, folder, ranks)
        ranks.barrier()
        if ranks.is_rank_zero:
            folder.claim(raw_config)
            log_file.start_writing(folder.log)
        ranks.stop.defer()
        with ranks.watchdog.allowing(config.monitor.stall_seconds):
            run.fit()


class Run:
    def __init__(
        self, config: RunConfig, raw_config: dict[str, Any], folder: RunFolder, ranks: Ranks
    ) -> None:
        self.config, self.folder, self.ranks = config, folder, ranks
        changes = ranks.broadcast(lambda: folder.changes(raw_config))
        self.device = device_of_rank(
            config.trainer.accelerator, config.trainer.devices, ranks.world
        )
        self.is_new = not folder.checkpoint.exists()
        # Before the data, since it fails faster.
        self.untouched = self.load_untouched() if config.finetune and self.is_new else None
        self.measure = Measure(config.scoring)
        self.corpora = corpora = Corpora(config.data)
        self.fingerprints = corpora.fingerprints | self.measure.fingerprints
        refuse_other_views(ranks, {"run_dir": self.is_new, **self.fingerprints})
        saved = None if self.is_new else self.read_checkpoint()
        bundle = saved.bundle if saved else self.first_bundle(corpora)
        model, precision = bundle.model, autocast_type(config.trainer.precision)
        objective = Objective.for_model(config.loss, model)
        self.prepare_model(bundle, saved, precision)
        self.data = TrainingData(
            corpora, bundle.tokenizer, config, model.sample_rate, ranks, self.measure
        )
        self.trainer: Trainer = build_trainer(config.trainer, self.device, ranks)
        # A resumed run keeps its rate. One that recorded none began before `auto` could be gentle.
        recorded_lr = saved.training.get("peak_lr") if saved else None
        self.optimizer = build_optimizer(
            config.optim | {"lr": recorded_lr} if recorded_lr else config.optim,
            model,
            fused=precision != torch.float16,  # or it would unscale too late for clipping
            encoder_lr_factor=config.finetune.encoder_lr_factor if config.finetune else 1.0,
            gentle=self.is_new and config.only_adjusts_weights,
        )
        on_node = ranks.world.size // ranks.world.nodes
        self.trials = Trials(model, objective, self.optimizer, precision, on_node)
        settle_batch_size(self.data, self.trials, saved)
        self.validations = Validations()
        self.saved_position = position_of(saved.training) if saved else None
        total_steps = (
            self.restore(saved, flatten(raw_config)) if saved else self.data.count_steps(0)
        )
        if total_steps > self.trainer.global_step:
            try_costliest_batches(self.data, self.trials)
        self.module = SpeechTraining(
            bundle,
            self.data,
            objective,
            self.optimizer,
            construct_named(SCHEDULES, config.schedule, "schedule", total_steps=total_steps),
            BadSteps(model, self.data, config.monitor.max_bad_steps),
            self.average[0].bundle if self.average else bundle,
        )
        log_start(config, corpora, self.module, self.device)
        if saved:
            self.log_continuing(saved, [*changes.values()], total_steps)

    def read_checkpoint(self) -> RunCheckpoint:
        finetune = self.config.finetune
        # Outside fine-tuning, a foreign class is one that the user's own config names.
        trusted = finetune.trust_code if finetune else names_foreign_class(self.config.model)
        return read_run_checkpoint(self.folder.checkpoint, trust_code=trusted, to_resume=True)

    def first_bundle(self, corpora: Corpora) -> ModelBundle:
        if self.untouched:
            return adapted_bundle(self.untouched, self.config, corpora, self.ranks)
        return fresh_bundle(self.config, corpora, self.ranks)

    def prepare_model(
        self, bundle: ModelBundle, saved: RunCheckpoint | None, precision: torch.dtype
    ) -> None:
        """In this order, so that the moving average copies LoRA's weights but not `speed`.

        Frozen weights are cast before the move, so that their float32 values stay on the host.
        """
        config, model = self.config, bundle.model
        self.freezing = [Freezing(model, config.finetune, config.seed)] if config.finetune else []
        if saved:
            for name, layer in lora_layers(model).items():
                adapter = saved.training["lora"][name]
                layer.load_state_dict({key: adapter[key] for key in ("up", "down")}, strict=False)
        if config.finetune:
            cast_frozen_weights(model, precision)
        model.to(self.device)
        self.changing = changing_names(model)
        self.average = [MovingAverage(bundle, decay)] if (decay := config.ema.decay) else []
        speed_up(model.encoder, config.speed)
        if config.speed.activation_checkpointing and self.device.type == "cpu":
            return_freed_tensors(model.width)

    def log_continuing(self, saved: RunCheckpoint, changes: list[str], total_steps: int) -> None:
        if (before := ranks_in(saved.training["data"])) != len(self.ranks):
            changes.append(f"the number of ranks was {before}, is now {len(self.ranks)}")
        changed = f" Changed: {'; '.join(changes)}." if changes else ""
        log.info(f"Continuing from step {self.trainer.global_step:,}.{changed}")
        if total_steps < self.trainer.global_step:
            log.warning("The run is already past the length asked for, and stays as it is.")

    def restore(self, saved: RunCheckpoint, after: dict[str, Any]) -> int:
        """Take up the saved state, and return the step on which the run is to end."""
        state = saved.training
        changed_data = [k for k, v in self.fingerprints.items() if state["fingerprints"][k] != v]
        if changed_data and not self.config.checkpoint.accept_changed_data:
            raise UserError(
                f"{self.folder.path} holds a run on other data: the rows of "
                f"{' and '.join(changed_data)} have changed. Give this run another run_dir, or "
                "pass checkpoint.accept_changed_data=true to continue that one on the new rows."
            )
        if "data.train" in changed_data:
            log.warning("data.train has changed, so the current epoch starts again.")
            state["data"]["pending_rows"] = []
        if rescored := [key for key in changed_data if key != "data.train"]:
            log.warning(f"{rescored[0]} has changed, so earlier models no longer compete for best.")
        else:
            self.validations = Validations(**state["validations"])
        self.data.load_state_dict(state["data"])
        if self.average:
            trained = {name: state["unaveraged"][name] for name in self.changing}
            saved.bundle.model.load_state_dict(trained, strict=False)
        self.optimizer.load_state_dict(state["optimizer"])
        self.trainer.precision_plugin.load_state_dict(state["precision"])
        place_trainer(self.trainer, state["step"], self.data)
        before = flatten(with_later_keys(state["config"]))
        changed = {key for key in LENGTH_KEYS | BATCH_SIZE_KEYS if before[key] != after[key]}
        if state["data"]["batch_limits"][0] != self.data.epochs.batch_duration:
            changed.add("data.batch_duration")
        if changed_data or changed or ranks_in(state["data"]) != len(self.ranks):
            return self.data.count_steps(state["step"])
        return state["total_steps"]

    def fit(self) -> None:
        trainer, module = self.trainer, self.module
        saving = Saving(
            module,
            self.folder,
            self.config.checkpoint,
            self.fingerprints,
            self.validations,
            self.changing,
            self.saved_position,
        )
        first_step = trainer.global_step
        if self.is_new:
            saving.save_checkpoint(trainer)  # so that a folder with results can always continue
        scorers = self.choose_measure() if self.validations.last_step is None else None
        reporters = self.reporters()
        report = next((x for x in reporters if isinstance(x, ValidationReport)), None)
        saving.load_interpolations()
        if scorers:
            self.rank_untouched(scorers, saving, report)
        self.untouched = scorers = None
        trainer.callbacks += [  # type: ignore[attr-defined]
            module.tally,
            *self.freezing,
            module.bad_steps,
            *self.average,
            LeftOut(self.data, module.tally),
            *reporters,
            saving,
            module.data_wait,
        ]
        if too_large := self.train_until_done_or_full():
            module.model.to(self.device)  # which Lightning has undone
            with self.ranks.taking_time():
                raise lack_of_memory(too_large, self.data, self.trials)
        saving.save_checkpoint(trainer)
        step = trainer.global_step
        saving.save_last_model(step, has_trained=step > first_step)
        try_interpolations(step, self.config, saving, report, self.device)
        log_end(step, saving, self.measure)

    def train_until_done_or_full(self) -> Shape | None:
        """Return any batch for which memory ran out. An error would keep its tensors alive."""
        trainer, module = self.trainer, self.module
        try:
            trainer.fit(module, self.data)
            if self.validations.last_step != trainer.global_step:
                trainer.validate(module, self.data, verbose=False)
        except SystemExit as stop:  # what Lightning makes of Ctrl-C
            raise stop if isinstance(stop, Preempted) else KeyboardInterrupt from None
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or self.data.latest is None:
                raise
            return Shape.of(self.data.latest, module.model.sample_rate)
        return None

    def load_untouched(self) -> ModelBundle:
        finetune = self.config.finetune
        assert finetune is not None
        return load_bundle(finetune.model, trust_code=finetune.trust_code)

    def choose_measure(self) -> dict[str, Scorer] | None:
        """A fine-tune validates the untouched model for this, and gets its scores back."""
        if self.config.trainer.limit_val_batches == 0:
            return None
        targets = self.corpora.target_style()
        if not self.config.finetune:
            self.measure.choose(targets, self.corpora.reference_styles(), {})
            return None
        untouched = self.untouched or self.load_untouched()
        if self.is_new and not self.config.finetune.reset:
            # No step has changed it yet, and a GPU would otherwise hold it twice.
            untouched.model.encoder = self.module.model.encoder
        scorers = validate_and_choose_measure(untouched, self.data, self.device, targets)
        self.module.model.train()
        return scorers

    def rank_untouched(
        self, scorers: dict[str, Scorer], saving: Saving, report: ValidationReport | None
    ) -> None:
        """As it came, with its own vocabulary and heads. It competes for best as step 0."""
        step = self.trainer.global_step
        if report:
            report.report(scorers, "Untouched", None if step else 0)
        saving.save_if_among_best(0, scorers)
        self.validations.untouched_wer = self.validations.last_wer
        if step:  # at step 0, scoring again after a crash costs less than a second checkpoint
            saving.save_checkpoint(self.trainer)

    def reporters(self) -> list[Callback]:
        module, heads = self.module, self.module.model.heads
        if not self.ranks.is_rank_zero:
            return [Progress(module, None, self.config.trainer)]
        names = [*training_metric_names(heads), training_wer.METRIC]
        names += validation_metric_names([*self.data.val], heads, bool(self.measure.normalizer))
        metrics = MetricsLog(self.folder, names, self.trainer.global_step)
        interval = self.config.monitor.train_wer_every_n_steps
        return [
            Progress(module, metrics, self.config.trainer),
            training_wer.TrainingWer(module.bundle, self.measure, metrics, interval),
            ValidationReport(module, metrics),
        ]


def refuse_other_views(ranks: Ranks, seen: dict[str, object]) -> None:
    first, *others = ranks.gather(seen)
    for rank, other in enumerate(others, start=1):
        for key in (key for key in first if first[key] != other[key]):
            raise UserError(
                f"Ranks 0 and {rank} find different files in {key}. Put it on a disk that all "
                "nodes share."
            )
