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
MIN_WORK = 2**26  # unless its many rows make this many multiply-adds
MIN_CONVOLVED_WEIGHTS = 2**18  # oneDNN takes longer to prepare a convolution for a new size


def is_large(x: Tensor, weight: Tensor) -> bool:
    return x.numel() > 0 and (weight.numel() >= MIN_WEIGHTS or x.numel() * len(weight) >= MIN_WORK)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` in float32, with oneDNN's product for its gradients too."""
    if not torch.is_grad_enabled():
        return by_onednn(x, weight, bias)
    # Recomputing stops once its last tensor is saved, so, as in torch's own, that comes first.
    y = _LinearGradients.apply(x, weight, bias)
    with torch.no_grad():
        y.data = by_onednn(x, weight, bias)
    return y


class _LinearGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        return x.new_empty(*x.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, grad.reshape(-1, grad.shape[-1])
        return (
            None if weight is None else onednn_linear(grad, weight.T),
            None if x is None else weight_gradient(rows, x.reshape(-1, x.shape[-1])),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """`grad.T @ x`. oneDNN takes no transposed input, so the side with less to copy is copied."""
    if not prefers_onednn() or x.dtype != torch.float32:
        return grad.T @ x
    rows, inputs, outputs = *x.shape, grad.shape[1]
    if torch.get_num_threads() > 1 and inputs * outputs >= MIN_CONVOLVED_WEIGHTS:
        # As a transposed convolution it needs no copy. On one thread, torch would give that to MKL.
        image, kernel = x.reshape(1, rows, 1, inputs), grad.reshape(rows, outputs, 1, 1)
        return functional.conv_transpose2d(image, kernel).reshape(outputs, inputs)
    if rows * outputs <= (rows + outputs) * inputs:
        return onednn_linear(_transposed(grad), x.T)
    return _transposed(onednn_linear(_transposed(x), grad.T))


def _transposed(matrix: Tensor) -> Tensor:
    """A contiguous copy. torch makes that of a mere matrix on one thread."""
    return matrix[None].mT.contiguous()[0]


@cache
def is_amd() -> bool:
    """torch multiplies with MKL, which is the fastest on Intel's CPUs but not on AMD's."""
    return bool(torch.cpu.get_capabilities().get("sse4a"))  # only AMD's CPUs have SSE4a


@cache
def prefers_onednn() -> bool:
    """MKL leaves AVX-512 unused on AMD's CPUs."""
    has_avx512 = bool(torch.cpu.get_capabilities().get("avx512_f"))
    return is_amd() and has_avx512 and torch.backends.mkldnn.is_available()


def float32_product() -> Product:
    """The fastest in inference. In training, OpenBLAS is slower than MKL."""
    if prefers_onednn():
        return by_onednn
    return by_openblas if is_amd() and len(openblas()) else functional.linear


def by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def by_openblas(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.get_num_threads() > 1:  # OpenBLAS's threads would spin against torch's
        return functional.linear(x, weight, bias)
    with openblas().limit(limits=1):
        y = torch.from_numpy(x.detach().numpy() @ weight.detach().numpy().T)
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
