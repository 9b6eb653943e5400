"""What a run saves, and when: `last.ckpt`, the best models and the last one."""

import json
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pytorch_lightning import Callback, Trainer

from asrkit.checkpoint.load import top_file
from asrkit.checkpoint.model_file import ModelBundle, stored_step, write_model_file
from asrkit.checkpoint.run_checkpoint import RunCheckpoint, write_run_checkpoint
from asrkit.errors import Preempted, UserError
from asrkit.files import link_file, make_folder, write_text
from asrkit.metrics.error_counts import Score
from asrkit.training.bad_steps import diverged
from asrkit.training.config import CheckpointConfig
from asrkit.training.module import SpeechTraining
from asrkit.training.run_folder import RunFolder
from asrkit.training.scorer import Scorer

Tried = dict[float, dict[str, Scorer]]  # by an interpolation's weight, then by validation set


@dataclass
class Validations:
    """The validated steps with the lowest WER, best first."""

    ranking: list[dict[str, Any]] = field(default_factory=list)  # each: step, wer by head
    last_step: int | None = None
    last_wer: dict[str, float] | None = None
    untouched_wer: dict[str, float] | None = None  # of the model that is being fine-tuned

    def add(self, step: int, wer: dict[str, float], keep: int) -> int | None:
        """Rank `step`, and return its place if it is among the `keep` best."""
        entry = {"step": step, "wer": wer}
        others = [other for other in self.ranking if other["step"] != step]
        ranked = sorted([*others, entry], key=merit)
        self.ranking, self.last_step, self.last_wer = ranked[:keep], step, wer
        return self.ranking.index(entry) if entry in self.ranking else None


def merit(entry: dict[str, Any]) -> tuple[float, ...]:
    """Of equals, the one that has trained longer comes first."""
    return *rates(entry), -entry["step"]


def rates(entry: dict[str, Any]) -> list[float]:
    """The default head decides, then any other."""
    return [*entry["wer"].values(), math.inf][:2]


class Saving(Callback):
    def __init__(
        self,
        module: SpeechTraining,
        folder: RunFolder,
        config: CheckpointConfig,
        fingerprints: dict[str, str],
        validations: Validations,
        changing: list[str],
        saved_position: dict[str, Any] | None,
    ) -> None:
        self.module = module
        self.folder = folder
        self.config = config
        self.fingerprints = fingerprints
        self.validations = validations
        self.changing = changing  # the names of the tensors that train
        self.saved_position = saved_position  # of the checkpoint on disk
        self.interpolations: list[dict[str, Any]] = []  # each: step, weight, wer by head
        self.step_before_batch = -1
        self.due = False

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        # Not at the end of the batch before: a resume from there would skip its validation.
        if self.module.tally.told_to_stop and self.between_steps(trainer):
            self.save_checkpoint(trainer)
            self.module.ranks.barrier()
            raise Preempted
        self.save_checkpoint_if_due(trainer)
        self.step_before_batch = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not self.between_steps(trainer):
            trainer.should_stop = False  # trainer.max_time will ask again after the next batch
        interval = self.config.every_n_steps
        if interval and self.between_steps(trainer) and trainer.global_step % interval == 0:
            self.due = True

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        if not trainer.sanity_checking:
            self.save_if_among_best(trainer.global_step, self.module.scorers)
            self.due = True
            self.save_checkpoint_if_due(trainer)

    def between_steps(self, trainer: Trainer) -> bool:
        """False while gradients are accumulating, which a checkpoint does not hold."""
        return trainer.global_step != self.step_before_batch

    def save_checkpoint_if_due(self, trainer: Trainer) -> None:
        if self.due and self.between_steps(trainer):
            self.save_checkpoint(trainer)

    def save_checkpoint(self, trainer: Trainer) -> None:
        self.due = False
        self.module.bad_steps.settle(trainer)
        if not self.module.ranks.is_rank_zero:  # which holds all that the others do
            return
        training = {
            "step": trainer.global_step,
            "total_steps": self.module.schedule.total_steps,
            "peak_lr": self.module.peak_lr,
            "optimizer": self.module.optimizer.state_dict(),
            "precision": trainer.precision_plugin.state_dict(),
            "data": self.module.data.state_dict(),
            "fingerprints": self.fingerprints,
            "validations": asdict(self.validations),
            "config": self.folder.stored_config(),
        }
        if (position := position_of(training)) != self.saved_position:
            self.write_checkpoint(training)
            self.saved_position = position
        # Only now: until this checkpoint was whole, the one before it still ranked them.
        best = {top_file(self.folder.path, entry["step"]) for entry in self.validations.ranking}
        for path in set(self.folder.top.glob("step-*.safetensors")) - best:
            path.unlink()

    def write_checkpoint(self, training: dict[str, Any]) -> None:
        state = self.module.model.state_dict()
        trained = {name: state[name] for name in self.changing}
        if not all(x.isfinite().all() for x in trained.values()):
            raise diverged(f"the weights are not finite at step {training['step']}")
        if self.module.kept is not self.module.bundle:
            training = training | {"unaveraged": trained}
        kept = replace(self.module.kept, step=training["step"])
        write_run_checkpoint(RunCheckpoint(kept, training), self.folder.checkpoint)

    def save_if_among_best(self, step: int, scorers: dict[str, Scorer]) -> None:
        place = self.validations.add(step, pooled_wer(scorers), keep=max(1, self.config.keep_best))
        if place is None or not self.module.ranks.is_rank_zero:
            return
        [first, *_] = scorers.values()
        bundle, top = replace(first.bundle, step=step), top_file(self.folder.path, step)
        if self.config.keep_best:
            make_folder(self.folder.top)
            write_model_file(bundle, top)
        if place > 0 or self.best_interpolation():
            return
        if self.config.keep_best:
            link_file(top, self.folder.best_model)
        else:
            write_model_file(bundle, self.folder.best_model)

    def save_last_model(self, step: int, *, has_trained: bool) -> None:
        """`has_trained` is of this command. A link, if the step's validation saved the model."""
        if not self.module.ranks.is_rank_zero:
            return
        if not has_trained and stored_step(self.folder.last_model) == step:
            return
        ranked = [entry["step"] for entry in self.validations.ranking]
        top = top_file(self.folder.path, step)
        # A fine-tuning run's step 0 is the model as it came, without any new vocabulary or head.
        is_saved = step > 0 and step in ranked
        if is_saved and top.exists():
            link_file(top, self.folder.last_model)
        elif is_saved and not self.config.keep_best and not self.best_interpolation():
            link_file(self.folder.best_model, self.folder.last_model)
        else:
            write_model_file(replace(self.module.kept, step=step), self.folder.last_model)

    def best_interpolation(self) -> dict[str, Any] | None:
        """The one that `best.safetensors` holds, if any has beaten every step."""
        best = min([*self.validations.ranking[:1], *self.interpolations], key=rates, default=None)
        return best if best in self.interpolations else None

    def save_interpolations(
        self, step: int, tried: Tried, at: Callable[[float], AbstractContextManager[ModelBundle]]
    ) -> None:
        """Of them all, only one that is the best model is written."""
        entries = [{"step": step, "weight": w, "wer": pooled_wer(x)} for w, x in tried.items()]
        self.interpolations += entries
        if not self.module.ranks.is_rank_zero:
            return
        best = self.best_interpolation()
        if best and best in entries:
            with at(best["weight"]) as bundle:
                write_model_file(replace(bundle, step=step), self.folder.best_model)
            top_file(self.folder.path, 0).unlink(missing_ok=True)  # only a copy of MODEL
        # Not in the checkpoint, which would have to be written again for these few numbers.
        write_text(self.folder.interpolations, json.dumps(self.interpolations, indent=2) + "\n")

    def load_interpolations(self) -> None:
        """Those that were scored before the validation sets last changed no longer compete."""

        def read() -> list[dict[str, Any]]:
            path = self.folder.interpolations
            if self.validations.untouched_wer is None:
                path.unlink(missing_ok=True)
            try:
                return json.loads(path.read_bytes()) if path.exists() else []
            except ValueError as error:
                raise UserError(f"{path}: it is damaged ({error}). Delete it.") from error

        self.interpolations = self.module.ranks.broadcast(read)


def pooled_wer(scorers: dict[str, Scorer]) -> dict[str, float]:
    """By head, over the words of all validation sets."""
    scores = [scorer.result() for scorer in scorers.values()]
    return {
        head: sum((by_head[head] for by_head in scores), Score()).words.rate for head in scores[0]
    }


def position_of(training: dict[str, Any]) -> dict[str, Any]:
    """The parts of a checkpoint's state that tell it from any other of its run."""
    data = {key: x for key, x in training["data"].items() if not key.startswith("pending_")}
    keys = "step", "total_steps", "fingerprints", "validations", "config"
    return {key: training[key] for key in keys} | data
