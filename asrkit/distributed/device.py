"""The device and the precision that a command runs on."""

from typing import Literal

import torch

from asrkit.distributed.environment import Devices, World
from asrkit.errors import UserError, first_line

Accelerator = Literal["auto", "cpu", "gpu", "cuda", "mps"]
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


def device_of_rank(accelerator: Accelerator, devices: Devices, world: World) -> torch.device:
    """The device that `trainer.accelerator` and `trainer.devices` give this process."""
    device = find_device(accelerator)
    if device.type != "cuda":
        if isinstance(devices, list) or (device.type != "cpu" and world.size > 1):
            raise UserError(
                f"trainer.devices cannot be {devices} on the {device.type} device. A list numbers "
                "NVIDIA GPUs, and several ranks need those or trainer.accelerator=cpu."
            )
        return device
    visible = torch.cuda.device_count()
    number = devices[world.local_rank] if isinstance(devices, list) else world.local_rank
    if world.launcher == "srun" and visible == 1:  # --gpus-per-task shows each task only its own
        number = 0
    if number >= visible:
        raise UserError(
            f"Rank {world.rank} needs GPU {number}, and its node shows {visible}, counted from 0. "
            "Ask for more GPUs, or for fewer ranks (trainer.devices). See `asrkit doctor`."
        )
    torch.cuda.set_device(number)
    return torch.device("cuda", number)
