"""Batched prefix beam search for CTC."""

import math

import torch

from asrkit.decoding.backpointers import NO_TOKEN, Backpointers, extended
from asrkit.decoding.greedy import non_blank_log_probs
from asrkit.decoding.lm.fusion import Fusion
from asrkit.types import Hypothesis, Padded


def beam_ctc(
    log_probs: Padded, width: int, count: int = 1, fusion: Fusion | None = None
) -> list[Hypothesis]:
    """The best `count` of a beam of `width` over (B, T, V + 1), as a hypothesis and its runners-up.

    A prefix sums all its paths, separately for those that end in blank and in its last token.
    """
    (batch, frames, classes), device = log_probs.values.shape, log_probs.values.device
    blank, shape = classes - 1, (batch, width)
    surely_blank = torch.full((classes,), -math.inf, device=device)
    surely_blank[blank] = 0.0
    values = log_probs.values.where(log_probs.mask()[..., None], surely_blank)

    in_blank, in_token = torch.full((2, *shape), -math.inf, device=device)
    in_blank[:, 0] = 0.0
    last = torch.full(shape, blank, device=device)
    hashes, parent_hashes = torch.zeros_like(last), torch.full_like(last, -1)
    rows, backpointers = torch.arange(batch, device=device)[:, None], Backpointers()
    states = fusion.start(batch * width, device) if fusion else torch.empty(0)
    for frame in range(frames):
        now, totals = values[:, frame], in_blank.logaddexp(in_token)
        of_last = now.gather(1, last)
        # (B, K, classes): each prefix with one more token. Blank's column is the prefix itself.
        candidates = totals[..., None] + now[:, None]
        candidates.scatter_(2, last[..., None], (in_blank + of_last)[..., None])
        if fusion:
            bonuses, targets = fusion.follow(states)
            candidates += bonuses.view_as(candidates)

        # A prefix's parent may be in the beam too, and give the same prefix once more.
        alive = totals > -math.inf
        both_alive = alive[:, None] & alive[..., None]
        is_parent = both_alive & (parent_hashes[..., None] == hashes[:, None])
        has_parent, parent = is_parent.max(2)
        merging = parent * classes + last.where(has_parent, blank)
        arriving = candidates.flatten(1).gather(1, merging).where(has_parent, -math.inf)
        candidates.view(batch, -1).scatter_(1, merging, -math.inf)
        stays_blank, repeats = totals + now[:, blank, None], in_token + of_last
        stays_token = repeats.logaddexp(arriving)
        candidates[..., blank] = stays_blank.logaddexp(stays_token)
        # The last token's timestamp is that of the likelier path to it.
        is_renewed = arriving > stays_blank.logaddexp(repeats)

        scores, chosen = candidates.flatten(1).topk(width)
        source, token = chosen // classes, chosen % classes
        stays = token == blank
        in_blank = stays_blank[rows, source].where(stays, -math.inf)
        in_token = stays_token[rows, source].where(stays, scores)
        last = last[rows, source].where(stays, token)
        before = hashes[rows, source]
        parent_hashes = parent_hashes[rows, source].where(stays, before)
        hashes = before.where(stays, extended(before, token))
        if fusion:
            flat = rows * width + source
            states = states[flat].where(stays[..., None], targets[flat, token]).flatten(0, 1)
        renewed = stays & is_renewed[rows, source]
        added = last.where(renewed | ~stays, NO_TOKEN)
        came_from = parent[rows, source].where(renewed, source)
        token_log_probs = non_blank_log_probs(now, blank).gather(1, last.clamp(max=blank - 1))
        backpointers.add(came_from, added, torch.full_like(last, frame), token_log_probs)
    ending = fusion.follow(states)[0][:, -1].view(shape) if fusion else 0.0
    return backpointers.best(in_blank.logaddexp(in_token) + ending, count)
