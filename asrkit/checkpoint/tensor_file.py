"""Read and write files of tensors without holding the tensors twice."""

import ctypes
import json
import mmap
import sys
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

import safetensors
import torch
from torch import Tensor

# A smaller file is quick to read, and its model then survives the file being overwritten in place.
SMALLEST_MAPPED = 2**30
# In the order in which the safetensors library stores them, which aligns each.
TYPES = {
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def read_metadata(path: Path) -> dict[str, str]:
    with safetensors.safe_open(path, "pt", backend="pread") as file:
        return file.metadata() or {}


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors of a large file are views of a copy-on-write map, so writing to them is safe."""
    is_mapped = path.stat().st_size >= SMALLEST_MAPPED
    with safetensors.safe_open(path, "pt", backend="mmap" if is_mapped else "pread") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if is_mapped and sys.platform == "linux":
        return {name: with_own_pages(tensor) for name, tensor in tensors.items()}
    return tensors


def with_own_pages(tensor: Tensor) -> Tensor:
    """A view that releases its pages of the map when it is freed, as after quantising it.

    The map itself lasts as long as any tensor of its file, and would keep them all resident.
    """
    if tensor.nbytes < 2 * mmap.PAGESIZE:
        return tensor
    owner = tensor.view(-1).view(torch.uint8).numpy()
    weakref.finalize(owner, release_pages, tensor).atexit = False
    return torch.from_numpy(owner).view(tensor.dtype).view(tensor.shape)


def release_pages(tensor: Tensor) -> None:
    """Keep the first and the last page, which the tensor may share with its neighbours."""
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    size = ctypes.c_size_t(end - start)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)


def write_tensors(
    file: BinaryIO,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    compute: Callable[[str], Tensor] | None = None,
) -> None:
    """The bytes of `safetensors.torch.save`, which would need every tensor in memory at once.

    With `compute`, `tensors` gives only shapes and types, and each value is computed as it is due.
    """
    names = sorted(tensors, key=lambda name: ([*TYPES].index(tensors[name].dtype), name))
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    end = 0
    for name in names:
        like = tensors[name]
        start, end = end, end + like.nbytes
        header[name] = {
            "dtype": TYPES[like.dtype],
            "shape": list(like.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        tensor = compute(name) if compute else tensors[name]
        assert (tensor.shape, tensor.dtype) == (tensors[name].shape, tensors[name].dtype), name
        file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def torch_save(content: object, file: BinaryIO) -> None:
    """`torch.save`, which on a full disk would hide the `OSError` behind a `RuntimeError`."""
    try:
        torch.save(content, file)
    except RuntimeError as error:
        raise error.__context__ or error from None
