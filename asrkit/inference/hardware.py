"""The device and the number format that a command runs on."""

from typing import Literal

import torch

from asrkit.errors import UserError, first_line
from asrkit.settings import CountOrZero

Accelerator = Literal["auto", "cpu", "gpu", "cuda", "mps"]
Devices = int | Literal["auto"] | list[CountOrZero]
Precision = Literal[32, "32", "32-true", "bf16", "bf16-mixed", 16, "16", "fp16", "16-mixed"]


def autocast_type(precision: Precision) -> torch.dtype:
    if str(precision).startswith("32"):
        return torch.float32
    return torch.bfloat16 if str(precision).startswith("bf16") else torch.float16


def find_device(name: str | torch.device = "auto") -> torch.device:
    """The device called `name`. "auto" is a GPU where there is one, and "gpu" insists on one."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    gpus = [kind for kind, available in present.items() if available]
    if name == "auto":
        name = gpus[0] if gpus else "cpu"
    elif name == "gpu":
        name = gpus[0] if gpus else "cuda"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(
            f"{name!r} is not a device ({first_line(error)}). Try cpu or cuda."
        ) from error
    if device.type != "cpu" and not present.get(device.type):
        raise UserError(
            f"torch {torch.__version__} finds no {device.type} device here. "
            "Run `asrkit doctor` to see why, or choose cpu."
        )
    return device


def one_device(accelerator: Accelerator, devices: Devices) -> torch.device:
    """The device that `trainer.accelerator` and `trainer.devices` name."""
    device = find_device(accelerator)
    if devices in (1, "auto"):
        return device
    if isinstance(devices, list) and len(devices) == 1 and device.type == "cuda":
        if devices[0] < torch.cuda.device_count():
            return torch.device("cuda", devices[0])
        raise UserError(f"trainer.devices: there is no GPU {devices[0]}. See `asrkit doctor`.")
    raise UserError(
        f"trainer.devices cannot be {devices}: this release runs on one device. "
        "Set it to 1, or to [N] for GPU number N."
    )
