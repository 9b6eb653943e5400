"""The CUDA source, the constants that it shares with Python, and its compilation by NVRTC."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from asrkit.losses.transducer import dropout, primitives

SOURCE = Path(__file__).with_name("kernels.cu")

PACK_BYTES = 16  # the widest load
SCATTER_CELLS, SCATTER_UNITS = 32, 4  # per thread
CONSTANTS = {
    "PACK_BYTES": PACK_BYTES,
    "SCATTER_CELLS": SCATTER_CELLS,
    "SCATTER_UNITS": SCATTER_UNITS,
    **{name.upper(): number for number, name in enumerate(primitives.ACTIVATIONS)},
    **{k: getattr(primitives, k) for k in ("BLANK", "LABEL", "NORM", "NUM_SCORES", "NUM_ARCS")},
    **{k: f"{getattr(dropout, k)}u" for k in ("MIX_FIRST", "MIX_SECOND", "UNIT_STRIDE")},
}
DEFINES = [f"-D{name}={value}" for name, value in CONSTANTS.items()]

TYPE_NAMES = {torch.float32: "Float32", torch.bfloat16: "BFloat16", torch.float16: "Float16"}
TEMPLATES = ("gather", "score", "softmax_gradient", "scatter")
KERNELS = (
    *(f"{template}<{name}>" for template in TEMPLATES for name in TYPE_NAMES.values()),
    "alpha_beta",
    "arc_posteriors",
)


@dataclass(frozen=True)
class Compiled:
    image: bytes  # a cubin, or PTX
    symbols: dict[str, bytes]  # by kernel, its name in the image
    log: str


def compile_kernels(architecture: int, *extra_options: str) -> Compiled:
    """Compile for sm_`architecture`. It needs NVRTC, but no GPU, driver or toolkit."""
    from cuda.bindings import nvrtc

    # For a GPU newer than NVRTC, the driver finishes the compilation from PTX.
    known = checked(nvrtc.nvrtcGetSupportedArchs)
    as_ptx = architecture not in known and architecture > min(known)
    older = max((other for other in known if other < architecture), default=None)
    target = f"compute_{older}" if as_ptx else f"sm_{architecture}"
    options = [o.encode() for o in (f"-arch={target}", "-std=c++17", *DEFINES, *extra_options)]

    program = checked(nvrtc.nvrtcCreateProgram, SOURCE.read_bytes(), b"kernels.cu", 0, [], [])

    def output(kind: str) -> bytes:
        buffer = bytearray(checked(getattr(nvrtc, f"nvrtcGet{kind}Size"), program))
        checked(getattr(nvrtc, f"nvrtcGet{kind}"), program, buffer)
        return bytes(buffer)

    try:
        for name in KERNELS:
            checked(nvrtc.nvrtcAddNameExpression, program, name.encode())
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status.value:
            errors = [line for line in log.splitlines() if "error" in line]
            raise RuntimeError(f"NVRTC cannot compile for {target}: {(*errors, status.name)[0]}")
        symbols = {k: checked(nvrtc.nvrtcGetLoweredName, program, k.encode()) for k in KERNELS}
        return Compiled(output("PTX" if as_ptx else "CUBIN"), symbols, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def checked(function: Any, *arguments: Any) -> Any:
    """Call one of NVIDIA's bindings, which return a status and then any result."""
    status, *results = function(*arguments)
    if status.value:
        raise RuntimeError(f"{function.__name__} gave {status.name}")
    return results[0] if results else None
