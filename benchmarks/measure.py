"""Clocks, peak memory and tables."""

import ctypes
import gc
import math
import re
import statistics
import time
from collections.abc import Callable, Sequence
from operator import itemgetter
from pathlib import Path

import torch

from asrkit.nn.cpu.products import by_onednn


def seconds(device: torch.device, repeats: int, *jobs: Callable[[], object]) -> list[float]:
    """Each job's best time. They take turns, so that a busy moment costs them all alike."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(repeats):
        for job, own in zip(jobs, times, strict=True):
            wait()
            started = time.perf_counter()
            job()
            wait()
            own.append(time.perf_counter() - started)
    return [min(own) for own in times]


def peak_bytes(device: torch.device, job: Callable[[], object]) -> int:
    """How far memory rises during `job`: torch's own on a GPU, else Linux's resident set."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)  # or the job would reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status("VmRSS")
    job()
    return _status("VmHWM") - before


def _status(field: str) -> int:
    [kilobytes] = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def over_floor(
    job: Callable[[], object], operations: float, like: torch.Tensor, size: int, repeats: int = 5
) -> float:
    """The job's time over that of as many floating-point operations in large square products.

    On a CPU those are torch's own or oneDNN's, whichever are the faster.
    """
    left, right, result = torch.randn(3, size, size, device=like.device, dtype=like.dtype)
    count = math.ceil(operations / (2 * size**3))
    products = [lambda: torch.mm(left, right, out=result)]
    if like.is_cpu and like.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        products.append(lambda: by_onednn(left, right, None))
    _, best = min(zip(seconds(like.device, 3, *products), products, strict=True), key=itemgetter(0))

    def floor_job() -> None:
        for _ in range(count):
            best()

    own, floor = seconds(like.device, repeats, job, floor_job)
    return own / (floor * operations / (count * 2 * size**3))


def median_and_range(figures: Sequence[float]) -> str:
    spread = f" ({min(figures):.1f} to {max(figures):.1f})" if len(figures) > 1 else ""
    return f"{statistics.median(figures):.1f}{spread}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Markdown, with the first row as its head."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
