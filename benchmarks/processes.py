"""Run asrkit's commands, and see what a process and its descendants hold, from Linux's /proc."""

import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    megabytes: float  # proportional set sizes, so that shared pages count once
    processes: int
    open_files: int


class Cost(NamedTuple):
    peak_bytes: float
    written_bytes: int
    cpu_seconds: float


def usage_of(*roots: int, kind: str = "Pss") -> Usage:
    """`kind` is the line of smaps_rollup that is summed."""
    kilobytes = processes = files = 0
    waiting = [*roots]
    while waiting:
        folder = Path(f"/proc/{waiting.pop()}")
        with suppress(OSError, ValueError):  # it has just ended
            [size] = re.findall(rf"^{kind}:\s+(\d+)", (folder / "smaps_rollup").read_text(), re.M)
            files += len(list((folder / "fd").iterdir()))
            kilobytes, processes = kilobytes + int(size), processes + 1
            waiting += children_of(int(folder.name))
    return Usage(kilobytes * 1024 / 1e6, processes, files)


def children_of(process: int) -> list[int]:
    with suppress(OSError):  # it has just ended
        lists = Path(f"/proc/{process}").glob("task/*/children")
        return [int(child) for children in lists for child in children.read_text().split()]
    return []


def cost_of(*arguments: object) -> Cost:
    """Of a command, whose output is shown. A failure ends the benchmark.

    The peak is the main process's highest resident size, mapped files included, plus the most that
    its forked workers ever held of their own.
    """
    command = [sys.executable, "-m", "asrkit", *map(str, arguments)]
    process, descendants = os.posix_spawn(sys.executable, command, os.environ), 0.0
    while not (ended := os.wait4(process, os.WNOHANG))[0]:
        descendants = max(
            descendants, usage_of(*children_of(process), kind="Private_Dirty").megabytes
        )
        time.sleep(0.5)
    _, status, used = ended
    if status:
        sys.exit(f"{' '.join(command)} failed")
    peak = 1024 * used.ru_maxrss + 1e6 * descendants
    return Cost(peak, 512 * used.ru_oublock, used.ru_utime + used.ru_stime)


def asrkit(*arguments: object) -> str:
    """What the command prints. A failure ends the benchmark."""
    command = [sys.executable, "-m", "asrkit", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout
