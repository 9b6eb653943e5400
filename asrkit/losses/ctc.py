"""The CTC loss, safe against utterances that are too short for their transcripts."""

import torch
from torch import Tensor
from torch.nn import functional

from asrkit.types import Padded


def ctc_loss(log_probs: Padded, tokens: Padded) -> Tensor:
    """Each utterance's negative log-likelihood, (B,) float32.

    `log_probs` (B, T, V + 1) is the output of a log-softmax, with blank last. An utterance that is
    `too_short` gives zero loss and zero gradient.
    """
    values = log_probs.values.float()
    if values.shape[1] == 0:  # torch refuses a batch with no frames at all
        return values.sum((1, 2))
    if values.is_cuda and torch.are_deterministic_algorithms_enabled():
        # torch has no deterministic CTC backward pass on a GPU.
        on_host = log_probs.with_values(values.cpu()), tokens.with_values(tokens.values.cpu())
        return ctc_loss(*on_host).to(values.device)
    with torch.autocast(values.device.type, enabled=False):
        return functional.ctc_loss(
            values.transpose(0, 1),
            tokens.values.long(),
            log_probs.lengths,
            tokens.lengths,
            blank=values.shape[2] - 1,
            reduction="none",
            zero_infinity=True,
        )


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
