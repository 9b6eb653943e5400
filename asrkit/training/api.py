"""`asrkit.train`, `asrkit.finetune` and `asrkit.build`. torch is imported only once they run."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asrkit.config.composition import clear_config_errors
from asrkit.config.given import Given
from asrkit.config.run import Command, Overrides, compose_run, run_config
from asrkit.distributed.environment import prepare_environment
from asrkit.distributed.launch import Job, launch, process_restored
from asrkit.logs import log_to_stderr, logging_to_stderr

if TYPE_CHECKING:
    from pytorch_lightning import Callback
    from pytorch_lightning.loggers import Logger

    from asrkit.distributed.collectives import Ranks
    from asrkit.heads.base import WeightedTerms
    from asrkit.training.datamodule import SpeechDataModule
    from asrkit.training.module import SpeechModule


@dataclass(frozen=True)
class RunResult:
    """What a run leaves.

    Attributes:
        run_dir: Its folder.
        best_model: The model file that did best in validation, or the last one if nothing was
            validated. `trainer.fast_dev_run` keeps none.
        step: The optimiser steps taken, in all its starts.
        metrics: The last value of each column of `metrics.csv`, such as "val/wer".
        finished: False if `trainer.max_time` stopped it before its epochs or steps were done.
            The same call then resumes it.
    """

    run_dir: Path
    best_model: Path | None
    step: int
    metrics: dict[str, float]
    finished: bool = True


@dataclass(frozen=True)
class Extras:
    """The objects that Python can give a run, and a config cannot."""

    callbacks: "list[Callback]"
    loggers: "list[Logger]"
    loss_terms: "WeightedTerms | None"


def train(
    overrides: Overrides = (),
    *,
    callbacks: "Sequence[Callback] | None" = None,
    loggers: "Sequence[Logger] | None" = None,
    loss_terms: "WeightedTerms | None" = None,
) -> RunResult:
    """Train a model from scratch, or resume the run in `run_dir`, as `asrkit train` does.

    With `trainer.devices` above 1, each rank is a new process with its own copy of the callbacks,
    loggers and loss terms.

    Args:
        overrides: `KEY=VALUE` strings, or a dict with the same dotted keys. `data.train`,
            `data.val` and `run_dir` are required.
        callbacks: Lightning callbacks. `last.ckpt` holds their states.
        loggers: Lightning loggers, which get all that `metrics.csv` does.
        loss_terms: `{name: (weight, term)}`, added to the objective and logged as
            `train/NAME_loss`. `term(forward, batch, step)` returns a scalar tensor, summed over
            the batch; see `asrkit.heads.base.LossTerm`.

    Raises:
        UserError: The config or the data is at fault.
        Preempted: SIGTERM or SIGUSR1 stopped the run after it had saved.
        JobFailed: One of several ranks crashed or stalled.
    """
    return run("train", overrides, None, Extras(listed(callbacks), listed(loggers), loss_terms))


def finetune(
    model: str | os.PathLike[str] | None,
    overrides: Overrides = (),
    *,
    callbacks: "Sequence[Callback] | None" = None,
    loggers: "Sequence[Logger] | None" = None,
    loss_terms: "WeightedTerms | None" = None,
) -> RunResult:
    """Fine-tune a pretrained model, or resume the run in `run_dir`, as `asrkit finetune` does.

    Args:
        model: A model file, run folder, `.nemo` file, Transformers folder or Hugging Face id.
            None leaves it to the key `finetune.model`.
        overrides: As for `train`, with the keys of `asrkit finetune`.
        callbacks: As for `train`.
        loggers: As for `train`.
        loss_terms: As for `train`.
    """
    return run("finetune", overrides, model, Extras(listed(callbacks), listed(loggers), loss_terms))


def build(
    overrides: Overrides = (),
    *,
    model: str | os.PathLike[str] | None = None,
    loss_terms: "WeightedTerms | None" = None,
) -> "tuple[SpeechModule, SpeechDataModule]":
    """Make the LightningModule and the LightningDataModule, for a `Trainer` of your own.

    That `Trainer` decides devices, precision, length, gradient clipping and checkpoints, so the
    keys for those have no effect.

    Args:
        overrides: As for `train`, or for `finetune` if `model` is given. Only `data.train` is
            required; a new tokenizer is trained on it.
        model: The pretrained model to start from, as for `finetune`.
        loss_terms: As for `train`.
    """
    with logging_to_stderr(), process_restored():
        from asrkit.training.initial_model import build_for_users_trainer

        command: Command = "train" if model is None else "finetune"
        with clear_config_errors(command):
            composed = compose_run(command, overrides)
        config = run_config(command, composed, model=model, optional=("run_dir", "data.val"))
        return build_for_users_trainer(
            config, Given.of(command, composed), composed.given, loss_terms
        )


def listed(objects: Any) -> list[Any]:
    """Lightning takes one callback or logger as well as a list."""
    return list(objects) if isinstance(objects, list | tuple) else [objects] if objects else []


def run(command: Command, overrides: Overrides, model: Any, extras: Extras) -> RunResult:
    prepare = partial(log_to_stderr, logging.getLogger("asrkit").level)
    with logging_to_stderr(), process_restored(), ExitStack() as stack:
        prepare_environment()
        with clear_config_errors(command):
            composed = compose_run(command, overrides)
        config = run_config(command, composed, model=model)
        if extras.loggers:
            from asrkit.training.lightning_compat import pickled_unstarted

            stack.enter_context(pickled_unstarted(extras.loggers))
        work = partial(run_on_rank, config, Given.of(command, composed), extras)
        job = Job(work, prepare, "asrkit.training.run", resumable=True)
        return launch(job, config.get("trainer"))


def run_on_rank(config: dict[str, Any], given: Given, extras: Extras, ranks: "Ranks") -> RunResult:
    from asrkit.training.run import train

    return train(config, given, extras, ranks)
