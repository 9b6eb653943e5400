"""Choose the paths on which a model trains: CUDA kernels, `torch.compile`, or the plain ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from asrkit.errors import UserError
from asrkit.kernels.launcher import LAUNCHERS
from asrkit.kernels.selection import passes
from asrkit.nn.conformer import ConformerEncoder
from asrkit.nn.cuda import block as fused_block
from asrkit.nn.cuda import subsampling as fused_subsampling
from asrkit.nn.model import SpeechModel
from asrkit.training.speed import lstm
from asrkit.training.speed.checkpointing import recomputed
from asrkit.training.speed.graphs import compiled, compiled_block, compiled_embedding
from asrkit.training.speed.self_test import Call, SelfTest, blocks_of, plain_forward

FUSED_SUBSAMPLING, FUSED_BLOCKS = "the subsampling kernels", "the Conformer block's kernels"
COMPILE, LSTM_BY_LAYERS = "torch.compile", "the LSTM by layers"


@dataclass(frozen=True)
class SpeedConfig:
    compile: bool = False
    activation_checkpointing: bool = False
    kernels: bool | Literal["auto"] = "auto"


def speed_up(
    model: SpeechModel, config: SpeedConfig, dtype: torch.dtype, batch_duration: float
) -> list[str]:
    """Name the paths that pass their self-tests, and make `model` take them in training.

    Args:
        model: On its device.
        config: The `speed` keys.
        dtype: Autocast's.
        batch_duration: The seconds in a batch, at about which size the kernels are timed.
    """
    encoder: Any = model.encoder
    has_gpu, test = model.device.type in LAUNCHERS, SelfTest(model, dtype, batch_duration)
    if config.kernels is True and not (has_gpu and isinstance(encoder, ConformerEncoder)):
        raise UserError("speed.kernels=true needs an NVIDIA GPU and asrkit's own encoder.")
    remove_routes(model)  # a Trainer of the user's own may fit twice
    names: list[str] = []
    # `auto` chooses by the clock, and so could differ between runs that must give the same bytes.
    is_auto = config.kernels == "auto" and not torch.are_deterministic_algorithms_enabled()
    required_by = "speed.kernels=true" if config.kernels is True else None

    def takes(name: str, self_test: Callable[..., None]) -> bool:
        is_wanted = has_gpu and (is_auto or config.kernels is True)
        if is_wanted and passes(name, partial(self_test, timed=is_auto), required_by=required_by):
            names.append(name)
        return name in names

    for part in lstm.lstms_with_dropout(model):
        if takes(LSTM_BY_LAYERS, partial(lstm.self_test, part)):
            route(part, partial(on_device, model.device, lstm.by_layers))
    if not any(parameter.requires_grad for parameter in encoder.parameters()):
        return names  # the encoder runs as in inference

    blocks, is_own = blocks_of(encoder), isinstance(encoder, ConformerEncoder)
    fused = partial(on_device, model.device, fused_subsampling.fused_forward)
    can_fuse = is_own and fused_subsampling.can_fuse(encoder.subsample)
    if can_fuse and takes(FUSED_SUBSAMPLING, partial(test.subsampling, fused)):
        route(encoder.subsample, fused)

    call: Call = plain_forward
    fused = partial(on_device, model.device, fused_block.fused_forward)
    can_fuse = is_own and all(map(fused_block.can_fuse, blocks))
    if config.compile and (block_graph := compile_encoder(encoder, test)):
        call = block_graph
        names.append(COMPILE)
    elif can_fuse and takes(FUSED_BLOCKS, partial(test.blocks, fused)):
        call = fused
    if config.activation_checkpointing:
        call = partial(recomputed, call)
        names.append("activation checkpointing")
    for block in blocks if call is not plain_forward else ():
        route(block, call)
    return names


def on_device(
    device: torch.device, fast: Call, part: nn.Module, /, *inputs: Any, **keywords: Any
) -> Any:
    """`fast`, unless `part` has left `device`, or has a hook inside that `fast` would skip."""
    modules = [*part.modules()][1:]
    is_hooked = any(x._forward_hooks or x._forward_pre_hooks or x._backward_hooks for x in modules)
    is_plain = is_hooked or next(part.parameters()).device != device
    return (plain_forward if is_plain else fast)(part, *inputs, **keywords)


def route(part: nn.Module, call: Call, method: str = "forward") -> None:
    setattr(part, method, partial(_in_training, call, method, part))


def remove_routes(model: nn.Module) -> None:
    for part in model.modules():
        for method in ("forward", "_embed"):
            if getattr(vars(part).get(method), "func", None) is _in_training:
                delattr(part, method)


def _in_training(call: Call, method: str, part: nn.Module, /, *inputs: Any, **keywords: Any) -> Any:
    is_training = part.training and torch.is_grad_enabled()
    return (call if is_training else getattr(type(part), method))(part, *inputs, **keywords)


def compile_encoder(encoder: nn.Module, test: SelfTest) -> Call | None:
    """Compile all that precedes the blocks, and return the call by which they share one graph."""
    if not isinstance(encoder, ConformerEncoder):
        call = compiled(plain_forward)
        return call if passes(COMPILE, partial(test.whole, call)) else None
    embed, block = compiled_embedding(), compiled_block()
    if not passes(COMPILE, partial(test.compiled, embed, block)):
        return None
    route(encoder, embed, "_embed")
    return block
