"""Run a job on each of its ranks, starting them if neither torchrun nor srun has."""

import logging
import os
import signal
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from asrkit.distributed.environment import (
    Devices,
    Nodes,
    World,
    binds_gpus,
    count_ranks_to_start,
    launched_world,
)
from asrkit.distributed.signals import StopRequest, signals_handled
from asrkit.distributed.watchdog import Report, log_failure
from asrkit.settings import check_value

if TYPE_CHECKING:
    from asrkit.distributed.collectives import Ranks

log = logging.getLogger(__name__)

Result = TypeVar("Result")


@dataclass(frozen=True)
class Job(Generic[Result]):
    """For `trainer.devices` above one it is sent by cloudpickle, so each rank works on a copy."""

    work: Callable[["Ranks"], Result]
    prepare: Callable[[], None]  # sets up a process that `launch` has started
    imports: str  # a module that `work` needs, imported once for all local ranks
    resumable: bool = False  # whether a stop signal pre-empts the job, and does not kill it
    uses_nccl: bool = True  # on GPUs, as training does

    def run(self, world: World, report: Report = log_failure) -> Result:
        """Be one rank of `world`."""
        stop = StopRequest()
        with stop.listening() if self.resumable else nullcontext():
            from asrkit.distributed.rendezvous import rendezvous  # loads torch

            with rendezvous(world, stop, report) as ranks:
                return self.work(ranks)


def launch(job: Job[Result], trainer: Any) -> Result:
    """Run `job` on the ranks that `trainer`, that section of the config, asks for.

    Returns:
        Rank zero's result. Under torchrun or srun, each rank returns its own.

    Raises:
        UserError, Preempted, KeyboardInterrupt: as on the first rank that raised one.
        JobFailed: a rank crashed, died or stalled. A single process raises its own exception in
            place of a crash. Several ranks of torchrun or srun raise only `Preempted`: a failure
            logs one message and ends them all, since some may be stuck in a collective call.
    """
    keys = trainer if isinstance(trainer, Mapping) else {}
    devices, nodes = keys.get("devices", "auto"), keys.get("num_nodes", "auto")
    check_value("trainer.devices", devices, Devices)
    check_value("trainer.num_nodes", nodes, Nodes)
    world = launched_world()
    with process_restored():
        if (count := count_ranks_to_start(world, devices, nodes)) > 1:
            from asrkit.distributed.spawn import spawn  # only this path needs cloudpickle

            return spawn(job, count)
        if world.launcher is None and int(os.environ.get("SLURM_NTASKS", 1)) > 1:
            log.warning("This Slurm job has several tasks, and one is used. For all, use srun.")
        if job.resumable and job.uses_nccl and world.rank == 0 and binds_gpus(world):
            log.warning(
                "--gpus-per-task, --ntasks-per-gpu or --gpu-bind hides each task's GPU from the "
                "others on its node, so NCCL may fail (invalid device ordinal) or be slow. Ask for "
                "--gpus-per-node=N with --ntasks-per-node=N instead, or add --gpu-bind=none."
            )
        return job.run(world)


@contextmanager
def process_restored() -> Iterator[None]:
    """torch and Lightning set variables and warning filters, and Lightning disables Ctrl-C."""
    environment = dict(os.environ)
    ctrl_c = {signal.SIGINT: signal.getsignal(signal.SIGINT) or signal.SIG_DFL}
    try:
        with signals_handled(ctrl_c), warnings.catch_warnings():
            yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
