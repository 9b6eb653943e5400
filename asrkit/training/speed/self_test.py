"""Run a part of the encoder on a fast path and on the plain one, with its own sizes and weights."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from asrkit.kernels.dropout import Dropout as Mask
from asrkit.kernels.selection import TOLERANCE, Results, compare, race
from asrkit.kernels.tf32 import allow_tf32
from asrkit.nn.dispatch import Dropout
from asrkit.nn.model import SpeechModel
from asrkit.training.speed.checkpointing import keeping_buffers
from asrkit.types import Padded

Call = Callable[..., Any]  # takes a module, and then its inputs
UTTERANCE_SECONDS, FEWEST_UTTERANCES = 10, 3
MOST_SECONDS = 400  # enough to keep a GPU busy
BYTES_A_SECOND = 40e6  # a few times what the plain subsampler takes
# Times the plain path's own error. In a pretrained model a few channels decide that of 16 bits.
ROUNDING, COMPILED_ROUNDING = 10, 4
RELU_TOLERANCE = 1e-2  # rounding puts a few of a ReLU's inputs on its other side
GRADIENT_SCALE = 2**-6  # so that sums over a batch fit fp16


def plain_forward(part: nn.Module, /, *inputs: Any, **keywords: Any) -> Any:
    return type(part).forward(part, *inputs, **keywords)


def blocks_of(encoder: nn.Module) -> list[nn.Module]:
    """An encoder without a list of `blocks` counts as one block."""
    blocks = getattr(encoder, "blocks", None)
    return [*blocks] if isinstance(blocks, nn.ModuleList) else [encoder]


@contextmanager
def seeded(device: torch.device, seed: int = 0) -> Iterator[None]:
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


class KernelsDropout(Dropout):
    """The plain form of the kernels' dropout. It draws the same seeds, and so the same masks."""

    def forward(self, x: Tensor) -> Tensor:
        mask = Mask.draw(self.p if self.training else 0)
        rows = torch.arange(x.numel() // x.shape[-1], dtype=torch.int32, device=x.device)
        return x * mask.mask(rows, 0, x.shape[-1]).view_as(x) * mask.gain


@dataclass(frozen=True)
class SelfTest:
    """Each method raises if the path fails. None changes the model or a random state."""

    model: SpeechModel
    dtype: torch.dtype
    batch_duration: float

    @property
    def device(self) -> torch.device:
        return self.model.device

    def subsampling(self, fast: Call, *, timed: bool) -> None:
        inputs = (self.features(),)
        self.kernels(fast, self.encoder.subsample, inputs, timed=timed, tolerance=RELU_TOLERANCE)

    def blocks(self, fast: Call, *, timed: bool) -> None:
        """The last of each kind, since LoRA or a user may have changed some."""
        for block in {repr(x): x for x in self.encoder.blocks}.values():
            self.kernels(fast, block, self.block_inputs(), timed=timed, tolerance=TOLERANCE)

    def compiled(self, embed: Call, block: Call) -> None:
        self.graph(embed, type(self.encoder)._embed, self.encoder, self.features())
        self.graph(block, plain_forward, self.encoder.blocks[-1], *self.block_inputs())

    def whole(self, call: Call) -> None:
        """For an encoder of the user's own, whose blocks take inputs that only it knows."""

        def through_blocks(encoder: nn.Module, features: Padded) -> Any:
            with ExitStack() as stack:
                for block in blocks_of(encoder):
                    block.forward = partial(call, block)
                    stack.callback(delattr, block, "forward")
                return encoder(features)

        self.graph(through_blocks, plain_forward, self.encoder, self.features())

    def kernels(
        self, fast: Call, part: nn.Module, inputs: Any, *, timed: bool, tolerance: float
    ) -> None:
        part = copy.deepcopy(part).requires_grad_()  # since what is frozen may thaw
        masked = copy.deepcopy(part)
        for name, module in [*masked.named_modules()]:
            if isinstance(module, Dropout):
                masked.set_submodule(name, KernelsDropout(module.p))
        for is_training in (False, True):  # a frozen batch norm runs as in inference
            part.train(is_training), masked.train(is_training)
            with allow_tf32(False):
                exact = self.results(plain_forward, masked, inputs, torch.float32)
                compare(self.results(fast, part, inputs, torch.float32), exact, tolerance=tolerance)
                if self.dtype != torch.float32:
                    plain = self.results(plain_forward, masked, inputs, self.dtype)
                    ours = self.results(fast, part, inputs, self.dtype)
                    compare(ours, exact, plain, ROUNDING, tolerance)
        if timed:
            with seeded(self.device):
                run = partial(self.both_passes, part=part, inputs=inputs, dtype=self.dtype)
                race(partial(run, fast), partial(run, plain_forward), self.device)

    def graph(self, fast: Call, plain: Call, part: nn.Module, *inputs: Any) -> None:
        """Without dropout, whose masks a compiler draws differently. The graph is training's."""
        dropouts = [x for x in self.encoder.modules() if isinstance(x, Dropout)]
        for dropout in dropouts:
            dropout.strength = torch.zeros((), device=self.device)

        def results(call: Call, dtype: torch.dtype, seed: int) -> Results:
            output, *others = self.results(call, part, inputs, dtype, seed).values()
            gradient = torch.cat([x.flatten() for x in others]) if others else output
            return {"the output": output, "the gradient": gradient}

        with ExitStack() as stack:
            for dropout in dropouts:
                stack.callback(dropout.strength.fill_, 1)  # type: ignore[union-attr]
            ours = results(fast, self.dtype, 0)
            for dropout in dropouts:
                stack.callback(setattr, dropout, "p", dropout.p)
                dropout.p = 0.0
            # Another seed allows for any other dropout, in an encoder of the user's own.
            eager, exact = results(plain, self.dtype, 0), results(plain, torch.float32, 1)
        compare(ours, exact, eager, COMPILED_ROUNDING, RELU_TOLERANCE)

    def results(
        self, call: Call, part: nn.Module, inputs: Any, dtype: torch.dtype, seed: int = 0
    ) -> Results:
        with seeded(self.device, seed), keeping_buffers(part):
            results = self.both_passes(call, part, inputs, dtype)
            return {**results, **{name: x.clone() for name, x in part.named_buffers()}}

    def both_passes(self, call: Call, part: nn.Module, inputs: Any, dtype: torch.dtype) -> Results:
        with torch.autocast(self.device.type, dtype, dtype != torch.float32):
            output = call(part, *inputs)
        is_padded = isinstance(output, Padded)
        values, valid = (output.values, output.mask()) if is_padded else (output, inputs[1].valid)
        leaves = {f"the gradient of {name}": x for name, x in part.named_parameters()}
        leaves["the input's gradient"] = inputs[0]
        leaves = {name: x for name, x in leaves.items() if getattr(x, "requires_grad", False)}
        results = {"the output": values.detach() * valid[..., None]}
        if not values.requires_grad:
            return results
        generator = torch.Generator(self.device).manual_seed(0)
        grad = torch.randn(values.shape, generator=generator, device=self.device)
        grad *= valid[..., None] * GRADIENT_SCALE
        gradients = torch.autograd.grad(values, [*leaves.values()], grad, materialize_grads=True)
        return results | dict(zip(leaves, gradients, strict=True))

    @property
    def encoder(self) -> Any:
        return self.model.encoder

    def features(self) -> Padded:
        """A batch of unequal lengths, whose odd size reaches each loop's remainder."""
        seconds, features = min(self.batch_duration, MOST_SECONDS), self.model.features
        if self.device.type == "cuda":
            seconds = min(seconds, torch.cuda.mem_get_info(self.device)[0] / BYTES_A_SECOND)
        count = max(FEWEST_UTTERANCES, round(seconds / UTTERANCE_SECONDS))
        frames = math.ceil(seconds / count * features.sample_rate / features.hop)
        frames = max(frames, 8 * self.encoder.subsampling) | 1
        lengths = torch.linspace(frames, frames // 2, count).long()
        with seeded(self.device):
            values = torch.randn(count, frames, features.output_dim, device=self.device)
        return Padded(values * Padded(values, lengths).mask()[..., None], lengths)

    def block_inputs(self) -> tuple[Tensor, Any]:
        lengths = self.encoder.subsample.output_lengths(self.features().lengths)
        with seeded(self.device):
            x = torch.randn(len(lengths), int(lengths[0]), self.model.width, device=self.device)
            return x.requires_grad_(), self.encoder.describe(Padded(x, lengths).mask())
