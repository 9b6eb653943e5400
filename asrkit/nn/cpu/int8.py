"""A linear layer that multiplies in int8."""

import logging
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from asrkit.errors import first_line
from asrkit.nn.cpu.products import TYPICAL_ROWS

log = logging.getLogger(__name__)

MIN_SCALE = 1e-20
CHANNEL_GROUP = 64  # the copies made while quantising so many channels stay in the cache
# Input channels whose range is above the quantile are outliers. SMOOTHING is SmoothQuant's alpha.
OUTLIER_QUANTILE, SMOOTHING = 0.75, 0.6
MAX_FUSED_THREADS = 4


class Int8Linear(nn.Module):
    """Float32 in and out, with a scale for each output channel and a dynamic range for each frame.

    With one range for a batch, a frame's result would depend on the frames beside it. A few large
    input channels would take up most of that range, so `calibration` inputs (frames, channels)
    give each channel a mean that moves into the bias, and a scale that moves into the weights, as
    in SmoothQuant (Xiao et al., 2023). Unless `packed`, the same integers multiply in float32.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, calibration: Tensor, *, packed: bool
    ) -> None:
        super().__init__()
        weight, mean = weight.detach(), calibration.mean(0)
        spread = (calibration - mean).abs().amax(0)
        usual = spread.quantile(OUTLIER_QUANTILE)
        excess = (spread / usual).clamp(min=1) if usual > 0 else torch.ones_like(spread)
        self.gain = excess**-SMOOTHING
        self.shift = -mean * self.gain
        self.bias = functional.linear(mean, weight, bias).detach()
        parts = [quantized(part / self.gain) for part in weight.split(CHANNEL_GROUP)]
        self.weight, self.scales, self.sums = map(torch.cat, zip(*parts, strict=True))
        if packed:
            self.weight = pack(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        # The kernels are serial, so they lose to torch's passes where those have many threads.
        is_fused = self.weight.is_mkldnn and torch.get_num_threads() <= MAX_FUSED_THREADS
        y = (self.fused if is_fused else self.plain)(x.flatten(0, -2))
        return y.unflatten(0, x.shape[:-1])

    def plain(self, x: Tensor) -> Tensor:
        rows = torch.addcmul(self.shift, x, self.gain)
        low, high = rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)
        scale = ((high - low) / 255).clamp_(min=MIN_SCALE)
        integers = rows.sub_(low).mul_(1 / scale).add_(0.5).to(torch.uint8)  # the cast rounds down
        y = product(integers, self.weight, self.scales).mul_(scale)
        return y.addcmul_(low, self.sums).add_(self.bias)

    def fused(self, x: Tensor) -> Tensor:
        from asrkit.nn.cpu import int8_kernels as kernels  # numba is slow to import

        integers, ranges = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(len(x), 2).numpy()
        inputs = x.contiguous().numpy(), self.gain.numpy(), self.shift.numpy()
        kernels.quantize(*inputs, MIN_SCALE, integers.numpy(), ranges)
        y = product(integers, self.weight, self.scales)
        kernels.dequantize(y.numpy(), ranges, self.sums.numpy(), self.bias.numpy())
        return y


def quantized(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The int8 weight, and for each row its scale and its dequantised sum.

    Without VNNI a CPU adds neighbouring products in 16 bits, and saturates. Bounding each pair's
    sum prevents that, and is more exact than the usual fix of 7-bit weights.
    """
    pairs = weight[:, ::2] + weight[:, 1::2]
    scales = torch.maximum(weight.abs().amax(1), pairs.abs_().amax(1)).clamp_(min=MIN_SCALE) / 127
    integers = (weight / scales[:, None]).round_()
    return integers.to(torch.int8), scales, integers.sum(1) * scales


def pack(weight: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(weight, [TYPICAL_ROWS, weight.shape[1]])


def product(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    if not weight.is_mkldnn:
        return functional.linear(x.float(), weight.float()).mul_(scales)
    zero_points = torch.zeros(len(scales), dtype=torch.int64)
    return torch.ops.onednn.qlinear_pointwise(
        x, 1.0, 0, weight, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )


@cache
def has_int8() -> bool:
    """Whether oneDNN's product is here, and is exact on inputs that could saturate it."""
    signs = torch.randint(2, (64, 256), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    weight, scales, _ = quantized(signs * torch.tensor([1.0, 0.1, 0.1, 1.0]).repeat(64))
    x = torch.full((32, 256), 255, dtype=torch.uint8)
    try:
        if torch.allclose(product(x, pack(weight), scales), product(x, weight, scales)):
            return True
        cause = "its result is wrong"
    except (AttributeError, RuntimeError) as error:
        cause = first_line(error)
    log.warning(f"torch's int8 product fails on this CPU ({cause}), so int8 saves only memory.")
    return False


def uncalibrated(weight: Tensor, bias: Tensor) -> Int8Linear:
    """For a head's layers, whose inputs no calibration pass reaches."""
    return Int8Linear(weight, bias, torch.zeros_like(weight[:1]), packed=True)
