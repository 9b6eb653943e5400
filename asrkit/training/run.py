"""A training run from its config to its last model."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.utilities.exceptions import SIGTERMException

from asrkit.checkpoint.build import build_model, names_foreign_class
from asrkit.checkpoint.model_file import ModelBundle, write_model_file
from asrkit.checkpoint.run_checkpoint import RunCheckpoint, read_run_checkpoint
from asrkit.errors import Preempted, UserError
from asrkit.inference.hardware import autocast_type, one_device
from asrkit.settings import construct, construct_named, flatten
from asrkit.text.tokenizer import Tokenizer
from asrkit.training.config import RunConfig
from asrkit.training.continuable import BATCH_SIZE_KEYS, LENGTH_KEYS
from asrkit.training.corpora import Corpora
from asrkit.training.data import TrainingData
from asrkit.training.left_out import LeftOut
from asrkit.training.log_file import capture_log
from asrkit.training.metrics_log import MetricsLog
from asrkit.training.module import SpeechTraining
from asrkit.training.objective import Objective
from asrkit.training.optimizers import OPTIMIZERS
from asrkit.training.progress import Progress, training_metric_names
from asrkit.training.run_folder import RunFolder
from asrkit.training.saving import Saving, Validations
from asrkit.training.schedules import SCHEDULES
from asrkit.training.summary import log_end, log_start
from asrkit.training.trainer import build_trainer, place_trainer
from asrkit.training.validation_report import ValidationReport, validation_metric_names

log = logging.getLogger(__name__)


def train(raw_config: dict[str, Any]) -> None:
    """Start the run, or continue it. All that can refuse it comes before the first write."""
    with capture_log() as log_file:
        run = Run(raw_config)
        with run.folder.claim(raw_config):
            log_file.start_writing(run.folder.log)
            run.fit()


class Run:
    def __init__(self, raw_config: dict[str, Any]) -> None:
        self.config = config = RunConfig.parse(raw_config)
        self.folder = RunFolder(Path(config.run_dir))
        changes = self.folder.changes(raw_config)
        device = one_device(config.trainer.accelerator, config.trainer.devices)
        objective = construct(Objective, config.loss, "loss")
        corpora = Corpora(config.data)
        self.fingerprints = corpora.fingerprints
        saved = None
        if self.folder.checkpoint.exists():
            trusted = names_foreign_class(config.model)  # by the user's own config
            saved = read_run_checkpoint(self.folder.checkpoint, trust_code=trusted)

        bundle = saved.bundle if saved else new_bundle(config, corpora)
        model = bundle.model.to(device)
        objective.refuse_idle_keys(model)
        self.data = TrainingData(corpora, bundle.tokenizer, config, model.sample_rate)
        self.trainer: Trainer = build_trainer(config.trainer, device)
        # A fused optimiser unscales fp16 gradients itself, too late for clipping.
        fused = autocast_type(config.trainer.precision) != torch.float16
        self.optimizer = construct_named(
            OPTIMIZERS, config.optim, "optim", model=model, fused=fused
        )
        self.validations = Validations()
        total_steps = self.restore(saved, raw_config) if saved else self.data.count_steps(0)
        schedule = construct_named(SCHEDULES, config.schedule, "schedule", total_steps=total_steps)
        self.module = SpeechTraining(
            bundle, self.data, objective, self.optimizer, schedule, config.optim["lr"]
        )
        log_start(config, corpora, self.module, device)
        if saved:
            changed = f" Changed: {'; '.join(changes.values())}." if changes else ""
            log.info(f"Continuing from step {self.trainer.global_step:,}.{changed}")
            if total_steps < self.trainer.global_step:
                log.warning("The run is already past the length asked for, and stays as it is.")

    def restore(self, saved: RunCheckpoint, raw_config: dict[str, Any]) -> int:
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
        if "data.val" in changed_data:
            log.warning("data.val has changed, so earlier models no longer compete for best.")
        else:
            self.validations = Validations(**state["validations"])
        self.data.load_state_dict(state["data"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.trainer.precision_plugin.load_state_dict(state["precision"])
        place_trainer(self.trainer, state["step"], self.data)
        before, after = flatten(state["config"]), flatten(raw_config)
        if changed_data or any(before[key] != after[key] for key in LENGTH_KEYS | BATCH_SIZE_KEYS):
            return self.data.count_steps(state["step"])
        return state["total_steps"]

    def fit(self) -> None:
        trainer, module, heads = self.trainer, self.module, self.module.model.heads
        saving = Saving(
            module, self.folder, self.config.checkpoint, self.fingerprints, self.validations
        )
        if not self.folder.checkpoint.exists():
            saving.save_checkpoint(trainer)  # so that a folder with results can always continue
        names = training_metric_names(heads) + validation_metric_names([*self.data.val], heads)
        with closing(MetricsLog(self.folder, names, trainer.global_step)) as metrics:
            trainer.callbacks += [  # type: ignore[attr-defined]
                LeftOut(self.data),
                ValidationReport(module, metrics),
                saving,
                Progress(module, metrics, self.config.trainer),
            ]
            try:
                trainer.fit(module, self.data)
                if self.validations.last_step != trainer.global_step:
                    trainer.validate(module, self.data, verbose=False)
            except SIGTERMException as stop:  # before the first step
                raise Preempted from stop
            except SystemExit as stop:  # what Lightning makes of Ctrl-C
                raise KeyboardInterrupt from stop
        saving.save_checkpoint(trainer)
        write_model_file(module.bundle, self.folder.last_model)
        log_end(trainer.global_step, self.validations, self.folder)


def new_bundle(config: RunConfig, corpora: Corpora) -> ModelBundle:
    if config.tokenizer.path is not None:
        tokenizer = Tokenizer.from_file(Path(config.tokenizer.path))
    else:
        asked, texts = config.tokenizer, corpora.sample_texts()
        tokenizer = Tokenizer.train(texts, kind=asked.kind, size=asked.size, pieces=asked.pieces)
    torch.manual_seed(config.seed)
    model = build_model(config.model, len(tokenizer), trust_code=True)  # the user's own config
    return ModelBundle(model, tokenizer, config.model, corpora.longest)
