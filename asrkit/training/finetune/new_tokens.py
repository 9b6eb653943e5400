"""`finetune.token_lr`: a higher rate for the rows of new tokens alone.

At that rate, the row of an old token that the run seldom hears would drift until it is lost.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from asrkit.heads import token_tables
from asrkit.nn.model import SpeechModel


@contextmanager
def longer_steps(model: SpeechModel, tokens: Sequence[int], factor: float) -> Iterator[None]:
    """Around an optimiser's step, which is linear in its rate, and so can be scaled afterwards."""
    names = token_tables()
    tables = [x.detach() for name, x in model.named_parameters() if name in names]
    rows = torch.tensor(tokens, dtype=torch.int64).to(model.device, non_blocking=True)
    before = [table[rows] for table in tables]
    yield
    for table, start in zip(tables, before, strict=True):
        table[rows] = start.lerp_(table[rows], factor)
