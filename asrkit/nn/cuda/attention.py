"""Attention between its linear layers, as batched products around one kernel for each pass."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from asrkit.kernels.dropout import Dropout
from asrkit.kernels.launcher import BLOCK, Argument, ceil_div, dense, launcher
from asrkit.kernels.nvrtc import Program, typed
from asrkit.nn.attention import MASKED_SCORE, score_type

ALIGNMENT = 8  # cuBLAS's fastest products need every size to be a multiple of this
KERNELS = tuple(
    typed(template, dtype)
    for template in ("shifted_softmax", "shifted_softmax_gradient")
    for dtype in (torch.float32, torch.bfloat16)
)
PROGRAM = Program(Path(__file__).with_suffix(".cu"), KERNELS, {"MASKED_SCORE": int(MASKED_SCORE)})


class Attend(torch.autograd.Function):
    """`RelativeAttention.mix`, with no cache and no global tokens.

    `parts` holds the query with each of its two biases, the key and the value, each as
    (heads, B, T, size) and padded with zeros. Of the scores, only the probabilities are saved.
    """

    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        positions: Tensor,
        biases: Tensor,
        mask: Tensor,
        dropout: Dropout,
    ) -> Tensor:
        (batch, frames, _), (_, heads, size) = projected.shape, biases.shape
        ctx.shape, ctx.dropout = (heads, batch, frames, size), dropout
        parts, given = _padded(4, ctx.shape, projected), _by_head(projected, heads, size)
        torch.add(given[0], biases[:, :, None, None], out=parts[:2, ..., :frames, :size])
        parts[2:, ..., :frames, :size] = given[1:]
        content, position, key, value = parts
        offsets = positions.to(parts.dtype).unflatten(1, (heads, size)).transpose(0, 1)
        if any(padding := (0, parts.shape[4] - size, 0, 2 * parts.shape[3] - len(positions))):
            offsets = functional.pad(offsets, padding)

        scores, by_offset = _product(content, key.mT), _product(position.flatten(1, 2), offsets.mT)
        dropped = torch.empty_like(scores) if dropout.rate else None
        arguments = by_offset, dense(mask), mask.shape[2], dropped
        _launch("shifted_softmax", ctx.shape, dropout, scores, *arguments)
        ctx.save_for_backward(parts, offsets, scores)
        attended = _product(scores if dropped is None else dropped, value)
        result = projected.new_empty(batch, frames, heads * size)
        _by_head(result, heads, size)[0] = attended[..., :frames, :size]
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (parts, offsets, probabilities), dropout = ctx.saved_tensors, ctx.dropout
        (content, position, key, value), (heads, batch, frames, size) = parts, ctx.shape
        [grad_attended] = _padded(1, ctx.shape, grad)
        grad_attended[..., :frames, :size] = _by_head(grad, heads, size)[0]

        grad_scores = _product(grad_attended, value.mT)
        by_offset = parts.new_empty(heads, batch * parts.shape[3], offsets.shape[1])
        dropped = torch.empty_like(probabilities) if dropout.rate else None
        arguments = probabilities, grad_scores, by_offset, dropped
        _launch("shifted_softmax_gradient", ctx.shape, dropout, *arguments)

        grads = torch.empty_like(parts)
        torch.matmul(grad_scores, key, out=grads[0])
        torch.bmm(by_offset, offsets, out=grads[1].flatten(1, 2))
        torch.matmul(grad_scores.mT, content, out=grads[2])
        torch.matmul(
            (probabilities if dropped is None else dropped).mT, grad_attended, out=grads[3]
        )
        grad_offsets = _product(by_offset.mT, position.flatten(1, 2))

        grads, result = grads[..., :frames, :size], grad.new_empty(batch, frames, 3 * heads * size)
        torch.add(grads[0], grads[1], out=_by_head(result, heads, size)[0])
        _by_head(result, heads, size)[1:] = grads[2:]
        grad_positions = grad_offsets[:, : 2 * frames, :size].transpose(0, 1).flatten(1)
        return result, grad_positions, grads[:2].sum((2, 3), dtype=torch.float32), None, None


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In the inputs' own type: autocast leaves alone what is given its output."""
    return torch.matmul(left, right, out=left.new_empty(*left.shape[:-1], right.shape[-1]))


def _by_head(x: Tensor, heads: int, size: int) -> Tensor:
    """A view of (B, T, n * dim) as (n, heads, B, T, size)."""
    return x.unflatten(2, (-1, heads, size)).permute(2, 3, 0, 1, 4)


def _padded(count: int, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Room for `count` tensors of `shape`, with zeros beyond its last two sizes."""
    aligned = *shape[:2], *(ALIGNMENT * ceil_div(size, ALIGNMENT) for size in shape[2:])
    make = like.new_empty if aligned == shape else like.new_zeros
    return make((count, *aligned), dtype=score_type(like.dtype))


def _launch(
    template: str, shape: tuple[int, ...], dropout: Dropout, scores: Tensor, *others: Argument
) -> None:
    (heads, batch, frames, size), padded = shape, scores.shape[-1]
    kernels = launcher(PROGRAM, scores.device)
    block = kernels.row_threads, BLOCK // kernels.row_threads
    grid = heads * batch, ceil_div(padded, block[1])
    sizes = batch, frames, padded, size**-0.5
    kernels.launch(
        typed(template, scores.dtype), grid, block, *sizes, *dropout.arguments, scores, *others
    )
