"""The check of what a program passes to a module's `forward`."""

from torch import Tensor

from asrkit.settings import check_type
from asrkit.types import Padded


def check_padded(name: str, given: Padded) -> None:
    check_type(name, given, Padded, "an asrkit.nn.Padded(values, lengths)")
    check_type(f"{name}.values", given.values, Tensor, "a tensor")
    check_type(f"{name}.lengths", given.lengths, Tensor, "a tensor of integers")
