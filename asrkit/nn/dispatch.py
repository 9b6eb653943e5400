"""Which form of a layer runs. The plain one is the reference for the others."""

import torch
from torch import Tensor


def is_eager_on_cpu(x: Tensor) -> bool:
    """A compiler does better with the plain form of a layer, and so does a GPU."""
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def is_float32_inference_on_cpu(x: Tensor) -> bool:
    is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_eager_on_cpu(x) and is_float32 and not torch.is_grad_enabled()


def is_compiling_to_train() -> bool:
    return torch.compiler.is_compiling() and not torch.compiler.is_exporting()
