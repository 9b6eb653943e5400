"""A file of CUDA C with the constants that it shares with Python, and its compilation by NVRTC."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from asrkit.kernels import dropout

HEADER = Path(__file__).with_name("common.cuh")
PACK_BYTES = 16  # the widest load
TYPE_NAMES = {torch.float32: "Float32", torch.bfloat16: "BFloat16", torch.float16: "Float16"}


@dataclass(frozen=True, eq=False)
class Program:
    source: Path
    kernels: tuple[str, ...]  # as C++ names them, such as gather<Float16>
    constants: dict[str, int]

    @property
    def defines(self) -> list[str]:
        hashing = {x: f"{getattr(dropout, x)}u" for x in ("MIX_FIRST", "MIX_SECOND", "UNIT_STRIDE")}
        constants = {"PACK_BYTES": PACK_BYTES, **hashing, **self.constants}
        return [f"-D{name}={value}" for name, value in constants.items()]


def typed(template: str, *dtypes: torch.dtype) -> str:
    return f"{template}<{','.join(TYPE_NAMES[dtype] for dtype in dtypes)}>"


def in_every_type(*templates: str) -> tuple[str, ...]:
    return tuple(typed(template, dtype) for template in templates for dtype in TYPE_NAMES)


@dataclass(frozen=True)
class Compiled:
    image: bytes  # a cubin, or PTX
    symbols: dict[str, bytes]  # by kernel, its name in the image
    log: str


def compile_kernels(program: Program, architecture: int, *extra_options: str) -> Compiled:
    """Compile for sm_`architecture`. It needs NVRTC, but no GPU, driver or toolkit."""
    from cuda.bindings import nvrtc

    # For a GPU newer than NVRTC, the driver finishes the compilation from PTX.
    known = checked(nvrtc.nvrtcGetSupportedArchs)
    as_ptx = architecture not in known and architecture > min(known)
    older = max((other for other in known if other < architecture), default=None)
    target = f"compute_{older}" if as_ptx else f"sm_{architecture}"
    options = [f"-arch={target}", "-std=c++17", *program.defines, *extra_options]

    source = program.source.read_bytes(), program.source.name.encode()
    headers = 1, [HEADER.read_bytes()], [HEADER.name.encode()]
    handle = checked(nvrtc.nvrtcCreateProgram, *source, *headers)

    def output(kind: str) -> bytes:
        buffer = bytearray(checked(getattr(nvrtc, f"nvrtcGet{kind}Size"), handle))
        checked(getattr(nvrtc, f"nvrtcGet{kind}"), handle, buffer)
        return bytes(buffer)

    try:
        for name in program.kernels:
            checked(nvrtc.nvrtcAddNameExpression, handle, name.encode())
        [status] = nvrtc.nvrtcCompileProgram(handle, len(options), [x.encode() for x in options])
        log = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status.value:
            errors = [line for line in log.splitlines() if "error" in line]
            raise RuntimeError(f"NVRTC cannot compile for {target}: {(*errors, status.name)[0]}")
        symbols = {
            k: checked(nvrtc.nvrtcGetLoweredName, handle, k.encode()) for k in program.kernels
        }
        return Compiled(output("PTX" if as_ptx else "CUBIN"), symbols, log)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def checked(function: Any, *arguments: Any) -> Any:
    """Call one of NVIDIA's bindings, which return a status and then any result."""
    status, *results = function(*arguments)
    if status.value:
        raise RuntimeError(f"{function.__name__} gave {status.name}")
    return results[0] if results else None
