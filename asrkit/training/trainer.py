"""Lightning's Trainer, set up from the `trainer` keys and placed where the run left off."""

import logging
import warnings
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from asrkit.inference.hardware import autocast_type
from asrkit.training.config import TrainerConfig
from asrkit.training.data import TrainingData


def build_trainer(config: TrainerConfig, device: torch.device) -> Trainer:
    quieten_lightning()
    # Named, or Lightning would infer a cluster from Slurm's variables and requeue by itself.
    plugins: list[Any] = [LightningEnvironment()]
    if (dtype := autocast_type(config.precision)) != torch.float32:
        # As a plugin, since `precision=` would swap fp16 for bf16 on the CPU.
        plugins.append(
            MixedPrecision("16-mixed" if dtype == torch.float16 else "bf16-mixed", device.type)
        )
    # A number of batches counts across epochs, whose lengths vary.
    counts_batches = isinstance(config.val_check_interval, int)
    return Trainer(
        accelerator=device.type,
        devices=1 if device.index is None else [device.index],
        plugins=plugins,
        max_epochs=-1 if config.epoch_limit is None else config.epoch_limit,
        max_steps=-1 if config.step_limit is None else config.step_limit,
        max_time=config.max_time,
        accumulate_grad_batches=config.accumulate_grad_batches,
        gradient_clip_val=config.gradient_clip_val,
        gradient_clip_algorithm=config.gradient_clip_algorithm,
        check_val_every_n_epoch=None if counts_batches else config.check_val_every_n_epoch or 1,
        val_check_interval=config.val_check_interval,
        limit_val_batches=0 if config.limit_val_batches == 0 else None,  # the loaders do the rest
        num_sanity_val_steps=config.num_sanity_val_steps,
        deterministic=config.deterministic,
        benchmark=config.benchmark,
        detect_anomaly=config.detect_anomaly,
        reload_dataloaders_every_n_epochs=1,  # each epoch has its own plan
        use_distributed_sampler=False,
        inference_mode=False,
        # The run's own callbacks do these.
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def place_trainer(trainer: Trainer, step: int, data: TrainingData) -> None:
    """Set Lightning's counters. To it, the rest of a broken epoch is then a short, new one.

    Its own resume has rules for each point of the loop, some of which replay or skip work.
    """
    epochs, loop = trainer.fit_loop.epoch_progress, trainer.fit_loop.epoch_loop
    epochs.increment_by(data.epoch)
    loop.batch_progress.total.ready = data.batches_done
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step


def quieten_lightning() -> None:
    """Drop its banners and its advice on keys that asrkit sets on purpose."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec.*", module="pytorch_lightning")
