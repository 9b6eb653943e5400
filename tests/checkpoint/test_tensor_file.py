import io
import sys

import psutil
import pytest
import safetensors.torch
import torch

from asrkit.checkpoint import tensor_file
from asrkit.checkpoint.tensor_file import TYPES, read_tensors, write_tensors


def test_streaming_writes_the_bytes_that_the_library_does():
    torch.manual_seed(0)
    tensors = {f"é{dtype}": (9 * torch.rand(3, 5)).to(dtype).T for dtype in TYPES}
    tensors |= {"scalar": torch.tensor(2), "empty": torch.zeros(0, 3)}
    plain = {name: tensor.contiguous() for name, tensor in tensors.items()}
    shapes = {name: tensor.to("meta") for name, tensor in tensors.items()}
    for given, compute in ((tensors, None), (shapes, tensors.get)):
        write_tensors(file := io.BytesIO(), given, {"key": '"ü"'}, compute)
        assert file.getvalue() == safetensors.torch.save(plain, {"key": '"ü"'})


@pytest.mark.parametrize("smallest_mapped", [0, 2**30])
def test_tensors_can_be_trained_and_outlive_a_replaced_file(tmp_path, monkeypatch, smallest_mapped):
    monkeypatch.setattr(tensor_file, "SMALLEST_MAPPED", smallest_mapped)
    safetensors.torch.save_file({"a": torch.ones(9999), "b": torch.ones(9999)}, tmp_path / "file")
    tensors = read_tensors(tmp_path / "file")
    tensors["a"] += 1
    assert read_tensors(tmp_path / "file")["a"].sum() == 9999
    (tmp_path / "file").unlink()
    assert (tensors["a"] + tensors["b"]).sum() == 3 * 9999


@pytest.mark.skipif(sys.platform != "linux", reason="only there are pages released")
def test_a_freed_tensor_leaves_memory_and_its_neighbours_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "SMALLEST_MAPPED", 0)
    count, path = 2_000_003, tmp_path / "file"
    safetensors.torch.save_file({name: torch.ones(count) for name in "abc"}, path)
    tensors = read_tensors(path)
    for name in tensors:
        tensors[name] += 1
    view = tensors.pop("a")[1:]
    del tensors["b"]
    maps = psutil.Process().memory_maps()
    assert sum(x.rss for x in maps if x.path == str(path)) == pytest.approx(8 * count, rel=0.01)
    assert view.eq(2).all()
    assert tensors["c"].eq(2).all()
