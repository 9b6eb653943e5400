"""`torch.compile` of the encoder as two graphs, which take batches of any size.

The blocks share one, so that compiling takes no longer for a deep model, and DDP can reduce a
block's gradients while those before it compute theirs.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as shapes

from asrkit.nn.attention import Frames
from asrkit.nn.conformer import ConformerEncoder
from asrkit.training.speed.self_test import Call, plain_forward
from asrkit.types import Padded

# This fusion depends on thresholds near a usual batch's size, at each of which a graph would end.
OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}


def compiled(function: Call, weights_of: Callable[[Any], nn.Module] = lambda part: part) -> Call:
    """Compile once for each kind of module. A batch that does not suit that graph runs eagerly.

    So a run never stops to compile for a length: Inductor's code for a CPU, for one, holds only for
    sums of over 4,096 terms or only for shorter ones. A module that thaws is a new kind.
    """
    # Inductor's cache key omits the vector width, and AVX2's code corrupts memory under AVX-512.
    if (cpu := torch.backends.cpu.get_cpu_capability()) not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += cpu
    graph, kinds = torch.compile(function, dynamic=True, options=OPTIONS), set()

    def call(part: nn.Module, /, *inputs: Any, **keywords: Any) -> Any:
        tensors = [(x.shape, x.requires_grad) for x in weights_of(part).parameters()]
        kind = type(part), *tensors, *(getattr(x, "requires_grad", None) for x in inputs)
        with ExitStack() as stack:
            # A graph holds only while autocast's cache is as it was, and callers differ in that.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            if kind in kinds:
                stack.enter_context(torch.compiler.set_stance("eager_on_recompile"))
            else:
                kinds.add(kind)
                # Sizes that are equal by chance need not stay so, and rates such as dropout's do.
                stack.enter_context(shapes.patch(use_duck_shape=False))  # type: ignore[attr-defined]
                stack.enter_context(torch._dynamo.config.patch(specialize_float=True))
            return graph(part, *inputs, **keywords)

    return call


def compiled_embedding() -> Call:
    graph = compiled(ConformerEncoder._embed, lambda encoder: encoder.subsample)

    def embed(encoder: ConformerEncoder, features: Padded) -> Padded:
        values, lengths = features.values, features.lengths
        if is_special(len(values), encoder.subsample.output_lengths(values.shape[1])):
            return ConformerEncoder._embed(encoder, features)
        # Lengths on the host would put a part of a GPU's graph on the CPU.
        on_device = Padded(values.contiguous(), lengths.to(values.device, non_blocking=True))
        torch._dynamo.mark_static(on_device.values, 2)  # the bands
        return Padded(graph(encoder, on_device).values, encoder.subsample.output_lengths(lengths))

    return embed


def compiled_block() -> Call:
    graph = compiled(plain_forward)

    def block(part: nn.Module, x: Tensor, frames: Frames) -> Tensor:
        if is_special(*x.shape[:2]):
            return plain_forward(part, x, frames)
        # A graph that has met a view takes only views.
        return graph(part, x, Frames(*map(Tensor.detach, frames)))

    return block


def is_special(utterances: int, frames: int) -> bool:
    """torch would specialise a graph on a size of 1. Such batches are rare, and run eagerly."""
    return min(utterances, frames) <= 1
