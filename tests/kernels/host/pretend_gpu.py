"""Make the CPU pass for a GPU, for the rest of this process.

NVRTC, NVIDIA's bindings and asrkit's launcher are the real ones. The driver is driver.h's stand-in,
and torch's answers about the device and the stream are made up.
"""

import ctypes
import os
from types import SimpleNamespace

import torch

from asrkit.kernels.launcher import GpuLauncher
from asrkit.losses.backends import PREFERRED
from asrkit.losses.otc import cuda as otc
from asrkit.losses.otc.selection import select_backend as select_otc
from asrkit.losses.transducer import backend as backends
from asrkit.losses.transducer.cuda.backend import CudaBackend
from asrkit.losses.transducer.cuda.source import PROGRAM

STREAM = 0x7F00_1234_5678  # a pointer, as torch's side streams are


def pretend_gpu(driver):
    os.environ["STAND_IN_STREAM"] = str(STREAM)
    torch.cuda.is_available = lambda: False  # a CUDA build of torch must not find the stand-in
    ctypes.CDLL(str(driver))
    gpu = SimpleNamespace(major=9, minor=0, multi_processor_count=4, total_memory=2**30)
    torch.cuda.get_device_properties = lambda device: gpu
    torch.cuda.current_stream = lambda device: SimpleNamespace(cuda_stream=STREAM)
    PREFERRED["cpu"] = "cuda"
    backends.LOADERS["cuda"] = lambda device: CudaBackend(GpuLauncher(PROGRAM, device))
    select_otc.loaders["cuda"] = lambda device: otc.CudaBackend(GpuLauncher(otc.PROGRAM, device))
