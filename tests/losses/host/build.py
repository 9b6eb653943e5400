"""Compile kernels.cu with g++, and put it behind the launcher's interface."""

import ctypes
import subprocess
from pathlib import Path

import torch

from asrkit.losses.transducer import backend as backends
from asrkit.losses.transducer.cuda.backend import CudaBackend
from asrkit.losses.transducer.cuda.launcher import Launcher
from asrkit.losses.transducer.cuda.source import DEFINES, KERNELS, SOURCE

AS_DRIVER = ["-DAS_DRIVER", "-Wl,-soname,libcuda.so.1"]


class Extent(ctypes.Structure):
    _fields_ = (("x", ctypes.c_uint), ("y", ctypes.c_uint))


def build(name, output, *flags, source=SOURCE, kernels=KERNELS):
    """Compile this folder's file `name`, with those `kernels` of the CUDA file `source`."""
    entries = " ".join(f"ENTRY({kernel})" for kernel in kernels)
    language = ["-std=c++20", "-O1", "-fno-strict-aliasing", "-pthread"]
    defines = [*DEFINES, f'-DSOURCE="{source}"', f"-DKERNELS={entries}"]
    files = [Path(__file__).with_name(name), "-o", output]
    subprocess.run(["g++", *language, *defines, *flags, *files], check=True)
    return output


def build_library(library, *flags, source=SOURCE):
    return build("library.cpp", library, "-shared", "-fPIC", *flags, source=source)


class HostLauncher(Launcher):
    device = torch.device("cpu")
    processors, memory, has_bfloat16 = 4, 2**30, True

    def __init__(self, library):
        self.run = ctypes.CDLL(str(library)).launch_kernel
        self.run.argtypes = ctypes.c_int, Extent, Extent, ctypes.c_void_p
        self.run.restype = ctypes.c_bool

    def launch_packed(self, kernel, grid, block, arguments):
        if not self.run(KERNELS.index(kernel), Extent(*grid), Extent(*block), arguments):
            raise RuntimeError(f"no GPU takes a grid of {grid} with blocks of {block}")


def offer_as_backend(library):
    """From now on, `backend="host"` is the CUDA back end on the CPU."""
    backends.LOADERS["host"] = lambda device: CudaBackend(HostLauncher(library))
