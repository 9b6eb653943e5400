"""Run commands as processes of their own, forked from a server that has done the imports."""

import multiprocessing
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from multiprocessing import forkserver

import torch

from asrkit.cli.main import main, prepare_environment
from asrkit.distributed.signals import STOP_SIGNALS, signals_blocked

PATIENCE = 180  # seconds


def start_server():
    """Ranks that a command in this process starts come from the same server."""
    prepare_environment()
    multiprocessing.set_forkserver_preload(
        ["asrkit.training.run", "asrkit.cli.commands.train", "lhotse"]
    )
    with signals_blocked():
        forkserver.ensure_running()


def _run(arguments, environment, log, prepare):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    torch.set_num_threads(1)
    if prepare:
        prepare()
    sys.argv = ["asrkit", *map(str, arguments)]
    sys.exit(main())


class Launched:
    """A command on several ranks, started as torchrun starts them. Each leads a process group."""

    def __init__(self, arguments, log, ranks=1, prepare=None, as_torchrun=False):
        start_server()
        self.log = log
        log.write_text("")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks}
        self.ranks = []
        for rank in range(ranks):
            place = {**shared, "RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": ranks}
            place = place if ranks > 1 or as_torchrun else {}
            environment = {**os.environ, **{key: str(value) for key, value in place.items()}}
            process = multiprocessing.get_context("forkserver").Process(
                target=_run, args=(arguments, environment, log, prepare)
            )
            process.start()
            self.ranks.append(process)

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
        wait_until(lambda: condition() or not self.is_running)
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


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)


def logged_steps(folder):
    with suppress(FileNotFoundError):
        lines = (folder / "metrics.csv").read_text().split("\n")[1:-1]
        return [int(line.split(",")[0]) for line in lines]
    return []


def has_reached(folder, step):
    return lambda: max(logged_steps(folder), default=0) >= step
