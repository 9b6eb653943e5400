"""TF32: float32 products and convolutions on a GPU's tensor cores, with 10 bits of mantissa."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def allow_tf32(allowed: bool) -> Iterator[None]:
    """Set torch's flags, which hold for the whole process, and restore them.

    torch has older flags and newer ones, and raises on reading the older if the two disagree.
    Lightning reads them. So the newer are read here, and the older, which set both, are written.
    """
    backends: Any = torch.backends
    matmul, cudnn, on_cpu = backends.cuda.matmul, backends.cudnn, backends.mkldnn.matmul
    before = [(flags, flags.fp32_precision) for flags in (matmul, cudnn.conv, cudnn.rnn, on_cpu)]
    in_matmul, in_cudnn = (value == "tf32" for _, value in before[:2])
    if in_matmul == in_cudnn == allowed:  # perhaps for another thread, which will restore them
        yield
        return
    level = "medium" if on_cpu.fp32_precision == "bf16" else "high"
    cudnn.allow_tf32 = allowed
    if in_matmul != allowed:
        matmul.allow_tf32 = allowed
    if not allowed:  # these may inherit it, or have it from set_float32_matmul_precision
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = on_cpu.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(level if in_matmul else "highest")
        cudnn.allow_tf32 = in_cudnn
        for flags, value in before:
            flags.fp32_precision = "none"  # so that what was inherited stays so
            if flags.fp32_precision != value:
                flags.fp32_precision = value


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` with all of float32's precision in both passes, whatever the flags say."""
    if left.device.type in ("cpu", "mps"):
        return left @ right
    return (left.double() @ right.double()).to(left.dtype)
