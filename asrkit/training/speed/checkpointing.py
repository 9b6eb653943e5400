"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint


def recomputed(call: Callable[..., Any], block: nn.Module, /, *inputs: Any, **keywords: Any) -> Any:
    contexts = nullcontext(), keeping_buffers(block)
    # From the tensors among its arguments, it learns which GPU's random state to restore.
    weight = next(block.parameters(), None)
    return checkpoint(
        lambda _: call(block, *inputs, **keywords),
        weight,
        use_reentrant=False,
        context_fn=lambda: contexts,
    )


@contextmanager
def keeping_buffers(part: nn.Module) -> Iterator[None]:
    """So that a batch norm learns nothing from a pass that is not a real one."""
    before = [buffer.clone() for buffer in part.buffers()]
    try:
        yield
    finally:
        for buffer, value in zip(part.buffers(), before, strict=True):
            buffer.data.copy_(value)
