"""Clocks, peak memory and tables."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch


def seconds(device: torch.device, repeats: int, *jobs: Callable[[], object]) -> list[float]:
    """Each job's median time. They take turns, so that a busy moment costs them all alike."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(repeats):
        for job, own in zip(jobs, times, strict=True):
            wait()
            started = time.perf_counter()
            job()
            wait()
            own.append(time.perf_counter() - started)
    return [statistics.median(own) for own in times]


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


def product_rate(device: torch.device, dtype: torch.dtype, size: int) -> float:
    """Floating-point operations a second in a large square matrix product."""
    left, right, result = torch.randn(3, size, size, device=device, dtype=dtype)
    [taken] = seconds(device, 7, lambda: torch.mm(left, right, out=result))
    return 2 * size**3 / taken


def table(rows: Sequence[Sequence[str]]) -> str:
    """Markdown, with the first row as its head."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
