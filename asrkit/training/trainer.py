"""Lightning's Trainer, set up from the `trainer` keys and placed where the run left off."""

import inspect
import logging
import warnings
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.warnings import PossibleUserWarning
from torch.nn.parallel import DistributedDataParallel

from asrkit.distributed.collectives import Ranks
from asrkit.distributed.device import autocast_type
from asrkit.distributed.environment import World
from asrkit.distributed.rendezvous import NO_TIMEOUT
from asrkit.training.config import TrainerConfig
from asrkit.training.datamodule import TrainingData

log = logging.getLogger(__name__)


class Launched(LightningEnvironment):
    """The ranks have met already. Lightning sees each as a node with one device.

    Left to choose, it would infer a cluster from Slurm's variables and requeue by itself.
    """

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.world.rank

    def teardown(self) -> None:
        """Its parent's would delete a variable that the next job of a sweep needs."""


class Strategy(DDPStrategy):
    def _configure_launcher(self) -> None:
        """The ranks are running. Lightning's launcher would give each of them all the cores."""

    def _setup_model(self, model: torch.nn.Module) -> DistributedDataParallel:
        # Lightning's does this on a side stream, for which each gradient would then have to wait.
        return DistributedDataParallel(model, self.determine_ddp_device_ids(), **self._ddp_kwargs)


def ddp_strategy(ranks: Ranks, device: torch.device) -> DDPStrategy:
    """The default group is gloo's, for the host. Only the gradients of GPUs go by NCCL."""
    group = None
    if device.type == "cuda":
        gpus = ranks.gather(str(torch.cuda.get_device_properties(device).uuid))
        if len(set(gpus)) == len(gpus):
            group = torch.distributed.new_group(backend="nccl", timeout=NO_TIMEOUT)
        else:
            log.warning("Some ranks share a GPU, which NCCL refuses, so the slower gloo is used.")
    # Batch norms are made equal before validation, and not in a collective call at each batch.
    has_new_name = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {
        "forward_sync_buffers" if has_new_name else "broadcast_buffers": False
    }
    return Strategy(
        process_group=group,
        # Besides, this keeps the order of the sums fixed, on which an exact resume depends.
        find_unused_parameters=True,
        **options,
    )


def build_trainer(config: TrainerConfig, device: torch.device, ranks: Ranks) -> Trainer:
    quieten_lightning()
    plugins: list[Any] = [Launched(ranks.world)]
    if (dtype := autocast_type(config.precision)) != torch.float32:
        # As a plugin, since `precision=` would swap fp16 for bf16 on the CPU.
        plugins.append(
            MixedPrecision("16-mixed" if dtype == torch.float16 else "bf16-mixed", device.type)
        )
    # A number of batches counts across epochs, whose lengths vary.
    counts_batches = isinstance(config.val_check_interval, int)
    trainer = Trainer(
        accelerator=device.type,
        devices=1 if device.index is None else [device.index],
        num_nodes=len(ranks),
        strategy=ddp_strategy(ranks, device) if ranks.world.is_distributed else "auto",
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
    # Its handlers make collective calls, which hang, and its check waits for the GPU at each batch.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    return trainer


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
    # A depthwise kernel's gradient differs only in the strides of its axes of size one.
    warnings.filterwarnings("ignore", message="Grad strides do not match bucket view strides")
    warnings.filterwarnings("ignore", message=".*LeafSpec.*", module="pytorch_lightning")
