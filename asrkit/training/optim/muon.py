"""Muon (Jordan et al., 2024) for some matrices, and AdamW for every other parameter.

A gradient is mostly a few strong directions. Muon steps equally far in all of them, so a model
learns the rare ones much sooner. torch's own Muon takes matrices only, one at a time and always
in bfloat16, which most CPUs have to emulate.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from asrkit.nn.dispatch import batched_product, takes_onednn

if TYPE_CHECKING:
    from asrkit.distributed.collectives import Ranks

Group = dict[str, Any]

# Of x, x^3 and x^5. Applied so many times, it sends every number from 0.01 to 1 to about 1.
POLYNOMIAL = 3.4445, -4.7750, 2.0315
ITERATIONS = 4
ADAMW_STEP_SIZE = 0.2  # its usual root mean square, so that one lr and weight_decay serve both
# In a stack of matrices. A step adds the memory of up to five stacks.
NUMBERS_AT_ONCE = 2**22
NUMBERS_AT_ONCE_ON_A_GPU = 2**26  # enough to outweigh the launches


class Muon(Optimizer):
    """`defaults` are AdamW's. The first of `betas` is the momentum of the `matrices` too."""

    found_inf: Tensor | None = None  # as for a fused optimiser: 1 skips the step, with no wait
    # Those that share the Newton-Schulz iterations. Each keeps the whole state, so any can save it.
    ranks: "Ranks | None" = None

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
                for alike in stackable([x for x in trained if x in self.matrices], self.ranks):
                    self.orthogonal_step(alike, group)
        return loss

    def orthogonal_step(self, matrices: list[Any], group: Group) -> None:
        gradients, means = [x.grad for x in matrices], self.kept(matrices, "mean")
        momentum, lr = group["betas"][0], group["lr"]
        step_size = lr * ADAMW_STEP_SIZE * math.sqrt(max(matrices[0].shape))
        if self.found_inf is not None:  # a gradient that equals the mean leaves it as it is
            is_finite = self.found_inf == 0
            gradients = [x.where(is_finite, mean) for x, mean in zip(gradients, means, strict=True)]
        torch._foreach_lerp_(means, gradients, 1 - momentum)
        # Nesterov's look ahead
        own = own_stack(gradients, self.ranks).lerp_(own_stack(means, self.ranks), momentum)
        del gradients
        if self.found_inf is not None:
            own, lr = own.mul_(is_finite), lr * (1 - self.found_inf)
        directions = gathered_directions(own, len(matrices), self.ranks).to(own.dtype)
        torch._foreach_mul_(matrices, 1 - lr * group["weight_decay"])
        torch._foreach_sub_(matrices, directions.unbind(), alpha=step_size)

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


def stackable(matrices: list[Tensor], ranks: "Ranks | None") -> list[list[Tensor]]:
    """Lists of one shape. All but a shape's last divide evenly among the ranks."""
    by_shape = defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.shape].append(matrix)
    stacks, world_size = [], len(ranks) if ranks else 1
    for shape, alike in by_shape.items():
        numbers = NUMBERS_AT_ONCE if alike[0].is_cpu else NUMBERS_AT_ONCE_ON_A_GPU
        count = world_size * max(1, numbers // shape.numel() // world_size)
        stacks += [alike[start : start + count] for start in range(0, len(alike), count)]
    return stacks


def own_stack(matrices: list[Tensor], ranks: "Ranks | None") -> Tensor:
    """This rank's shard. An all-gather needs equal ones, so the last matrix pads them."""
    if ranks:
        count = math.ceil(len(matrices) / len(ranks))
        matrices = (matrices[ranks.world.rank * count :] + matrices[-1:] * count)[:count]
    return torch.stack(matrices)


def gathered_directions(own: Tensor, count: int, ranks: "Ranks | None") -> Tensor:
    """Of all `count` matrices, from this rank's shard of them."""
    directions = orthogonalized(own)
    return ranks.all_gather(directions)[:count] if ranks else directions


def orthogonalized(matrices: Tensor) -> Tensor:
    """(N, rows, columns) with the same singular vectors, and singular values of about 1.

    It is in bfloat16 on a GPU that has that type.
    """
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    linear, cubic, quintic = POLYNOMIAL
    # A transposed result would need a copy to be gathered, and a kernel a matrix to be applied.
    is_tall = x.shape[1] > x.shape[2]
    for _ in range(ITERATIONS):
        square = batched_product(x.mT, x) if is_tall else batched_product(x, x.mT)
        if takes_onednn(square, square[0]):
            factor = batched_product(square, square).mul_(quintic).add_(square, alpha=cubic)
        else:  # in one kernel, which rounds to bfloat16 only once
            factor = square.baddbmm(square, square, beta=cubic, alpha=quintic)
        factor.diagonal(dim1=1, dim2=2).add_(linear)
        x = batched_product(x, factor) if is_tall else batched_product(factor, x)
    return x
