"""Run a command's work on each of its ranks, starting them if no launcher has."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

from asrkit.distributed.environment import (
    LOOPBACK,
    Devices,
    Nodes,
    World,
    count_ranks_to_start,
    launched_world,
)
from asrkit.distributed.signals import STOP_SIGNALS, StopRequest, held_back
from asrkit.errors import BROKEN_JOB, Preempted
from asrkit.settings import check_value

if TYPE_CHECKING:
    from asrkit.distributed.collectives import Ranks

log = logging.getLogger(__name__)

SECONDS_TO_FOLLOW = 10  # for the other ranks, once one has ended badly


@dataclass(frozen=True)
class Job:
    """Its functions are pickled, so they must be importable."""

    work: Callable[["Ranks"], int]  # returns the exit code
    prepare: Callable[[], None]  # sets up a new process
    imports: str  # a module that `work` needs, to be imported once for all local ranks
    resumable: bool = False  # whether a signal to stop means exit code 75


def launch(job: Job, trainer: Any) -> int:
    """`trainer` is that section of the config."""
    keys = trainer if isinstance(trainer, Mapping) else {}
    devices, nodes = keys.get("devices", "auto"), keys.get("num_nodes", "auto")
    check_value("trainer.devices", devices, Devices)
    check_value("trainer.num_nodes", nodes, Nodes)
    world = launched_world()
    if (count := count_ranks_to_start(world, devices, nodes)) > 1:
        return start_ranks(job, count)
    if world.launcher is None and int(os.environ.get("SLURM_NTASKS", 1)) > 1:
        log.warning("This Slurm job has several tasks, and one is used. For all, start with srun.")
    return be_rank(job, world)


def be_rank(job: Job, world: World) -> int:
    stop = StopRequest()
    with stop.listening() if job.resumable else nullcontext():
        from asrkit.distributed.rendezvous import together  # loads torch

        with together(world, stop) as ranks:
            return job.work(ranks)


def start_ranks(job: Job, count: int) -> int:
    """This process only passes signals down and the exit code up, so it never touches a GPU."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([job.imports, "asrkit.distributed.rendezvous"])
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    # The server outlives a job, so what its children would inherit from it may be out of date.
    outputs = [Connection(os.dup(descriptor), readable=False) for descriptor in (1, 2)]
    started: list[BaseProcess] = []
    stop = StopRequest()

    def pass_signal_down() -> None:
        for process in started if stop.received else ():
            with suppress(ProcessLookupError):
                if process.pid and process.exitcode is None:
                    os.kill(process.pid, signal.SIGTERM)

    stop.defer(pass_signal_down)
    with stop.listening() if job.resumable else nullcontext():
        try:
            with held_back():
                resource_tracker.ensure_running()  # which unblocks SIGTERM again
            for rank in range(count):
                world = World("asrkit", rank, count, local_rank=rank, port=port)
                arguments = job, world, dict(os.environ), outputs
                process = context.Process(target=be_started_rank, args=arguments)
                with held_back():
                    process.start()
                started.append(process)
            pass_signal_down()
            code = outcome_of(started)
        finally:
            for leftover in started:
                leftover.kill()
                leftover.join()
        if code == Preempted.CODE:
            raise Preempted
    return code


def outcome_of(processes: list[BaseProcess]) -> int:
    deadline = None
    while running := [process.sentinel for process in processes if process.exitcode is None]:
        if deadline is None and any(process.exitcode for process in processes):
            deadline = time.monotonic() + SECONDS_TO_FOLLOW
        if not wait(running, deadline and max(0, deadline - time.monotonic())):
            break
    codes = [process.exitcode for process in processes if process.exitcode]
    if codes and max(codes) < 0:
        log.error(f"A rank was ended by {signal.Signals(-codes[0]).name} before it could say why.")
    return BROKEN_JOB if any(code < 0 for code in codes) else max(codes, default=0)


def be_started_rank(
    job: Job, world: World, environment: dict[str, str], outputs: list[Connection]
) -> None:
    import torch

    os.environ.clear()
    os.environ.update(environment)
    for descriptor, output in enumerate(outputs, start=1):
        os.dup2(output.fileno(), descriptor)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they usually do
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    if not job.resumable:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    if "OMP_NUM_THREADS" not in environment:
        torch.set_num_threads(max(1, torch.get_num_threads() // world.size))
    threading.Thread(target=end_with_parent, daemon=True).start()
    job.prepare()
    sys.exit(be_rank(job, world))


def end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(BROKEN_JOB)
