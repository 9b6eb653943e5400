"""How numba compiles the losses' kernels: serial loops that release the GIL.

Nothing is cached on disk, which may be read-only or shared between ranks.
"""

from typing import Any

import numba
import torch
from numba.extending import register_jitable

# Full fastmath would assume that NaN never occurs, and reordering would undo deliberate rounding.
kernel: Any = numba.njit(nogil=True, error_model="numpy", fastmath={"contract"})
inlined: Any = register_jitable(forceinline=True, error_model="numpy", fastmath={"contract"})
inlined_sum: Any = register_jitable(forceinline=True, fastmath={"reassoc"})


def require_jit(device: torch.device) -> None:
    if device.type != "cpu":
        raise RuntimeError("it runs on the CPU only")
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
