"""Decide at start-up whether the ranks share Muon's work. All of them decide alike."""

import logging
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from asrkit.distributed.collectives import Ranks
from asrkit.errors import first_line
from asrkit.kernels.selection import milliseconds, slower_by
from asrkit.training.optim.muon import (
    Muon,
    gathered_directions,
    orthogonalized,
    own_stack,
    stackable,
)

log = logging.getLogger(__name__)

TOLERANCE = 0.2  # relative. bfloat16 gives a few percent, and another matrix's direction 1.4.


def share_muon(optimizer: Optimizer, ranks: Ranks, group: ProcessGroup | None) -> None:
    """Over DDP's `group`. With None, each rank does all the work."""
    if isinstance(optimizer, Muon):
        optimizer.ranks = None
        if group is not None and len(ranks) > 1:
            on_gpu = not all(x.is_cpu for x in optimizer.matrices)
            optimizer.ranks = sharing_ranks(optimizer, ranks, group, on_gpu=on_gpu)


@torch.no_grad()
def sharing_ranks(muon: Muon, host: Ranks, group: ProcessGroup, *, on_gpu: bool) -> Ranks | None:
    """The weights stand in for gradients: all ranks have the same, and they take no memory."""
    ranks = replace(host, group=group)
    matrices = [x for own in muon.param_groups for x in own["params"] if x in muon.matrices]
    if not matrices:
        return None
    if on_gpu and any(host.gather(torch.are_deterministic_algorithms_enabled())):
        return None  # a choice by the clock could differ between two runs
    fault = gathering_fault(matrices[0], host, ranks) or mismatch(matrices, host, ranks)
    if on_gpu and not fault:
        jobs = (partial(all_directions, matrices, x) for x in (ranks, None))
        times = host.gather(milliseconds(matrices[0].device, *jobs))
        fault = slower_by(*map(max, zip(*times, strict=True)))
    if host.is_rank_zero and fault:
        log.warning(f"The ranks cannot share Muon's work, so each does all of it: {fault}.")
    elif host.is_rank_zero:
        log.info(f"Optimiser  Muon's step is shared by {len(ranks)} ranks")
    return None if fault else ranks


def gathering_fault(matrix: Tensor, host: Ranks, ranks: Ranks) -> str:
    """With a single number, so that no rank can fail alone, for lack of memory."""
    direction, fault = orthogonalized(matrix.new_ones(1, 1, 1)), ""
    if len(set(host.gather(direction.dtype))) > 1:
        return "only some of their GPUs have bfloat16"
    try:
        ranks.all_gather(direction)
    except RuntimeError as error:
        fault = f"the all-gather failed ({first_line(error)})"
    return max(host.gather(fault))


def mismatch(matrices: list[Tensor], host: Ranks, ranks: Ranks) -> str:
    """With the first stack of each shape."""
    fault = ""
    for alike in {x[0].shape: x for x in reversed(stackable(matrices, ranks))}.values():
        shared = directions_of(alike, ranks)
        for direction, matrix in zip(shared, alike, strict=True):
            alone = directions_of([matrix], None)[0]
            if not (direction - alone).norm() <= TOLERANCE * alone.norm():
                fault = "the shared step differs from one rank's own"
    return max(host.gather(fault))


def all_directions(matrices: list[Tensor], ranks: Ranks | None) -> None:
    for alike in stackable(matrices, ranks):
        directions_of(alike, ranks)


def directions_of(alike: list[Tensor], ranks: Ranks | None) -> Tensor:
    return gathered_directions(own_stack(alike, ranks), len(alike), ranks)
