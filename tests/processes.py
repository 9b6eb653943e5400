"""Run commands as processes of their own, forked from a server that has done the imports."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path

import cloudpickle
import torch

from asrkit.cli.main import main
from asrkit.distributed.environment import prepare_environment
from asrkit.distributed.signals import STOP_SIGNALS, signals_blocked

PATIENCE, LONGEST_COMMAND = 180, 900  # seconds


def start_server():
    """Ranks that a command in this process starts come from the same server."""
    prepare_environment()
    multiprocessing.set_forkserver_preload(["tests.preload"])
    with signals_blocked():
        forkserver.ensure_running()


def fork(work, outputs, variables=None, prepare=None, cwd=None):
    """Start a process that leads its own process group.

    `work` is asrkit's arguments or any function, and `prepare` runs before it. `outputs` are the
    files for its standard output and error. Libraries were imported before `variables` are set.
    """
    start_server()
    environment = os.environ | (variables or {})
    arguments = cloudpickle.dumps((work, prepare)), outputs, environment, cwd or Path.cwd()
    process = multiprocessing.get_context("forkserver").Process(target=_run, args=arguments)
    process.start()
    return process


def _run(pickled, outputs, environment, cwd):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    for descriptor, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    torch.set_num_threads(1)
    work, prepare = cloudpickle.loads(pickled)
    os.chdir(cwd)
    if prepare:
        prepare()
    if callable(work):
        work()
    else:
        sys.argv = ["asrkit", *map(str, work)]
        sys.exit(main())


def run_forked(work, cwd=None):
    """Like `subprocess.run` with its output captured, for asrkit's arguments or a function."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = fork(work, outputs, cwd=cwd)
        try:
            process.join(LONGEST_COMMAND)
        finally:
            process.kill()
            process.join()
        texts = [path.read_text() for path in outputs]
    return subprocess.CompletedProcess(work, process.exitcode, *texts)


class Launched:
    """A command or a function on several ranks, started as torchrun starts them."""

    def __init__(self, work, log, ranks=1, prepare=None, as_torchrun=False):
        self.log = log
        log.write_text("")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks}
        self.ranks = []
        for rank in range(ranks):
            place = {**shared, "RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": ranks}
            place = place if ranks > 1 or as_torchrun else {}
            variables = {key: str(value) for key, value in place.items()}
            self.ranks.append(fork(work, [log, log], variables, prepare))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.signal(signal.SIGKILL)
        self.codes()

    @property
    def output(self):
        return self.log.read_text()

    @property
    def is_running(self):
        return any(process.is_alive() for process in self.ranks)

    def wait_until(self, condition):
        wait_until(lambda: condition() or not self.is_running, interval=0.002)
        assert self.is_running, self.output

    def signal(self, number, ranks=None):
        """To the ranks and their loader workers, as Slurm sends it."""
        for process in self.ranks if ranks is None else [self.ranks[rank] for rank in ranks]:
            with suppress(ProcessLookupError):
                if process.is_alive():
                    os.killpg(process.pid, number)

    def codes(self, ranks=None, seconds=PATIENCE):
        chosen = self.ranks if ranks is None else [self.ranks[rank] for rank in ranks]
        wait_until(lambda: not any(process.is_alive() for process in chosen), seconds)
        return [process.exitcode for process in chosen]


def wait_until(condition, seconds=PATIENCE, interval=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(interval)


def logged_steps(folder):
    with suppress(FileNotFoundError):
        lines = (folder / "metrics.csv").read_text().split("\n")[1:-1]
        return [int(line.split(",")[0]) for line in lines]
    return []


def has_reached(folder, step):
    return lambda: max(logged_steps(folder), default=0) >= step
