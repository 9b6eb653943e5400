"""Count what the encoder asks of a GPU in a forward and a backward pass, on meta tensors.

An operator is one of torch's that is no view or allocation, or a launch of one of asrkit's kernels.
Its bytes are those of all its inputs and outputs, as if there were no cache.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from asrkit.kernels.launcher import LAUNCHERS, Argument, Extent, Launcher, launcher
from asrkit.nn import ConformerEncoder, Padded
from asrkit.nn.cuda import block, subsampling
from asrkit.training.optim.muon import Muon
from asrkit.training.speed.paths import route
from benchmarks.gpu.workload import MELS, Workload
from benchmarks.measure import table
from benchmarks.step import OPTIM

NO_WORK = ("empty", "_unsafe_view")
FRAMES_A_SECOND = 100


class Counter(TorchDispatchMode, Launcher):
    def __init__(self) -> None:
        super().__init__()
        self.operators = self.bytes = 0

    def add(self, *arguments: Any) -> None:
        if tensors := [x for x in tree_leaves(arguments) if isinstance(x, Tensor) and x.is_meta]:
            self.operators += 1
            self.bytes += sum(x.nbytes for x in tensors)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = {name: x for name, x in (kwargs or {}).items() if name != "out"}
        result = func(*args, **kwargs or {})
        if not (func.is_view or any(word in str(func) for word in NO_WORK)):
            self.add(args[1:] if func is torch.ops.aten.copy_.default else args, inputs, result)
        return result

    def launch(self, kernel: str, grid: Extent, block: Extent, *arguments: Argument) -> None:
        self.add(arguments)

    def launch_packed(self, kernel: str, grid: Extent, block: Extent, arguments: int) -> None:
        raise NotImplementedError


class AsOnCuda(TorchFunctionMode):
    """CUDA's bf16 autocast, and its dropout in one kernel. Meta tensors have neither."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func.__name__ in ("linear", "conv2d", "matmul"):
            args = tree_map_only(Tensor, Tensor.bfloat16, args)
        elif func.__name__ == "layer_norm":
            args = tree_map_only(Tensor, Tensor.float, args)
        return func(*args, **kwargs)


@contextmanager
def counting() -> Iterator[Counter]:
    with Counter() as counter, ExitStack() as stack:
        stack.enter_context(patch.dict(LAUNCHERS, meta=lambda *_: counter))
        stack.callback(launcher.cache_clear)
        for module in (block, subsampling):
            stack.enter_context(patch.object(module, "compute_type", lambda _: torch.bfloat16))
        yield counter


def count(sizes: dict[str, Any], utterances: int, seconds: float, *, kernels: bool) -> Counter:
    frames = round(seconds * FRAMES_A_SECOND)
    with torch.device("meta"):
        encoder = ConformerEncoder(input_dim=MELS, **sizes)
        values = torch.empty(utterances, frames, MELS)
    if kernels:
        route(encoder.subsample, subsampling.fused_forward)
        for part in encoder.blocks:
            route(part, block.fused_forward)
    with counting() as counter:
        with AsOnCuda():
            states = encoder(Padded(values, torch.full((utterances,), frames))).values
        states.backward(torch.empty_like(states))
    return counter


class Unconnected:
    """What Muon uses of rank 0's `Ranks`."""

    def __init__(self, size: int) -> None:
        self.size, self.world = size, SimpleNamespace(rank=0)

    def __len__(self) -> int:
        return self.size

    def all_gather(self, own: Tensor) -> Tensor:
        return own.new_empty(len(self) * len(own), *own.shape[1:])


def count_muon(sizes: dict[str, Any], ranks: int) -> tuple[int, int]:
    """One rank's operators and FLOP in a step of the encoder's matrices."""
    with torch.device("meta"):
        encoder = ConformerEncoder(input_dim=MELS, **sizes)
    matrices = [x.weight for x in encoder.modules() if isinstance(x, torch.nn.Linear)]
    muon = Muon([{"params": matrices}], OPTIM | {"fused": True}, matrices)
    muon.ranks = Unconnected(ranks) if ranks > 1 else None
    muon.found_inf = torch.empty((), device="meta")
    muon.kept(matrices, "mean")
    for matrix in matrices:
        matrix.grad = torch.empty_like(matrix)
    with FlopCounterMode(display=False) as flop, Counter() as counter:
        muon.step()
    return counter.operators, flop.get_total_flops()


def counts(works: list[Workload]) -> str:
    encoder = [["size", "batch", "path", "operators", "GB"]]
    muon = [["size", "ranks", "operators", "GFLOP"]]
    for work in works:
        name, batch = next(iter(work.batches.items()))
        for path, kernels in (("kernels", True), ("plain", False)):
            found = count(work.encoder, *batch, kernels=kernels)
            encoder.append(
                [work.size, name, path, str(found.operators), f"{found.bytes / 1e9:.1f}"]
            )
        for ranks in (1, 2, 4, 8):
            operators, flop = count_muon(work.encoder, ranks)
            muon.append([work.size, str(ranks), str(operators), f"{flop / 1e9:.0f}"])
    return f"The encoder's two passes\n\n{table(encoder)}\n\nMuon on each rank\n\n{table(muon)}"
