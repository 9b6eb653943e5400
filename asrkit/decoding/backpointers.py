"""What the beam searches share: prefix hashes, and the backpointers that spell a hypothesis."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from asrkit.decoding.greedy import collect
from asrkit.types import Hypothesis

NO_TOKEN = -1


def extended(hashes: Tensor, tokens: Tensor) -> Tensor:
    """The hash of each sequence with one more token. It wraps around in 64 bits."""
    return (hashes ^ (hashes >> 29)) * 0x2545F4914F6CDD1D + tokens + 1


class Backpointers:
    """For each step and each of the (B, K) hypotheses: its parent, and any token that it added."""

    def __init__(self) -> None:
        self.steps: list[tuple[Tensor, ...]] = []

    def add(self, parents: Tensor, tokens: Tensor, frames: Tensor, log_probs: Tensor) -> None:
        self.steps.append((parents, tokens, frames, log_probs))

    def best(self, scores: Tensor, count: int) -> list[Hypothesis]:
        """Backtrack each utterance's best hypothesis, with up to `count` - 1 runners-up."""
        scores, places = scores.cpu().topk(count := min(count, scores.shape[1]))
        parents, *columns = (torch.stack(c, dim=2).cpu() for c in zip(*self.steps, strict=True))
        rows, place, back = np.arange(len(scores))[:, None], places.numpy(), parents.numpy()
        path = np.empty((*place.shape, len(self.steps)), np.int64)
        for step in reversed(range(len(self.steps))):
            path[..., step], place = place, back[rows, place, step]
        tokens, frames, log_probs = (
            x.gather(1, torch.from_numpy(path)).flatten(0, 1) for x in columns
        )
        found = collect(tokens != NO_TOKEN, tokens, frames, log_probs, scores.flatten())
        beams = (found[first : first + count] for first in range(0, len(found), count))
        return [
            replace(best, runners_up=[h for h in others if h.score > -np.inf])
            for best, *others in beams
        ]
