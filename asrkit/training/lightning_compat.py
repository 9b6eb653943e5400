"""Every use of Lightning's private names.

Each is checked to exist, since an assignment to a method that has been renamed would do nothing.
"""

import copyreg
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pytorch_lightning
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.loggers import MLFlowLogger, WandbLogger
from pytorch_lightning.loops import _FitLoop, _TrainingEpochLoop
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.trainer.connectors.logger_connector import _LoggerConnector
from pytorch_lightning.trainer.connectors.signal_connector import _SignalConnector
from torch.nn.parallel import DistributedDataParallel

# By class: its methods, and the attributes that its constructor sets.
PRIVATE_NAMES: dict[type, tuple[str, ...]] = {
    Trainer: ("_signal_connector", "_logger_connector"),
    _SignalConnector: ("register_signal_handlers",),
    _LoggerConnector: ("log_metrics",),
    _FitLoop: ("epoch_progress", "epoch_loop"),
    _TrainingEpochLoop: (
        "_broadcast_sigterm_tensor",
        "_batches_that_stepped",
        "batch_progress",
        "automatic_optimization",
        "max_steps",
    ),
    MixedPrecision: ("_after_closure",),
    DDPStrategy: ("_configure_launcher", "_setup_model", "_ddp_kwargs", "_ddp_comm_state"),
    WandbLogger: ("_experiment", "_id", "_prefix", "_wandb_init"),
    MLFlowLogger: ("_run_id", "_initialized", "_prefix"),
}


def check_names(names: dict[type, tuple[str, ...]]) -> None:
    for kind, needed in names.items():
        assigned = inspect.unwrap(vars(kind)["__init__"]).__code__.co_names
        if missing := [x for x in needed if not hasattr(kind, x) and x not in assigned]:
            raise ImportError(
                f"asrkit needs {kind.__name__}.{missing[0]}, which pytorch-lightning "
                f"{pytorch_lightning.__version__} lacks. Run pip install asrkit again, which "
                "installs a version that has it."
            )


check_names(PRIVATE_NAMES)


class LaunchedDDP(DDPStrategy):
    def _configure_launcher(self) -> None:
        """The ranks are running. Lightning's launcher would give each of them all the cores."""

    def _setup_model(self, model: torch.nn.Module) -> DistributedDataParallel:
        # Lightning's does this on a side stream, for which each gradient would then have to wait.
        return DistributedDataParallel(model, self.determine_ddp_device_ids(), **self._ddp_kwargs)


def clip_and_call_hooks(plugin: MixedPrecision, module: Any, optimizer: Any) -> None:
    """What Lightning does between the backward pass and the optimiser's step."""
    plugin._after_closure(module, optimizer)


def gradient_group(trainer: Trainer) -> torch.distributed.ProcessGroup | None:
    """DDP's process group, if it leaves every rank with the same, whole gradients."""
    strategy = trainer.strategy
    if not isinstance(strategy, DDPStrategy) or strategy._ddp_comm_state is not None:
        return None  # a communication hook with a state may be local SGD's
    if not isinstance(ddp := strategy.model, DistributedDataParallel):
        return None
    return ddp.process_group if ddp.process_group.size() == trainer.world_size else None


def disable_signal_handling(trainer: Any) -> None:
    """Lightning's handlers make collective calls, which hang, and its check waits for the GPU."""
    trainer._signal_connector.register_signal_handlers = lambda: None
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def log_at_global_step(trainer: Any) -> None:
    """Make `self.log` count steps from 1, as asrkit's metrics do, so that the two share rows."""
    log_metrics = trainer._logger_connector.log_metrics

    def at_global_step(metrics: dict[str, Any], step: int | None = None) -> None:
        if metrics and "step" not in metrics:
            log_metrics(metrics, trainer.global_step)
        else:
            log_metrics(metrics, step)

    trainer._logger_connector.log_metrics = at_global_step


def set_progress(trainer: Any, *, step: int, epoch: int, batches: int) -> None:
    """Set Lightning's counters. To it, the rest of a broken epoch is then a short, new one.

    Its own resume has rules for each point of the loop, some of which replay or skip work.
    """
    loop = trainer.fit_loop.epoch_loop
    trainer.fit_loop.epoch_progress.increment_by(epoch)
    loop.batch_progress.total.ready = batches
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    loop._batches_that_stepped = step


def set_max_steps(trainer: Any, steps: int) -> None:
    trainer.fit_loop.epoch_loop.max_steps = steps


# Marks a logger whose run asrkit has ended. It keeps that run's id, for its owner to read.
FINISHED = "asrkit_finished"


def start_tracker(logger: Any, stored_id: str | None) -> tuple[str, bool]:
    """Open a W&B or MLflow run: the user's own, or else the stored one, or else a new one.

    Returns:
        Its id, and whether this call has started it.
    """
    is_reused = vars(logger).pop(FINISHED, False)
    if isinstance(logger, MLFlowLogger):
        if is_ours := is_reused or logger._run_id is None:
            logger._run_id, logger._initialized = stored_id, False
        logger.experiment.update_run(logger.run_id, status="RUNNING")
        return str(logger.run_id), is_ours
    import wandb  # optional

    if is_reused:
        logger._experiment = logger._id = None
    is_ours = logger._experiment is None and wandb.run is None
    if logger._id is None:
        logger._wandb_init["id"] = stored_id
    return logger.experiment.id, is_ours


def without_prefix(logger: Any, metrics: dict[str, int]) -> dict[str, int]:
    """Metrics as a W&B or MLflow run has stored them, by the names that they were logged under."""
    prefix = logger._prefix and logger._prefix + logger.LOGGER_JOIN_CHAR
    return {name.removeprefix(prefix): value for name, value in metrics.items()}


def finish_tracker(logger: Any, succeeded: bool) -> None:
    setattr(logger, FINISHED, True)
    if isinstance(logger, MLFlowLogger):
        logger.finalize("success" if succeeded else "failed")
    else:
        logger.experiment.finish(exit_code=0 if succeeded else 1)


@contextmanager
def pickled_unstarted(loggers: Sequence[Any]) -> Iterator[None]:
    """Pickling a `WandbLogger` for other ranks would start its run here, under a new id."""

    def reduce(logger: Any) -> tuple[Any, ...]:
        state = vars(logger) | {"_experiment": None}
        if logger._experiment is not None and FINISHED not in state:
            state = logger.__getstate__()  # which lets a rank attach to the user's run
        return copyreg.__newobj__, (type(logger),), state  # type: ignore[attr-defined]

    kinds = {type(logger) for logger in loggers if isinstance(logger, WandbLogger)}
    copyreg.dispatch_table.update(dict.fromkeys(kinds, reduce))
    try:
        yield
    finally:
        for kind in kinds:
            del copyreg.dispatch_table[kind]
