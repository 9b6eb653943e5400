"""The device and the precision that a command runs on."""

import logging
from functools import cache
from typing import Literal

import torch

from asrkit.distributed.cuda_builds import (
    cuda_is_available,
    current_gpu,
    missing_kernels,
    unseen_gpu,
)
from asrkit.distributed.environment import Devices, World
from asrkit.errors import UserError, first_line

log = logging.getLogger(__name__)

ON_THE_CPU = 'trainer.accelerator=cpu (device="cpu" in asrkit.load)'

Accelerator = Literal["auto", "cpu", "gpu", "cuda", "mps"]
Precision = Literal["auto", 32, "32", "32-true", "bf16", "bf16-mixed", 16, "16", "fp16", "16-mixed"]
PRECISION_NAMES = {torch.float32: "32", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}


def autocast_type(precision: Precision, device: torch.device) -> torch.dtype:
    if precision == "auto" and device.type == "cuda":
        with torch.cuda.device(device):
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    if precision == "auto" or str(precision).startswith("32"):
        return torch.float32
    return torch.bfloat16 if str(precision).startswith("bf16") else torch.float16


def find_device(name: str | torch.device = "auto") -> torch.device:
    """The device called `name`. "auto" is a GPU where there is one, and "gpu" insists on one."""
    device = named_device(name, warns=True)
    if device.type == "cuda":
        refuse_if_unsupported(current_gpu() if device.index is None else device.index)
    return device


def named_device(name: str | torch.device, *, warns: bool) -> torch.device:
    present = {"cuda": cuda_is_available(), "mps": torch.backends.mps.is_available()}
    gpus = [kind for kind, available in present.items() if available]
    if name == "auto":
        name = gpus[0] if gpus else "cpu"
        if warns and not gpus:
            warn_of_unseen_gpu()
    elif name == "gpu":
        name = gpus[0] if gpus else "cuda"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(
            f"{name!r} is not a device ({first_line(error)}). Try cpu or cuda."
        ) from error
    if device.type != "cpu" and not present.get(device.type):
        if device.type == "cuda" and (fault := unseen_gpu()):
            raise UserError(f"{fault.cause}. {fault.remedy} Or run on the CPU: {ON_THE_CPU}.")
        raise UserError(
            f"torch {torch.__version__} finds no {device.type} device here. "
            "Run `asrkit doctor` to see why, or choose cpu."
        )
    return device


@cache  # once in a process, which may run several commands
def warn_of_unseen_gpu() -> None:
    if fault := unseen_gpu():
        log.warning(
            f"This runs on the CPU. {fault.cause}. {fault.remedy} Or choose the CPU: {ON_THE_CPU}."
        )


def refuse_if_unsupported(index: int) -> None:
    if index >= (visible := torch.cuda.device_count()):
        raise UserError(f"There is no cuda:{index}: torch sees {visible} GPU(s), counted from 0.")
    if fault := missing_kernels(index):
        raise UserError(f"{fault.cause}. {fault.remedy} Or run on the CPU: {ON_THE_CPU}.")


def device_of_rank(accelerator: Accelerator, devices: Devices, world: World) -> torch.device:
    """The device that `trainer.accelerator` and `trainer.devices` give this process."""
    device = named_device(accelerator, warns=world.local_rank == 0)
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
    refuse_if_unsupported(number)
    torch.cuda.set_device(number)
    return torch.device("cuda", number)
