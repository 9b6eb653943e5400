"""Lightning's Trainer, set up from the `trainer` keys."""

import inspect
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.profilers import AdvancedProfiler, Profiler, PyTorchProfiler, SimpleProfiler
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from pytorch_lightning.utilities.warnings import PossibleUserWarning
from torch.nn.parallel import DistributedDataParallel

from asrkit.distributed.collectives import Ranks
from asrkit.distributed.device import autocast_type
from asrkit.distributed.environment import World
from asrkit.distributed.rendezvous import NO_TIMEOUT
from asrkit.errors import UserError, first_line
from asrkit.training import lightning_compat
from asrkit.training.config import RunConfig, instantiate
from asrkit.training.precision import ScaledOnDevice
from asrkit.training.reports.steps import StepBar

log = logging.getLogger(__name__)

PROFILERS = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}


class Launched(LightningEnvironment):
    """The ranks are past their rendezvous. Lightning sees each as a node with one device.

    Left to choose, Lightning would infer a cluster from Slurm's variables and requeue by itself.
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
        """The parent class would delete a variable that the next job of a sweep needs."""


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
    return lightning_compat.LaunchedDDP(
        process_group=group,
        # Finding unused parameters also keeps the order of DDP's sums, which exact resume needs.
        find_unused_parameters=True,
        # No copy back after the all-reduce. Gradients are still set to None, which costs the copy
        # into the bucket, but is how the optimiser knows to skip a parameter that no rank used.
        gradient_as_bucket_view=True,
        **options,
    )


def build_profiler(run: RunConfig) -> Profiler | None:
    if isinstance(choice := run.trainer.profiler, str):
        return PROFILERS[choice](dirpath=run.run_dir, filename="profile")
    return instantiate(choice, "trainer.profiler", Profiler) if choice else None


def build_trainer(
    run: RunConfig, device: torch.device, ranks: Ranks, callbacks: Sequence[Callback]
) -> Trainer:
    config = run.trainer
    plugins: list[Any] = [Launched(ranks.world)]
    if (dtype := autocast_type(config.precision, device)) != torch.float32:
        # As a plugin, since `precision=` would swap fp16 for bf16 on the CPU.
        plugins.append(
            ScaledOnDevice("16-mixed" if dtype == torch.float16 else "bf16-mixed", device.type)
        )
    has_users_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if config.enable_progress_bar and ranks.is_rank_zero and not has_users_bar:
        callbacks = [*callbacks, StepBar()]
    # A number of batches counts across epochs, whose lengths vary.
    counts_batches = isinstance(config.val_check_interval, int)
    strategy = ddp_strategy(ranks, device) if ranks.world.is_distributed else "auto"
    try:
        trainer = Trainer(
            accelerator=device.type,
            devices=1 if device.index is None else [device.index],
            num_nodes=len(ranks),
            strategy=strategy,
            plugins=plugins,
            callbacks=list(callbacks),
            profiler=build_profiler(run) if ranks.is_rank_zero else None,
            fast_dev_run=config.fast_dev_run,
            max_epochs=-1 if config.epoch_limit is None else config.epoch_limit,
            max_steps=-1 if config.step_limit is None else config.step_limit,
            max_time=config.max_time if config.time_budget is None else None,
            accumulate_grad_batches=config.accumulate_grad_batches,
            gradient_clip_val=config.gradient_clip_val,
            gradient_clip_algorithm=config.gradient_clip_algorithm,
            check_val_every_n_epoch=None if counts_batches else config.check_val_every_n_epoch or 1,
            val_check_interval=config.val_check_interval,
            limit_val_batches=0 if config.limit_val_batches == 0 else None,  # loaders do the rest
            num_sanity_val_steps=config.num_sanity_val_steps,
            log_every_n_steps=config.log_every_n_steps,
            deterministic=config.deterministic,
            benchmark=config.benchmark,
            detect_anomaly=config.detect_anomaly,
            use_distributed_sampler=False,
            inference_mode=False,
            logger=False,  # until the run folder is claimed
            enable_progress_bar=has_users_bar,
            enable_model_summary=False,
        )
    except (MisconfigurationException, RuntimeError) as error:
        raise UserError(f"Lightning refuses this trainer: {first_line(error)}.") from error
    lightning_compat.disable_signal_handling(trainer)
    lightning_compat.log_at_global_step(trainer)
    return trainer


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Drop its banners, and its advice on what asrkit sets on purpose. Callbacks still speak."""

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    names = ("utilities.rank_zero", "utilities.distributed", "accelerators.cuda")
    packages = ("pytorch_lightning", "lightning_fabric")
    loggers = [logging.getLogger(f"{package}.{name}") for package in packages for name in names]
    with warnings.catch_warnings(), ExitStack() as stack:
        for logger in loggers:
            logger.addFilter(is_warning)
            stack.callback(logger.removeFilter, is_warning)
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        # A depthwise kernel's gradient differs only in the strides of its axes of size one.
        warnings.filterwarnings("ignore", message="Grad strides do not match bucket view strides")
        warnings.filterwarnings("ignore", message=".*LeafSpec.*", module="pytorch_lightning")
        yield


@contextmanager
def torch_state_restored() -> Iterator[None]:
    """A run seeds torch at every batch, and a Trainer sets torch's global flags."""
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.use_deterministic_algorithms(is_deterministic, warn_only=only_warns)
        torch.backends.cudnn.benchmark = benchmark
