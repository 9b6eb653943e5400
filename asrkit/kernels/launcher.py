"""Launch the kernels: pack their arguments, and hand them to NVIDIA's driver."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor

from asrkit.kernels.nvrtc import PACK_BYTES, Program, checked, compile_kernels

Argument = Tensor | int | float | None
Extent = tuple[int, int]  # x, y

WARP = 32
BLOCK = 128  # threads; small blocks even out the last wave


class Launcher(ABC):
    """The tests supply one that runs the same kernels on the CPU."""

    device: torch.device
    processors: int  # streaming multiprocessors
    memory: int  # bytes
    has_bfloat16: bool
    row_threads = WARP  # that share a row

    def launch(self, kernel: str, grid: Extent, block: Extent, *arguments: Argument) -> None:
        """Queue `kernel`. A tensor or None goes as an address, an int in 64 bits, a float in 32."""
        if 0 not in grid:  # the driver refuses an empty grid
            values = [self._to_c(argument) for argument in arguments]
            addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            self.launch_packed(kernel, grid, block, ctypes.addressof(addresses))

    def by_rows(self, kernel: str, rows: int, *arguments: Argument) -> None:
        each = BLOCK // self.row_threads
        self.launch(kernel, (ceil_div(rows, each), 1), (self.row_threads, each), *arguments)

    def by_channels(self, kernel: str, tiles: int, channels: int, *arguments: Argument) -> None:
        """A thread for each channel of each tile of frames."""
        self.launch(kernel, (tiles, ceil_div(channels, BLOCK)), (BLOCK, 1), *arguments)

    @abstractmethod
    def launch_packed(self, kernel: str, grid: Extent, block: Extent, arguments: int) -> None:
        """`arguments` is the address of an array of the arguments' addresses."""

    def _to_c(self, argument: Argument) -> ctypes.c_void_p | ctypes.c_int64 | ctypes.c_float:
        if argument is None:
            return ctypes.c_void_p()
        if not isinstance(argument, Tensor):
            return ctypes.c_int64(argument) if type(argument) is int else ctypes.c_float(argument)
        # A kernel that meets a bad address takes the whole process's CUDA context with it.
        if argument.device != self.device or not argument.is_contiguous():
            raise ValueError(f"a kernel takes contiguous tensors on {self.device}")
        return ctypes.c_void_p(argument.data_ptr())


class GpuLauncher(Launcher):
    def __init__(self, program: Program, device: torch.device) -> None:
        from cuda.bindings import driver

        gpu = torch.cuda.get_device_properties(device)
        self.device, self.driver = device, driver
        self.processors, self.memory = gpu.multi_processor_count, gpu.total_memory
        self.has_bfloat16 = gpu.major >= 8
        compiled = compile_kernels(program, 10 * gpu.major + gpu.minor)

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


# By device type. To torch, AMD's GPUs are of the type cuda too.
LAUNCHERS: dict[str, Callable[[Program, torch.device], Launcher]] = (
    {} if torch.version.hip else {"cuda": GpuLauncher}
)


@cache
def launcher(program: Program, device: torch.device) -> Launcher:
    """Compile and load `program`, once in each process."""
    if device.type not in LAUNCHERS:
        raise RuntimeError("it runs on NVIDIA GPUs only")
    return LAUNCHERS[device.type](program, device)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work queued there."""
    if device.type != "cuda":
        return torch.from_numpy(array).to(device)
    return torch.from_numpy(array).pin_memory().to(device, non_blocking=True)


def dense(x: Tensor) -> Tensor:
    """Contiguous and aligned. A view can start anywhere, and a vector load cannot."""
    is_ready = x.is_contiguous() and x.data_ptr() % PACK_BYTES == 0
    return x if is_ready else x.clone(memory_format=torch.contiguous_format)


def ceil_div(total: int, size: int) -> int:
    return (total + size - 1) // size
