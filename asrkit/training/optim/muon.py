"""Muon (Jordan et al., 2024) for some matrices, and AdamW for every other parameter.

A gradient is mostly a few strong directions. Muon steps equally far in all of them, so a model
learns the rare ones much sooner. torch's own Muon takes matrices only, one at a time and always
in bfloat16, which most CPUs have to emulate.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

Group = dict[str, Any]

# Of x, x^3 and x^5. Applied so many times, it sends every number from 0.01 to 1 to about 1.
POLYNOMIAL = 3.4445, -4.7750, 2.0315
ITERATIONS = 4
ADAMW_STEP_SIZE = 0.2  # its usual root mean square, so that one lr and weight_decay serve both
NUMBERS_AT_ONCE = 2**22  # in a stack of matrices, which bounds the memory that a step adds


class Muon(Optimizer):
    """`defaults` are AdamW's. The first of `betas` is the momentum of the `matrices` too."""

    found_inf: Tensor | None = None  # as for a fused optimiser: 1 skips the step, with no wait

    def __init__(self, groups: list[Group], defaults: Group, matrices: Iterable[Tensor]) -> None:
        super().__init__(groups, defaults)
        self.matrices = set(matrices)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"matrices": self.matrices}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                trained = [x for x in group["params"] if x.grad is not None]
                self.adamw_step([x for x in trained if x not in self.matrices], group)
                for alike in stackable([x for x in trained if x in self.matrices]):
                    self.orthogonal_step(alike, group)
        return loss

    def orthogonal_step(self, matrices: list[Any], group: Group) -> None:
        gradients, momenta = torch.stack([x.grad for x in matrices]), self.kept(matrices, "mean")
        momentum, lr = group["betas"][0], group["lr"]
        means = torch.stack(momenta)
        if self.found_inf is not None:  # a gradient that equals the mean leaves it as it is
            gradients, lr = gradients.where(self.found_inf == 0, means), lr * (1 - self.found_inf)
        torch._foreach_copy_(momenta, means.lerp_(gradients, 1 - momentum).unbind())
        directions = orthogonalized(gradients.lerp_(means, momentum))  # Nesterov's look ahead
        directions *= lr * ADAMW_STEP_SIZE * math.sqrt(max(directions.shape[1:]))
        torch._foreach_mul_(matrices, 1 - lr * group["weight_decay"])
        torch._foreach_sub_(matrices, directions.unbind())

    def adamw_step(self, parameters: list[Any], group: Group) -> None:
        for parameter in parameters:
            if "step" not in (state := self.state[parameter]):
                state["step"] = torch.zeros((), device=parameter.device if group["fused"] else None)
        adamw(
            parameters,
            [x.grad for x in parameters],
            self.kept(parameters, "mean"),
            self.kept(parameters, "mean_square"),
            [],
            [self.state[x]["step"] for x in parameters],
            found_inf=self.found_inf,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            amsgrad=False,
            maximize=False,
            fused=group["fused"] or None,
            **{key: group[key] for key in ("lr", "weight_decay", "eps")},
        )

    def kept(self, parameters: list[Tensor], name: str) -> list[Tensor]:
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = torch.zeros_like(parameter)
        return [self.state[parameter][name] for parameter in parameters]


def stackable(matrices: list[Tensor]) -> list[list[Tensor]]:
    by_shape = defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.shape].append(matrix)
    counts = {shape: max(1, NUMBERS_AT_ONCE // shape.numel()) for shape in by_shape}
    return [
        alike[start : start + counts[shape]]
        for shape, alike in by_shape.items()
        for start in range(0, len(alike), counts[shape])
    ]


def orthogonalized(matrices: Tensor) -> Tensor:
    """(N, rows, columns) with the same singular vectors, and singular values of about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    linear, cubic, quintic = POLYNOMIAL
    for _ in range(ITERATIONS):
        square = x @ x.mT
        factor = square.baddbmm(square, square, beta=cubic, alpha=quintic)
        factor.diagonal(dim1=1, dim2=2).add_(linear)
        x = factor @ x
    return x.to(matrices.dtype)
