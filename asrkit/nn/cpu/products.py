"""The fastest float32 matrix product that this CPU has, and a bfloat16 layer."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]
TYPICAL_ROWS = 1024  # oneDNN chooses the layout of packed weights by this row count
MIN_WEIGHTS = 2**16  # a smaller product does not repay the call to another library


@cache
def float32_product() -> Product:
    """torch multiplies with MKL, which is the fastest on Intel's CPUs but not on AMD's."""
    capabilities = torch.cpu.get_capabilities()
    if not capabilities.get("sse4a"):  # only AMD's CPUs have SSE4a
        return functional.linear
    if capabilities.get("avx512_f") and torch.backends.mkldnn.is_available():
        return by_onednn
    return by_openblas if len(openblas()) else functional.linear


def by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def by_openblas(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.get_num_threads() > 1:  # OpenBLAS's threads would spin against torch's
        return functional.linear(x, weight, bias)
    with openblas().limit(limits=1):
        y = torch.from_numpy(x.numpy() @ weight.detach().numpy().T)
    return y if bias is None else y.add_(bias)


@cache
def openblas() -> Any:
    """The controller of numpy's threads, which is empty if numpy has another BLAS."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(internal_api="openblas")


def has_bfloat16() -> bool:
    """Whether bfloat16 is native. oneDNN also emulates it, more slowly than float32."""
    is_native = torch.cpu.get_capabilities().get("avx512_bf16")
    return bool(is_native and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class Bfloat16Linear(nn.Module):
    """Float32 in and out. Unless `packed`, it multiplies in float32, and saves only memory."""

    def __init__(self, layer: nn.Linear, *, packed: bool) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight.detach().bfloat16(), layer.bias
        if packed:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, TYPICAL_ROWS)

    def forward(self, x: Tensor) -> Tensor:
        if not self.weight.is_mkldnn:
            return float32_product()(x, self.weight.float(), self.bias)
        y = by_onednn(x.bfloat16(), self.weight, None)
        return y.float() if self.bias is None else y + self.bias
