"""`bf16-true` and `int8`: the large linear layers are converted once, in place."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from asrkit.data.audio.loading import prepare_samples
from asrkit.data.public.demo import calibration_speech
from asrkit.distributed.device import Precision, autocast_type
from asrkit.errors import UserError
from asrkit.heads import heads_of
from asrkit.nn.conformer import ConformerEncoder
from asrkit.nn.cpu.int8 import Int8Linear, has_int8
from asrkit.nn.cpu.products import Bfloat16Linear, has_bfloat16
from asrkit.nn.dispatch import is_plain_linear
from asrkit.nn.model import SpeechModel
from asrkit.types import Padded

InferencePrecision = Literal[Precision, "bf16-true", "int8"]
CALIBRATION_SECONDS = 6


def dtypes_of(precision: InferencePrecision, device: torch.device) -> tuple[torch.dtype, ...]:
    """The dtype for autocast, and the dtype of the weights."""
    if precision == "int8":
        if device.type != "cpu":
            raise UserError(
                "trainer.precision=int8 runs only on the CPU. On a GPU choose bf16-true, or pass "
                "trainer.accelerator=cpu."
            )
        return torch.float32, torch.int8
    if precision == "bf16-true":  # on the CPU, each layer casts its own input
        return torch.float32 if device.type == "cpu" else torch.bfloat16, torch.bfloat16
    return autocast_type(precision, device), torch.float32


@torch.no_grad()
def convert_weights(model: SpeechModel, dtype: torch.dtype, device: torch.device) -> None:
    """Call this before moving the model, so that `device` never holds the float32 weights."""
    if dtype == torch.float32:
        return
    if not isinstance(model.encoder, ConformerEncoder):
        raise UserError(
            "bf16-true and int8 convert only asrkit's own encoder, and this model's is "
            f"{type(model.encoder).__name__}. Set trainer.precision to 32 or bf16-mixed."
        )
    if dtype == torch.int8 and model.precomputed:
        raise UserError(
            "int8 is calibrated on audio, and this model takes stored features. Set "
            "trainer.precision to 32 or bf16-true."
        )
    blocks = model.encoder.blocks
    names = [name for name, part in blocks.named_modules() if is_plain_linear(part)]
    if device.type != "cpu":
        for name in names:
            blocks.get_submodule(name).to(device, dtype)
        return
    if dtype == torch.int8:
        quantize(model, blocks, names)
        if has_int8():
            for head in heads_of(model).values():
                head.quantize()
    else:
        for name in names:
            layer: Any = blocks.get_submodule(name)
            blocks.set_submodule(name, Bfloat16Linear(layer, packed=has_bfloat16()))


def quantize(model: SpeechModel, blocks: nn.Module, names: list[str]) -> None:
    """Calibrate on the demo's speech, since a layer's outlier channels are alike for any speech.

    Each layer is replaced as soon as it has run, so that its input and weights are freed.
    """

    def replace(name: str, layer: nn.Linear, inputs: tuple[Tensor], _: Tensor) -> None:
        frames = inputs[0].flatten(0, -2)
        blocks.set_submodule(name, Int8Linear(layer.weight, layer.bias, frames, packed=has_int8()))

    for name in names:
        blocks.get_submodule(name).register_forward_hook(partial(replace, name))
    samples, rate = calibration_speech(CALIBRATION_SECONDS)
    audio = torch.from_numpy(prepare_samples(samples, rate, model.sample_rate))
    model.eval().encoder(model.features(Padded.stack([audio])))
