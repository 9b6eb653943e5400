"""Keep glibc's heap from undoing what activation checkpointing saves on the CPU."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
SMALLEST_MAPPED = 2**21  # bytes
SPARE_HEAP = 2**26
NARROWEST = 512  # a narrower encoder would lose more time to page faults than its memory is worth


def return_freed_tensors(width: int) -> None:
    """Map each large tensor on its own, for the rest of the process, so that freeing it returns it.

    On the heap, a block's freed activations lie between small objects that live until the backward
    pass, and are seldom reused. That made a LoRA step of a 2.5 GB model hold 7 GB more.
    """
    if width >= NARROWEST and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, SMALLEST_MAPPED)
        libc.mallopt(M_TRIM_THRESHOLD, SPARE_HEAP)
