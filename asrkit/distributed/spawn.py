"""Start the ranks of `trainer.devices=N`. Their parent only waits, so it never touches a GPU."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from importlib.machinery import ModuleSpec
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, TextIO

import cloudpickle

from asrkit.distributed.environment import LOOPBACK, World
from asrkit.distributed.signals import STOP_SIGNALS, StopRequest, signals_blocked
from asrkit.distributed.watchdog import describe_error
from asrkit.errors import BROKEN_JOB, ERRORS, JobFailed, UserError, first_line
from asrkit.standard_streams import guard_standard_streams

if TYPE_CHECKING:
    from asrkit.distributed.launch import Job

log = logging.getLogger(__name__)

GRACE_SECONDS = 10  # for the other ranks to end, once one has failed


def spawn(job: "Job[Any]", count: int) -> Any:
    """Run `job` on `count` new processes. Return rank zero's result, or raise the first failure."""
    try:
        pickled = cloudpickle.dumps(job)
    except Exception as error:
        raise UserError(
            f"Each of the {count} ranks needs a copy of the callbacks, loggers and loss terms, and "
            f"one cannot be pickled ({first_line(error)}). Create files, locks and connections "
            "when they are first used (a callback has `setup` for that), or use trainer.devices=1."
        ) from error
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([job.imports, "asrkit.distributed.rendezvous", __name__])
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    ranks: dict[Connection, BaseProcess] = {}  # by the pipe that brings each one's outcome
    stop = StopRequest()

    def forward_signal() -> None:
        for process in ranks.values():
            with suppress(ProcessLookupError):
                if stop.received and process.pid and process.exitcode is None:
                    os.kill(process.pid, signal.SIGTERM)

    stop.defer(forward_signal)
    with stop.listening() if job.resumable else nullcontext(), ExitStack() as stack:
        # The forkserver outlives a job, so what a rank would inherit from it may be out of date.
        outputs = [stack.enter_context(output(x)) for x in (sys.stdout, sys.stderr)]
        inherited = dict(os.environ), outputs
        with signals_blocked():
            resource_tracker.ensure_running()  # which unblocks SIGTERM, so it has its own block
        for rank in range(count):
            world = World("asrkit", rank, count, local_rank=rank, port=port)
            reader, writer = context.Pipe(duplex=False)
            stack.enter_context(reader)
            process = context.Process(target=run_rank, args=(pickled, world, writer, *inherited))
            with writer, signals_blocked(), main_not_imported():
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            ranks[reader] = process
        forward_signal()
        return wait_for_result(ranks)


@contextmanager
def output(stream: TextIO) -> Iterator[Connection]:
    """A descriptor that leads to `stream`, even if that is a notebook's and no file."""
    if stream in (sys.__stdout__, sys.__stderr__):
        with Connection(os.dup(stream.fileno()), readable=False) as copy:
            yield copy
        return
    reader, writer = os.pipe()

    def relay() -> None:
        with os.fdopen(reader, errors="replace", newline="") as lines:
            for line in lines:
                stream.write(line)

    (thread := threading.Thread(target=relay, daemon=True)).start()
    try:
        with Connection(writer, readable=False) as pipe:
            yield pipe
    finally:
        thread.join(GRACE_SECONDS)


@contextmanager
def main_not_imported() -> Iterator[None]:
    """A new process runs its parent's script again, unless that is the module named `__main__`."""
    main = sys.modules["__main__"]
    spec, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec


def wait_for_result(ranks: dict[Connection, BaseProcess]) -> Any:
    outcomes: dict[Any, tuple[int, Any]] = {}  # an exit code, with a result or a message
    pending: set[Any] = {*ranks, *(process.sentinel for process in ranks.values())}
    deadline = None
    while pending and (ready := wait(pending, deadline and max(0, deadline - time.monotonic()))):
        pending.difference_update(ready)
        for pipe in ranks.keys() & ready:
            with suppress(EOFError, OSError):
                outcomes[pipe] = cloudpickle.loads(pipe.recv_bytes())
        if deadline is None and any(process.exitcode for process in ranks.values()):
            deadline = time.monotonic() + GRACE_SECONDS
    for code, message in outcomes.values():
        if code:
            raise ERRORS[code](message)
    for rank, (pipe, process) in enumerate(ranks.items()):
        if (ended := process.exitcode) or (ended == 0 and pipe not in outcomes):
            cause = signal.Signals(-ended).name if ended < 0 else f"exit code {ended}"
            raise JobFailed(f"Rank {rank} was ended by {cause} before it could say why.")
    return outcomes[next(iter(ranks))][1]


def run_rank(
    pickled: bytes,
    world: World,
    parent: Connection,
    environment: dict[str, str],
    outputs: list[Connection],
) -> None:
    import torch

    def report(code: int, message: str) -> None:
        parent.send_bytes(cloudpickle.dumps((code, message)))
        log.debug("Stopped: %s", message)  # for train.log alone, since the parent raises it

    os.environ.clear()
    os.environ.update(environment)
    for descriptor, target in enumerate(outputs, start=1):
        os.dup2(target.fileno(), descriptor)
    guard_standard_streams()
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they usually do
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    if "OMP_NUM_THREADS" not in environment:
        torch.set_num_threads(max(1, torch.get_num_threads() // world.size))
    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        job = cloudpickle.loads(pickled)
        if not job.resumable:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        job.prepare()
        result = job.run(world, report)
        sys.stdout.flush()
        parent.send_bytes(cloudpickle.dumps((0, None if world.rank else result)))
    except Exception as error:
        code, message = describe_error(error, world.rank)
        report(code, message)
        sys.exit(code)


def exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(BROKEN_JOB)
