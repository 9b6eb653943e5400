"""`bf16-true` and `int8`: the encoder's linear layers are converted once, in place."""

from importlib import resources
from typing import Literal

import soundfile
import torch
from torch import Tensor, nn

from asrkit.data.audio import prepare_samples
from asrkit.errors import UserError
from asrkit.inference.hardware import Precision, autocast_type
from asrkit.nn.conformer import ConformerEncoder
from asrkit.nn.cpu.int8 import Int8Linear, has_int8
from asrkit.nn.cpu.products import Bfloat16Linear, has_bfloat16
from asrkit.nn.model import SpeechModel
from asrkit.types import Padded

InferencePrecision = Literal[Precision, "bf16-true", "int8"]
CALIBRATION_SECONDS = 6


def number_types(precision: InferencePrecision, device: torch.device) -> tuple[torch.dtype, ...]:
    """The type for autocast, and that of the weights."""
    if precision == "int8":
        if device.type != "cpu":
            raise UserError(
                "trainer.precision=int8 runs only on the CPU. On a GPU choose bf16-true, or pass "
                "trainer.accelerator=cpu."
            )
        return torch.float32, torch.int8
    if precision == "bf16-true":  # on the CPU, each layer casts its own input
        return torch.float32 if device.type == "cpu" else torch.bfloat16, torch.bfloat16
    return autocast_type(precision), torch.float32


@torch.no_grad()
def convert_weights(model: SpeechModel, dtype: torch.dtype, device: torch.device) -> None:
    """Before the model moves to `device`, which then never holds the float32 weights."""
    if dtype == torch.float32:
        return
    if not isinstance(model.encoder, ConformerEncoder):
        raise UserError(
            "bf16-true and int8 convert only asrkit's own encoder, and this model's is "
            f"{type(model.encoder).__name__}. Set trainer.precision to 32 or bf16-mixed."
        )
    blocks = model.encoder.blocks
    names = [name for name, part in blocks.named_modules() if type(part) is nn.Linear]
    inputs = calibration_inputs(model, names) if dtype == torch.int8 else {}
    for name in names:
        layer = blocks.get_submodule(name)
        assert isinstance(layer, nn.Linear)
        if dtype == torch.int8:
            blocks.set_submodule(name, Int8Linear(layer, inputs.pop(name), packed=has_int8()))
        elif device.type == "cpu":
            blocks.set_submodule(name, Bfloat16Linear(layer, packed=has_bfloat16()))
        else:
            layer.to(device, dtype)
    if device.type == "cpu":  # the few that are left would keep all of a mapped file in memory
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.clone()


def calibration_inputs(model: SpeechModel, names: list[str]) -> dict[str, Tensor]:
    """What each layer meets in the demo's speech. Large channels are alike for any speech."""
    with (resources.files("asrkit") / "demo_corpus/dev.opus").open("rb") as file:
        samples, rate = soundfile.read(file, CALIBRATION_SECONDS * 16000, dtype="float32")
    audio = torch.from_numpy(prepare_samples(samples[:, None], rate, model.sample_rate))
    inputs: dict[str, Tensor] = {}
    layers = {model.encoder.get_submodule(f"blocks.{name}"): name for name in names}

    def record(layer: nn.Module, arguments: tuple[Tensor]) -> None:
        inputs[layers[layer]] = arguments[0].flatten(0, -2)

    hooks = [layer.register_forward_pre_hook(record) for layer in layers]
    model.eval().encoder(model.features(Padded.stack([audio])))
    for hook in hooks:
        hook.remove()
    return inputs
