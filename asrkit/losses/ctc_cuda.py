"""The CTC loss in CUDA C. Unlike torch's, it never waits for the GPU, and is deterministic."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from asrkit.kernels.launcher import WARP, ceil_div, launcher, upload
from asrkit.kernels.nvrtc import Program
from asrkit.types import Padded

PROGRAM = Program(Path(__file__).with_suffix(".cu"), ("ctc_alpha_beta", "ctc_gradient"), {})
MAX_BLOCK = 512  # threads


def cuda_ctc_loss(log_probs: Padded, tokens: Padded) -> Tensor:
    values, lengths = log_probs.values, torch.stack([log_probs.lengths, tokens.lengths], 1).cpu()
    limits = torch.tensor([values.shape[1], tokens.values.shape[1]])
    if len(lengths) != len(values) or (lengths < 0).any() or (lengths > limits).any():
        raise ValueError("the lengths do not fit the padded log-probabilities and tokens")
    on_device = upload(lengths.long().numpy(), values.device)
    return _CtcLoss.apply(values.contiguous(), tokens.values.long().contiguous(), on_device)


class _CtcLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, tokens: Tensor, lengths: Tensor) -> Tensor:
        (batch, frames, classes), labels = log_probs.shape, tokens.shape[1]
        alpha, beta = log_probs.new_empty(2, batch, frames, 2 * labels + 1, dtype=torch.float64)
        totals = alpha.new_empty(batch)
        threads = min(WARP * ceil_div(2 * labels + 1, WARP), MAX_BLOCK)
        arguments = log_probs, tokens, lengths, frames, classes, labels, alpha, beta, totals
        kernels = launcher(PROGRAM, log_probs.device)
        kernels.launch("ctc_alpha_beta", (batch, 2), (threads, 1), *arguments)
        ctx.save_for_backward(log_probs, tokens, lengths, alpha, beta, totals)
        return (-totals).float().masked_fill_(totals.isneginf(), 0.0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        log_probs, tokens, lengths, *lattice = ctx.saved_tensors
        (batch, frames, classes), grad = log_probs.shape, torch.zeros_like(log_probs)
        inputs = log_probs, tokens, lengths, frames, classes, tokens.shape[1]
        grid, results = (batch, ceil_div(frames, WARP)), (grad_losses.contiguous(), grad)
        kernels = launcher(PROGRAM, log_probs.device)
        kernels.launch("ctc_gradient", grid, (WARP, 1), *inputs, *lattice, *results)
        return grad, None, None
