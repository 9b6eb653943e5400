"""Compile the CUDA sources with g++, and put them behind the launcher's interface."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch

from asrkit.kernels.launcher import LAUNCHERS, Launcher, launcher
from asrkit.kernels.nvrtc import HEADER
from asrkit.losses import ctc, ctc_cuda
from asrkit.losses.otc import cuda as otc
from asrkit.losses.otc.selection import select_backend as select_otc
from asrkit.losses.transducer import backend as backends
from asrkit.losses.transducer.cuda import source as transducer
from asrkit.losses.transducer.cuda.backend import CudaBackend
from asrkit.nn.cuda import attention, convolution, residual, subsampling

BUILT = Path(__file__).parents[3] / "build"
AS_DRIVER = ["-DAS_DRIVER", "-Wl,-soname,libcuda.so.1"]
ENCODER = [part.PROGRAM for part in (attention, convolution, residual, subsampling)]
PROGRAMS = [transducer.PROGRAM, ctc_cuda.PROGRAM, otc.PROGRAM, *ENCODER]


class Extent(ctypes.Structure):
    _fields_ = (("x", ctypes.c_uint), ("y", ctypes.c_uint))


def build(name, output, *flags, programs=PROGRAMS):
    """Compile this folder's file `name`, with the kernels of `programs`."""
    entries = " ".join(f"ENTRY({kernel})" for x in programs for kernel in x.kernels)
    language = ["-std=c++20", "-O1", "-fno-strict-aliasing", "-pthread", f"-I{HEADER.parent}"]
    defines = {define for program in programs for define in program.defines}
    with tempfile.NamedTemporaryFile("w", suffix=".h") as sources:
        sources.writelines(f'#include "{program.source}"\n' for program in programs)
        sources.flush()
        defines |= {f'-DSOURCES="{sources.name}"', f"-DKERNELS={entries}"}
        files = [Path(__file__).with_name(name), "-o", output]
        subprocess.run(["g++", *language, *defines, *flags, *files], check=True)
    return output


def build_library(library, *flags, programs=PROGRAMS):
    return build("library.cpp", library, "-shared", "-fPIC", *flags, programs=programs)


def shared_library():
    """All the kernels, built once for all processes as long as the sources stay the same."""
    files = [HEADER, *(x.source for x in PROGRAMS), *sorted(Path(__file__).parent.glob("*.*"))]
    content = repr([*map(Path.read_bytes, files), [(x.kernels, x.defines) for x in PROGRAMS]])
    library = BUILT / f"kernels-{hashlib.sha256(content.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        BUILT.mkdir(exist_ok=True)
        build_library(library.with_suffix(f".{os.getpid()}")).replace(library)
    return library


class HostLauncher(Launcher):
    """A `serial` one gives a row one thread, and runs the threads in turn: fast enough to train."""

    device = torch.device("cpu")
    processors, memory, has_bfloat16 = 4, 2**30, True

    def __init__(self, library, *, serial=False):
        self.run, self.serial = ctypes.CDLL(str(library)).launch_kernel, serial
        self.run.argtypes = ctypes.c_char_p, Extent, Extent, ctypes.c_void_p, ctypes.c_bool
        self.run.restype = ctypes.c_bool
        if serial:
            self.row_threads = 1

    def launch_packed(self, kernel, grid, block, arguments):
        if not self.run(kernel.encode(), Extent(*grid), Extent(*block), arguments, self.serial):
            raise RuntimeError(f"no GPU takes {kernel} on a grid of {grid} with blocks of {block}")


def offer_as_backend(library):
    """From now on, `backend="host"` is each loss's CUDA back end on the CPU."""
    backends.LOADERS["host"] = lambda device: CudaBackend(HostLauncher(library))
    select_otc.loaders["host"] = lambda device: otc.CudaBackend(HostLauncher(library))


@contextmanager
def kernels_on_the_cpu(make_launcher):
    """Meanwhile the CPU has the encoder's and CTC's kernels, as a GPU does."""
    LAUNCHERS["cpu"] = lambda program, _: make_launcher(program)
    try:
        yield
    finally:
        del LAUNCHERS["cpu"]
        launcher.cache_clear()
        ctc._passes.cache_clear()


def serial_launcher(program):
    return HostLauncher(shared_library(), serial=program in ENCODER)
