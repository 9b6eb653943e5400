"""The CTC loss, safe against utterances that are too short for their transcripts."""

from collections.abc import Callable
from functools import cache, partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from asrkit.kernels.launcher import LAUNCHERS
from asrkit.kernels.selection import Results, compare, passes, race
from asrkit.losses.ctc_cuda import cuda_ctc_loss
from asrkit.types import Padded

CtcBackend = Literal["auto", "cuda", "torch"]
KERNELS = "the CTC kernels"
SELF_TEST_SIZES = 12, 125, 257  # utterances, frames and classes: a default batch


def ctc_loss(log_probs: Padded, tokens: Padded, backend: CtcBackend = "auto") -> Tensor:
    """Each utterance's negative log-likelihood, (B,) float32.

    `log_probs` (B, T, V + 1) is the output of a log-softmax, with blank last. An utterance that is
    `too_short` gives zero loss and zero gradient.
    """
    values = log_probs.values.float()
    if values.shape[1] == 0:  # torch refuses a batch with no frames at all
        return values.sum((1, 2))
    with torch.autocast(values.device.type, enabled=False):
        loss = cuda_ctc_loss if uses_kernels(values.device, backend) else torch_ctc_loss
        return loss(log_probs.with_values(values), tokens)


def torch_ctc_loss(log_probs: Padded, tokens: Padded) -> Tensor:
    values = log_probs.values
    if values.is_cuda and torch.are_deterministic_algorithms_enabled():
        # torch has no deterministic CTC backward pass on a GPU.
        on_host = log_probs.with_values(values.cpu()), tokens.with_values(tokens.values.cpu())
        return torch_ctc_loss(*on_host).to(values.device)
    return functional.ctc_loss(
        values.transpose(0, 1),
        tokens.values.long(),
        log_probs.lengths,
        tokens.lengths,
        blank=values.shape[2] - 1,
        reduction="none",
        zero_infinity=True,
    )


def uses_kernels(device: torch.device, backend: CtcBackend) -> bool:
    device = torch.empty(0, device=device).device  # "cuda" and "cuda:0" are one device
    if backend == "auto":  # which goes by the clock, and so may differ between two runs
        is_free = device.type in LAUNCHERS and not torch.are_deterministic_algorithms_enabled()
        return is_free and _passes(device, is_required=False)
    return backend == "cuda" and _passes(device, is_required=True)


@cache
def _passes(device: torch.device, *, is_required: bool) -> bool:
    self_test = partial(_self_test, device, timed=not is_required)
    return passes(KERNELS, self_test, required_by="loss.ctc_backend=cuda" if is_required else None)


def _self_test(device: torch.device, *, timed: bool) -> None:
    """The batch has repeated tokens, an empty transcript, and an utterance that is too short."""
    (batch, frames, classes), generator = SELF_TEST_SIZES, torch.Generator().manual_seed(0)
    logits = torch.randn(batch, frames, classes, generator=generator).to(device).requires_grad_()
    ids = torch.randint(5, (batch, frames // 3), generator=generator).to(device)
    tokens = Padded(ids, torch.linspace(ids.shape[1], 0, batch).long())
    lengths, weights = torch.arange(batch).neg() + frames, torch.arange(1.0, batch + 1).to(device)
    lengths[1] = 2

    def both_passes(loss: Callable[[Padded, Padded], Tensor]) -> Results:
        losses = loss(Padded(logits.log_softmax(-1), lengths), tokens)
        [gradient] = torch.autograd.grad(losses, logits, weights)
        return {"the loss": losses.detach(), "the gradient": gradient}

    ours, torchs = partial(both_passes, cuda_ctc_loss), partial(both_passes, torch_ctc_loss)
    compare(ours(), torchs())
    if timed:
        race(ours, torchs, device)


def consistency_loss(log_probs: Padded) -> Tensor:
    """CR-CTC's KL divergences (2 B,) between two views of B utterances (Yao et al., 2024)."""
    others = log_probs.values.detach().roll(len(log_probs) // 2, 0)
    divergences = functional.kl_div(log_probs.values, others, reduction="none", log_target=True)
    return divergences.sum(2).where(log_probs.mask(), 0.0).sum(1)


def too_short(frame_lengths: Tensor, tokens: Padded) -> Tensor:
    """(B,) bool, on the device of `tokens.values`: which utterances have no CTC alignment.

    Each token needs a frame, and so does the blank between two equal neighbours.
    """
    ids, mask = tokens.values, tokens.mask()
    repeats = (ids[:, 1:] == ids[:, :-1]) & mask[:, 1:]
    frames = frame_lengths.to(ids.device, non_blocking=ids.is_cuda)
    return frames < mask.sum(1) + repeats.sum(1)
