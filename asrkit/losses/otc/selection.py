"""Select a back end."""

import torch

from asrkit.losses.otc.backend import Backend
from asrkit.losses.otc.pytorch import TorchBackend


def select_backend(device: torch.device, name: str = "auto") -> Backend:
    if name == "torch" or device.type != "cpu":
        return TorchBackend()
    from asrkit.losses.otc.cpu import NumbaBackend

    return NumbaBackend()
