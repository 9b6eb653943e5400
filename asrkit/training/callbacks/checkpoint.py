"""When a run validates, saves `last.ckpt` and stops."""

import sys
from dataclasses import asdict, replace
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint, LambdaCallback, Timer
from torch import Tensor

from asrkit.checkpoint.run_checkpoint import RunCheckpoint, write_run_checkpoint
from asrkit.data.dataset import collate
from asrkit.data.storage.remote import StoreError
from asrkit.data.workers import WorkerDied
from asrkit.errors import Preempted, UserError
from asrkit.training.callbacks.best_models import BestModels
from asrkit.training.callbacks.states import CallbackStates, loss_term_states, serialized
from asrkit.training.module import SpeechModule
from asrkit.training.planned_epochs import PlannedEpochs
from asrkit.training.reports.skipped import diverged
from asrkit.types import Batch


class RunCheckpointer(Checkpoint):
    """Lightning calls a `Checkpoint` last, so the other callbacks' states are up to date.

    A checkpoint holds no gradients, so none is saved, and no run stops, while they accumulate.
    """

    def __init__(
        self,
        module: SpeechModule,
        planned: PlannedEpochs,
        best: BestModels,
        callbacks: CallbackStates,
        config: dict[str, Any],
        fingerprints: dict[str, str],
        saved_position: dict[str, Any] | None,
    ) -> None:
        self.module, self.planned, self.best = module, planned, best
        self.callbacks, self.config, self.fingerprints = callbacks, config, fingerprints
        self.saved_position = saved_position  # of the checkpoint on disk
        self.previous_step: int | None = None  # of previous.ckpt, if this command has made it
        self.is_due = self.stop_is_held = False
        # Saving precedes the user's callbacks, so no saved state counts a batch not trained on.
        self.first_callback = LambdaCallback(on_train_batch_start=self.before_batch)

    def setup(self, *_: Any, **__: Any) -> None:
        self.callbacks.load()

    def on_train_start(self, *_: Any) -> None:
        # Refuse now what the first checkpoint would refuse.
        self.callbacks.state_dict()
        self.trained_weights()

    def before_batch(self, trainer: Trainer, _: Any, batch: Any, batch_idx: int) -> None:
        self.module.on_train_batch_start(batch, batch_idx)
        # A save at the end of the batch before would let a resume skip that validation.
        stats = self.module.batch_stats
        if (stats.stop_signals or stats.dead_workers) and not self.module.is_accumulating:
            self.save(trainer)
            death = max(self.module.ranks.gather(self.module.worker_death))
            if stats.stop_signals:
                raise Preempted
            step = trainer.global_step
            raise UserError(f"{death} The run is saved at step {step:,}, and resumes from there.")
        self.save_if_due(trainer)

    def on_worker_death(self, death: WorkerDied | StoreError) -> Batch | None:
        """The run stops before its next step, and needs new workers only to get there."""
        module = self.module
        module.worker_death = str(death)
        can_stop = module.trainer.training and not module.is_accumulating
        if isinstance(death, StoreError) and module.ranks.stop.received and not can_stop:
            raise Preempted  # so that the job is requeued, and resumes from its last checkpoint
        return collate([], {}) if can_stop else None

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # Lightning would take a fraction of what a resume has left of the epoch.
        if isinstance(fraction := trainer.val_check_interval, float):
            trainer.val_check_batch = 1 if self.planned.ends_fraction(fraction) else sys.maxsize
        self.planned.finish_batch()
        self.hold_stop_until_step(trainer)
        if self.is_finished(trainer):  # the last step is always validated
            trainer.val_check_batch, trainer.check_val_every_n_epoch = 1, None
        interval = self.module.config.checkpoint.every_n_steps
        if interval and not self.module.is_accumulating and trainer.global_step % interval == 0:
            self.is_due = True

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.sanity_checking:
            return
        self.best.save_if_among_best(trainer.global_step, self.module.scorers)
        self.hold_stop_until_step(trainer)
        self.is_due = True
        # Some callbacks, such as EarlyStopping, act on this validation only at the epoch's end.
        if not (trainer.is_last_batch or self.is_finished(trainer)):
            self.save_if_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        self.save_if_due(trainer)
        self.module.step_metrics.mark_idle()

    def hold_stop_until_step(self, trainer: Trainer) -> None:
        wanted, must_wait = trainer.should_stop or self.stop_is_held, self.module.is_accumulating
        trainer.should_stop, self.stop_is_held = wanted and not must_wait, wanted and must_wait

    def is_finished(self, trainer: Trainer) -> bool:
        return trainer.should_stop or self.is_at_end(trainer)

    def is_at_end(self, trainer: Trainer) -> bool:
        steps, epochs = trainer.max_steps, trainer.max_epochs or 0
        return 0 <= steps <= trainer.global_step or 0 <= epochs <= self.planned.epoch

    def is_out_of_time(self, trainer: Trainer) -> bool:
        return trainer.should_stop and is_late(trainer) and not self.is_at_end(trainer)

    def stopped_by(self, trainer: Trainer) -> list[str]:
        """The user's callbacks, if one of them, and not the clock, has ended the run."""
        is_stopped = trainer.should_stop and not is_late(trainer)
        return sorted(self.callbacks.callbacks) if is_stopped else []

    def save_if_due(self, trainer: Trainer) -> None:
        if self.is_due and not self.module.is_accumulating:
            self.save(trainer)

    def save(self, trainer: Trainer) -> None:
        """Every rank must call it. Rank 0 holds all that the others do, and writes."""
        module, self.is_due = self.module, False
        module.non_finite.report_last_step()
        callbacks = self.callbacks.state_dict()
        if not module.ranks.is_rank_zero:
            return
        scoring = module.scoring
        ranking = {"normalizes_unasked": scoring.normalizes_unasked, "ranks_by": scoring.ranks_by}
        training = {
            "step": trainer.global_step,
            "total_steps": module.schedule.total_steps,
            "peak_lr": module.optimizer.defaults["lr"],
            "optimizer": module.optimizer.state_dict(),
            "precision": trainer.precision_plugin.state_dict(),
            "data": self.planned.state_dict() | ranking,
            "fingerprints": self.fingerprints,
            "validations": asdict(self.best.validations),
            "config": self.config,
            "callbacks": callbacks,
            "stopped_by": self.stopped_by(trainer),
            "loss_terms": loss_term_states(module.objective),
        }
        if module.time_budget:
            training["time_budget"] = module.time_budget.state_dict()
        if (position := position_of(training)) != self.saved_position:
            self.write(training)
            self.previous_step = self.saved_position["step"] if self.saved_position else None
            self.saved_position = position
        # Outranked models go only now: until this checkpoint was whole, the last one named them.
        self.best.delete_outranked()

    def trained_weights(self) -> dict[str, Tensor]:
        state = self.module.model.state_dict()
        if gone := [name for name in self.module.changing if name not in state]:
            raise UserError(
                f"A callback has replaced the model's {gone[0]}, so last.ckpt cannot hold it. One "
                "that changes the model's structure needs asrkit.build and a Trainer of your own."
            )
        return {name: state[name] for name in self.module.changing}

    def write(self, training: dict[str, Any]) -> None:
        trained = self.trained_weights()
        if not all(x.isfinite().all() for x in trained.values()):
            raise diverged(f"the weights are not finite at step {training['step']}")
        if self.module.ema:
            training = training | {"unaveraged": trained}
        bundle = replace(self.module.eval_bundle, step=training["step"])
        checkpoint, folder = RunCheckpoint(bundle, training), self.best.folder
        write_run_checkpoint(checkpoint, folder.checkpoint, folder.previous_checkpoint)


def is_late(trainer: Trainer) -> bool:
    timers = [x for x in trainer.callbacks if isinstance(x, Timer)]  # type: ignore[attr-defined]
    return any((left := x.time_remaining()) is not None and left <= 0 for x in timers)


def position_of(training: dict[str, Any]) -> dict[str, Any]:
    """The parts of a checkpoint's state that tell it from any other of its run."""
    position = {key: x for key, x in training["data"].items() if not key.startswith("pending_")}
    for key in ("step", "total_steps", "fingerprints", "validations", "config"):
        position[key] = training[key]
    callbacks = serialized(training.get("callbacks", {}))
    position.setdefault("ranks_by", "wer")
    return position | {"callbacks": callbacks, "stopped_by": training.get("stopped_by", [])}
