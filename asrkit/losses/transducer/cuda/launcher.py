"""Launch the kernels: pack their arguments, and hand them to NVIDIA's driver."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from asrkit.losses.transducer.cuda.source import checked, compile_kernels

Argument = Tensor | int | float
Extent = tuple[int, int]  # x, y


class Launcher(ABC):
    """The tests supply one that runs the same kernels on the CPU."""

    device: torch.device
    processors: int  # streaming multiprocessors
    memory: int  # bytes
    has_bfloat16: bool

    def launch(self, kernel: str, grid: Extent, block: Extent, *arguments: Argument) -> None:
        """Queue `kernel`. A tensor is passed as its address, an int in 64 bits, a float in 32."""
        if 0 not in grid:  # the driver refuses an empty grid
            values = [self._to_c(argument) for argument in arguments]
            addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            self.launch_packed(kernel, grid, block, ctypes.addressof(addresses))

    @abstractmethod
    def launch_packed(self, kernel: str, grid: Extent, block: Extent, arguments: int) -> None:
        """`arguments` is the address of an array of the arguments' addresses."""

    def _to_c(self, argument: Argument) -> ctypes.c_void_p | ctypes.c_int64 | ctypes.c_float:
        if not isinstance(argument, Tensor):
            return ctypes.c_int64(argument) if type(argument) is int else ctypes.c_float(argument)
        # A kernel that meets a bad address takes the whole process's CUDA context with it.
        if argument.device != self.device or not argument.is_contiguous():
            raise ValueError(f"a kernel takes contiguous tensors on {self.device}")
        return ctypes.c_void_p(argument.data_ptr())


class GpuLauncher(Launcher):
    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver

        gpu = torch.cuda.get_device_properties(device)
        self.device, self.driver = device, driver
        self.processors, self.memory = gpu.multi_processor_count, gpu.total_memory
        self.has_bfloat16 = gpu.major >= 8
        compiled = compile_kernels(10 * gpu.major + gpu.minor)

        checked(driver.cuInit, 0)
        handle = checked(driver.cuDeviceGet, device.index or 0)
        self.context = checked(driver.cuDevicePrimaryCtxRetain, handle)  # the one that torch uses
        with self._in_context():
            module = checked(driver.cuModuleLoadData, compiled.image)
            self.functions = {
                kernel: checked(driver.cuModuleGetFunction, module, symbol)
                for kernel, symbol in compiled.symbols.items()
            }

    def launch_packed(self, kernel: str, grid: Extent, block: Extent, arguments: int) -> None:
        stream = self.driver.CUstream(torch.cuda.current_stream(self.device).cuda_stream)
        function, shared_bytes, extra = self.functions[kernel], 0, 0
        with self._in_context():
            sizes = (*grid, 1, *block, 1, shared_bytes)
            checked(self.driver.cuLaunchKernel, function, *sizes, stream, arguments, extra)

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        """The calling thread, autograd's above all, may have no context, or another GPU's."""
        checked(self.driver.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            checked(self.driver.cuCtxPopCurrent)
