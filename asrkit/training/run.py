"""A training run on one rank, from its config to its last model."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.callbacks import (
    EarlyStopping,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from pytorch_lightning.loggers import Logger
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.config.given import Given
from asrkit.config.resume import with_later_keys
from asrkit.data.storage import remote
from asrkit.data.workers import worker_deaths_handled
from asrkit.distributed.collectives import Ranks
from asrkit.distributed.device import device_of_rank
from asrkit.errors import UserError
from asrkit.files import write_text
from asrkit.kernels.tf32 import allow_tf32
from asrkit.memory import is_out_of_memory
from asrkit.training import lightning_compat, resume
from asrkit.training.api import Extras, RunResult
from asrkit.training.callbacks.best_models import BestModels
from asrkit.training.callbacks.checkpoint import RunCheckpointer, position_of
from asrkit.training.callbacks.states import CallbackStates, refuse_unloadable
from asrkit.training.config import RunConfig, instantiate, sections_in
from asrkit.training.datamodule import SpeechDataModule
from asrkit.training.defaults.choosing import follow_corpus
from asrkit.training.defaults.rules import Choice
from asrkit.training.defaults.speech import Speech
from asrkit.training.finetune.adaptation import load_pretrained
from asrkit.training.finetune.interpolation import try_interpolations
from asrkit.training.initial_model import initial_bundle, open_corpora
from asrkit.training.loggers.files import RunFolderLogger
from asrkit.training.loggers.log_file import capture_log
from asrkit.training.loggers.trackers import Trackers, build_logger
from asrkit.training.memory.batch_size import (
    lack_of_memory,
    settle_batch_size,
    try_costliest_batches,
)
from asrkit.training.memory.probe import MemoryProbe, Shape
from asrkit.training.module import SpeechModule
from asrkit.training.optim.schedules import TorchSchedule, build_schedule
from asrkit.training.optim.time_budget import TimeBudget
from asrkit.training.reports.steps import training_metric_names
from asrkit.training.reports.summary import log_end, log_start
from asrkit.training.run_folder import RunFolder
from asrkit.training.stored_features import check_corpora, with_format_of_data
from asrkit.training.targets.lexicon import refuse_changed_lexicon
from asrkit.training.targets.vocabulary import check_rows
from asrkit.training.trainer import build_trainer, quiet_lightning, torch_state_restored
from asrkit.training.validation.report import validation_metric_names
from asrkit.training.validation.scorer import Scorer
from asrkit.training.validation.scoring import ValidationScoring
from asrkit.training.validation.standalone import validate_pretrained

log = logging.getLogger(__name__)


def train(raw_config: dict[str, Any], given: Given, extras: Extras, ranks: Ranks) -> RunResult:
    """Start the run, or resume it. All that can refuse it comes before the first write.

    Every rank runs this, and rank 0 alone writes.
    """
    raw_config = with_later_keys(raw_config)
    config = RunConfig.parse(raw_config)
    if not config.data.val:
        raise UserError("data.val must name at least one corpus. Give it a DATA.")
    with ExitStack() as stack:
        stack.enter_context(quiet_lightning())
        stack.enter_context(torch_state_restored())
        stack.enter_context(allow_tf32(config.trainer.tf32))
        log_file = stack.enter_context(capture_log())
        path = config.run_dir
        if config.trainer.fast_dev_run:
            path = stack.enter_context(TemporaryDirectory(prefix="asrkit-"))
        folder = RunFolder(Path(path))
        if ranks.is_rank_zero:
            stack.enter_context(folder.held())
        run = Run(raw_config, given, extras, folder, ranks)
        ranks.barrier()
        if ranks.is_rank_zero:
            folder.claim(run.raw_config, run.given)
            log_file.start_writing(folder.log)
        # A run that is to stop does not wait out a store's outage.
        ranks.stop.defer(stack.enter_context(remote.interruptible()))
        stack.enter_context(worker_deaths_handled(run.checkpointer.on_worker_death))
        with ranks.watchdog.timeout(run.config.monitor.stall_seconds):
            run.fit(stack)
        return ranks.broadcast(run.result)


class Run:
    def __init__(
        self,
        asked: dict[str, Any],
        given: Given,
        extras: Extras,
        folder: RunFolder,
        ranks: Ranks,
    ) -> None:
        self.extras, self.folder, self.ranks = extras, folder, ranks
        self.is_new = not folder.checkpoint.exists()
        refuse_other_views(ranks, {"run_dir": self.is_new})
        read = None if self.is_new else resume.read_checkpoint(folder, ranks)
        self.must_save = not read or read.path != folder.checkpoint
        saved_config = read.content["training"]["config"] if read else None
        raw, changes, defaults = ranks.broadcast(lambda: folder.settle(asked, given, saved_config))
        self.unfinished = ""  # the message, on rank 0, if the time has run out
        config = RunConfig.parse(raw)
        self.device = device_of_rank(
            config.trainer.accelerator, config.trainer.devices, ranks.world
        )
        # Callbacks and the pretrained model come before the data, since they fail faster.
        callbacks = self.users_callbacks(config)
        self.pretrained = load_pretrained(config) if config.finetune and self.is_new else None
        scoring = ValidationScoring(config.scoring)
        saved = resume.unpack_checkpoint(read, config) if read else None
        self.corpora = corpora = open_corpora(raw, saved.bundle if saved else self.pretrained)
        raw = with_format_of_data(raw, corpora, given.keys)
        choices: list[Choice] = []
        if defaults is None:
            raw, choices, defaults = ranks.broadcast(
                lambda: follow_corpus(raw, given, Speech.of(corpora, self.pretrained), self.device)
            )
        self.given = replace(given, defaults=defaults)
        self.raw_config = raw
        self.config = config = RunConfig.parse(raw)
        fingerprints = corpora.fingerprints | scoring.fingerprints
        refuse_other_views(ranks, fingerprints)
        state = saved.training if saved else {}
        if saved:
            resume.forget_changed_callbacks(state, raw, self.extras.callbacks)
        bundle = saved.bundle if saved else initial_bundle(config, corpora, ranks, self.pretrained)
        if saved:
            refuse_changed_lexicon(config.tokenizer, bundle.tokenizer)
            check_corpora(corpora, bundle.model)
            check_rows(bundle, config, corpora)
        self.module = module = SpeechModule(
            bundle,
            config,
            scoring,
            extras.loss_terms,
            ranks=ranks,
            device=self.device,
            adapters=state.get("lora"),
        )
        if len({*ranks.gather(module.autocast_type)}) > 1:
            raise UserError(
                "trainer.precision=auto differs between the ranks, since only some of their GPUs "
                "have bf16. Set trainer.precision=16-mixed."
            )
        self.data = SpeechDataModule(config, corpora, bundle, ranks)
        self.best = BestModels(folder, config.checkpoint.keep_best, ranks, scoring, self.data.val)
        planned, states = self.data.planned, CallbackStates(callbacks, state.get("callbacks", {}))
        position = None if self.must_save else position_of(state)
        self.checkpointer = RunCheckpointer(
            module, planned, self.best, states, raw, fingerprints, position
        )
        callbacks = [self.checkpointer.first_callback, *callbacks, self.checkpointer]
        self.trainer = build_trainer(config, self.device, ranks, callbacks)
        module.trainer = self.data.trainer = self.trainer
        self.prepare_optimizer(state)
        fast_paths = module.speed_up(module.autocast_type)
        settle_batch_size(planned, self.probe, saved)
        total_steps = None
        if saved:
            total_steps = resume.restore(
                state, raw, fingerprints, module, planned, self.best, corpora
            )
            self.trainer.precision_plugin.load_state_dict(state["precision"])
            lightning_compat.set_progress(
                self.trainer, step=state["step"], epoch=planned.epoch, batches=planned.batches_done
            )
            self.trainer.should_stop = resume.was_stopped_early(
                state, raw, sorted(states.callbacks)
            )
        total_steps = self.set_length(state, total_steps)
        if total_steps > self.trainer.global_step:
            try_costliest_batches(planned, self.probe)
        log_start(corpora, choices, module, planned, fast_paths)
        if saved:
            resume.log_resuming(state, changes, len(ranks), total_steps)

    def set_length(self, state: dict[str, Any], total_steps: int | None) -> int:
        """Make the schedule, and return its last step. A resumed run may know that already."""
        config, module, step = self.config, self.module, self.trainer.global_step
        if (seconds := config.trainer.time_budget) is not None:
            budget = TimeBudget(seconds, **state.get("time_budget", {"first_step": step}))
            module.time_budget = budget
            total_steps = budget.last_step(step) if total_steps is None else total_steps
            lightning_compat.set_max_steps(self.trainer, total_steps)
        elif total_steps is None:
            total_steps = self.data.planned.count_steps(step)
        module.schedule = build_schedule(config.schedule, module.optimizer, total_steps)
        if module.time_budget and isinstance(module.schedule, TorchSchedule):
            raise UserError(
                "schedule._target_ needs the number of steps beforehand, so trainer.max_time "
                "cannot be the only length. Give trainer.max_steps or trainer.max_epochs too."
            )
        return total_steps

    def users_callbacks(self, config: RunConfig) -> list[Callback]:
        for name, kind in (("callbacks", Callback), ("loggers", Logger)):
            if others := [x for x in getattr(self.extras, name) if not isinstance(x, kind)]:
                raise UserError(
                    f"{name}: {others[0]!r} is not a pytorch_lightning {kind.__name__}. Pass an "
                    "instance, and import its class from pytorch_lightning, not from lightning."
                )
        sections = sections_in(config.trainer.callbacks, "trainer.callbacks")
        callbacks = [instantiate(x, key, Callback) for key, x in sections] + self.extras.callbacks
        if any(isinstance(x, StochasticWeightAveraging | WeightAveraging) for x in callbacks):
            raise UserError(
                "A callback that averages weights needs asrkit.build and a Trainer of your own. "
                "Here, set ema.decay."
            )
        return callbacks

    def prepare_optimizer(self, state: dict[str, Any]) -> None:
        module, world = self.module, self.ranks.world
        module.optimizer = module.new_optimizer(
            fused=True,
            lr=state.get("peak_lr"),  # a resumed run keeps its rate
            may_be_gentle=self.is_new,  # a run that recorded none began at the full rate
        )
        refuse_unloadable(module.optimizer.state_dict(), "The optimiser's state")
        # The probe's batches are made up, and a user's loss term may need a real one's fields.
        objective = module.objective.without_user_terms()
        on_node = world.size // world.nodes
        precision = module.autocast_type
        self.probe = MemoryProbe(module.model, objective, module.optimizer, precision, on_node)

    def start_loggers(self, stack: ExitStack) -> None:
        """Every rank has the user's loggers, as in Lightning. Only rank 0 has the config's."""
        config, trainer, module = self.config, self.trainer, self.module
        loggers = [] if config.trainer.fast_dev_run else list(self.extras.loggers)
        if not self.ranks.is_rank_zero:
            trainer.loggers = [*loggers, DummyLogger()]
            return
        sections = sections_in(config.trainer.logger, "trainer.logger")
        for key, section in [*sections, *sections_in(config.logger, "logger")]:
            if not config.trainer.fast_dev_run:
                loggers.append(build_logger(section, key, self.folder))
        normalized = bool(module.scoring.normalizer)
        names = training_metric_names(module.objective)
        names += validation_metric_names([*self.data.val], module.model.heads, normalized)
        self.files = RunFolderLogger(self.folder, names, trainer.global_step)
        self.files.log_hyperparams(self.raw_config)
        stack.enter_context(Trackers(self.files).started(loggers, self.raw_config))
        trainer.loggers = [*loggers, self.files]

    def fit(self, stack: ExitStack) -> None:
        trainer, module, best = self.trainer, self.module, self.best
        first_step = trainer.global_step
        best.load_interpolations()
        best.keep_displaced_models(first_step, has_gone_back=self.must_save)
        best.restore_best_model(first_step)
        if self.must_save:
            self.checkpointer.save(trainer)  # so that a folder with results can always resume
        scorers = self.choose_scoring() if best.validations.last_step is None else None
        with self.ranks.no_timeout():
            self.start_loggers(stack)
        if scorers:
            self.rank_pretrained(scorers)
        self.pretrained = scorers = None
        if too_large := self.train_until_done_or_full():
            module.to(self.device)  # Lightning has moved the module to the CPU
            with self.ranks.no_timeout():
                raise lack_of_memory(too_large, self.data.planned, self.probe)
        self.checkpointer.save(trainer)
        step = trainer.global_step
        if self.checkpointer.stopped_by(trainer):
            log.info(
                f"A callback stopped the run at step {step:,}. It goes on only with other "
                "callbacks, or another trainer.max_epochs or trainer.max_steps."
            )
        if self.ranks.is_rank_zero:
            self.mark_if_unfinished()
        best.save_last_model(module.eval_bundle, step, has_trained=step > first_step)
        try_interpolations(module, self.data, best, self.device)
        if self.config.finetune and not self.unfinished and self.checkpointer.previous_step == 0:
            self.folder.previous_checkpoint.unlink(missing_ok=True)  # only a copy of MODEL
        if death := max(self.ranks.gather(module.worker_death)):
            log.warning(f"{death} A new one took over, and nothing was lost.")
        log_end(module, best, self.unfinished)

    def mark_if_unfinished(self) -> None:
        step, total = self.trainer.global_step, self.module.schedule.total_steps
        if self.checkpointer.is_out_of_time(self.trainer):
            self.unfinished = (
                f"The run is not finished: trainer.max_time stopped it at step {step:,} of "
                f"{total:,}. Run the same command again to continue it."
            )
            write_text(self.folder.unfinished, f"{self.unfinished}\n")
        else:
            self.folder.unfinished.unlink(missing_ok=True)

    def train_until_done_or_full(self) -> Shape | None:
        """Return any batch for which memory ran out. An error would keep its tensors alive."""
        trainer, module = self.trainer, self.module
        try:
            if not trainer.should_stop:
                trainer.fit(module, self.data)
            is_validated = self.best.validations.last_step == trainer.global_step
            if not is_validated and self.config.trainer.limit_val_batches != 0:
                trainer.validate(module, self.data, verbose=False)
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):  # what Lightning makes of Ctrl-C
                raise KeyboardInterrupt from None
            raise
        except (RuntimeError, MemoryError, MisconfigurationException) as error:
            if is_out_of_memory(error) and module.latest_batch is not None:
                return Shape.of(module.latest_batch, module.model.sample_rate)
            refuse_unknown_monitor(trainer, error)
            raise
        return None

    def choose_scoring(self) -> dict[str, Scorer] | None:
        """A fine-tuning run validates the pretrained model for this, and gets its scores back."""
        if self.config.trainer.limit_val_batches == 0:
            return None
        targets, scoring = self.corpora.target_style(self.module.tokenizer), self.module.scoring
        scoring.choose_rate(self.corpora.val.values())
        if self.module.prompter.format:
            rows = self.corpora.sample_rows()
            scoring.match_targets(self.module.prompter, rows, self.corpora.val)
        if not self.config.finetune:
            scoring.choose(targets, self.corpora.reference_styles(), {})
            return None
        pretrained: ModelBundle = self.pretrained or load_pretrained(self.config)
        prompter, given = self.module.prompter, self.module.prompter.given
        if prompter.format and not self.corpora.validation_tasks.are_taken_by(pretrained, given):
            log.info("MODEL lacks a prompt of data.val, so it is validated with its new tokens.")
            pretrained = self.module.eval_bundle
        elif self.is_new and not self.config.finetune.reset:
            # No step has changed the encoder yet, and a GPU would otherwise hold it twice.
            pretrained.model.encoder = self.module.model.encoder
        scorers = validate_pretrained(pretrained, self.data, self.device, scoring, targets, given)
        self.module.model.train()
        return scorers

    def rank_pretrained(self, scorers: dict[str, Scorer]) -> None:
        """As it came, with its own vocabulary and heads. It competes for best as step 0."""
        step, validations = self.trainer.global_step, self.best.validations
        self.module.log_validation(scorers, "Pretrained", None if step else 0)
        if self.module.scoring.ranks_pretrained:
            self.best.save_if_among_best(0, scorers)
        else:
            validations.add(0, self.best.scores(scorers), keep=0)
        validations.untouched_wer = validations.last_wer
        if step:  # at step 0, scoring again after a crash costs less than a second checkpoint
            self.checkpointer.save(self.trainer)

    def result(self) -> RunResult:
        folder, step = self.folder, self.trainer.global_step
        metrics = {name: x for _, row in self.files.history() for name, x in row.items()}
        if self.config.trainer.fast_dev_run:
            return RunResult(Path(self.config.run_dir), None, step, metrics)
        best = folder.best_model if folder.best_model.exists() else folder.last_model
        return RunResult(folder.path, best, step, metrics, finished=not self.unfinished)


def refuse_unknown_monitor(trainer: Any, error: Exception) -> None:
    for x in trainer.callbacks:
        if not isinstance(x, EarlyStopping | ModelCheckpoint):
            continue
        phrases = f"metric `{x.monitor}` which is not", f"={x.monitor!r})` could not find"
        if any(phrase in str(error) for phrase in phrases):
            raise UserError(
                f"{type(x).__name__} monitors {x.monitor}, which was not logged. Choose one of "
                f"{', '.join(sorted(trainer.callback_metrics))}."
            ) from error


def refuse_other_views(ranks: Ranks, seen: Mapping[str, object]) -> None:
    first, *others = ranks.gather(seen)
    for rank, other in enumerate(others, start=1):
        if differing := [key for key in first if first[key] != other[key]]:
            raise UserError(
                f"Ranks 0 and {rank} find different files in {differing[0]}. Put it on a disk "
                "that all nodes share."
            )
