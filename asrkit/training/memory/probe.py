"""Try batches before training does, and find the size that fits in memory."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from asrkit.data.sampling.epochs import Epochs
from asrkit.data.sampling.plan import Plan
from asrkit.errors import UserError
from asrkit.memory import free_memory, is_out_of_memory
from asrkit.nn.features import SpecAugment
from asrkit.nn.model import SpeechModel
from asrkit.training.finetune.freezing import set_modes
from asrkit.training.objective import Objective
from asrkit.training.speed.checkpointing import keeping_buffers
from asrkit.types import Batch, Padded

HEADROOM = 0.85  # batches of changing shapes leave holes in a GPU's memory
FRACTION_OF_FREE_MEMORY = 0.5  # for a CPU's activations, since running out there ends the process
# That a step adds to a probe: the optimiser's two, and DDP's. Muon keeps one, and DDP's holds the
# gradients by then, which leaves two for Muon's stacks.
COPIES_OF_THE_WEIGHTS = 3
BISECTIONS = 3


class Shape(NamedTuple):
    utterances: int
    seconds: float
    tokens: int

    @classmethod
    def of(cls, batch: Batch, sample_rate: float) -> Self:
        samples, tokens = batch.audio.values.shape[1], batch.tokens.values.shape[1]
        return cls(len(batch), samples / sample_rate, tokens)

    def __str__(self) -> str:
        return f"{self.utterances} x {self.seconds:.1f} s with up to {self.tokens} tokens"


def costliest(plan: Plan, epochs: Epochs, epoch: int) -> list[Shape]:
    """For the encoder, whose cost grows faster than a batch's length, and for the lattice."""
    augmented, is_used = epochs.augmented(epoch), plan.sizes > 0
    if not is_used.any():
        return []
    counts, starts = plan.sizes[is_used], plan.bounds[:-1][is_used]
    amounts = augmented.durations, augmented.with_partners(epochs.tokens)
    seconds, tokens = (np.maximum.reduceat(x[plan.rows], starts) for x in amounts)
    costs = counts * seconds * (60 + seconds), counts * seconds * (1 + tokens)
    worst = sorted({int(cost.argmax()) for cost in costs})
    return [Shape(int(counts[n]), float(seconds[n]), math.ceil(tokens[n])) for n in worst]


@dataclass(frozen=True)
class MemoryProbe:
    """Passes over made-up batches. They change nothing, and make no collective call."""

    model: SpeechModel
    objective: Objective
    optimizer: torch.optim.Optimizer
    precision: torch.dtype
    ranks_on_node: int

    def refuse_too_large_a_model(self) -> None:
        """On a CPU, the first backward pass would get the process killed."""
        trained = sum(x.nbytes for x in self.model.parameters() if x.requires_grad)
        needed = trained * (1 if self.optimizer.state else 2) * self.ranks_on_node
        if self.model.device.type == "cpu" and needed > (free := free_memory()):
            raise UserError(
                f"The model is too large to train in memory: its gradients and optimiser state "
                f"take at least {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free. Make it "
                "smaller, freeze some of it, or ask for more memory."
            )

    def fits(self, shape: Shape) -> bool:
        try:
            with (
                keeping_buffers(self.model),
                at_its_costliest(self.model),
                unstretched(self.model) as stretch,
            ):
                self.run(shape._replace(seconds=shape.seconds * stretch))
            return True
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        gc.collect()
        return False

    def run(self, shape: Shape) -> None:
        model, device = self.model, self.model.device
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        numbers = COPIES_OF_THE_WEIGHTS * sum(parameter.numel() for parameter in trained)
        states = (x for state in self.optimizer.state.values() for x in state.values())
        numbers -= sum(
            x.numel() for x in states if isinstance(x, Tensor)
        )  # which are there already
        held = torch.empty(max(0, numbers), device=device)
        frame = (model.precomputed.width,) if model.precomputed else ()
        with torch.autocast(device.type, self.precision, self.precision != torch.float32):
            batch = made_up(shape, model.sample_rate, frame).to(device)
            loss = self.objective(batch, 1).total
        torch.autograd.grad(loss, trained, allow_unused=True)
        del held

    def has_room_for(self, shape: Shape) -> bool:
        """On the CPU, by the sum of what one utterance keeps for the backward pass."""
        if self.model.device.type != "cpu":
            return self.fits(shape)
        weights = {parameter.untyped_storage().data_ptr() for parameter in self.model.parameters()}
        sizes: dict[int, int] = {}

        def count(tensor: Tensor) -> Tensor:
            if tensor.untyped_storage().data_ptr() not in weights:
                sizes[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            fits_alone = self.fits(shape._replace(utterances=1))
        room = FRACTION_OF_FREE_MEMORY * free_memory() / self.ranks_on_node
        return fits_alone and shape.utterances * sum(sizes.values()) <= room and self.fits(shape)

    def largest(self, longest: Shape, limit: float) -> float | None:
        """The batch_duration, up to `limit`, with room for batches of the `longest` utterance."""
        low, high = 0, max(1, int(limit / HEADROOM / longest.seconds) + 1)

        def has_room(count: int) -> bool:
            return self.has_room_for(longest._replace(utterances=count))

        while low < high and has_room(count := min(high, max(1, 2 * low))):
            low = count
        high = min(high, 2 * low)
        for _ in range(BISECTIONS):
            if (middle := (low + high) // 2) > low:
                low, high = (middle, high) if has_room(middle) else (low, middle)
        return max(1, int(min(limit, HEADROOM * low * longest.seconds))) if low else None

    def out_of_memory(self, shape: Shape, longest: Shape, batch_duration: float) -> UserError:
        self.model.zero_grad()
        gc.collect()
        if fitting := self.largest(longest, HEADROOM * batch_duration):
            remedy = f"data.batch_duration={fitting:g} would fit, and auto finds the largest"
        else:
            remedy = f"Even one of {longest.seconds:.1f} s does not fit, so lower data.max_duration"
        return UserError(
            f"Out of memory on {self.model.device} with a batch of {shape}. {remedy}. "
            "speed.activation_checkpointing=true saves memory too."
        )


@contextmanager
def at_its_costliest(model: SpeechModel) -> Iterator[None]:
    """In training mode, even after a validation, and with no block skipped."""
    set_modes(model.train())
    probabilities = getattr(model.encoder, "drop_rates", [])
    before, probabilities[:] = [*probabilities], [1e-30 * p for p in probabilities]
    try:
        yield
    finally:
        probabilities[:] = before


@contextmanager
def unstretched(model: SpeechModel) -> Iterator[float]:
    """Yield the most by which training lengthens a batch, and meanwhile draw no such factor."""
    if not isinstance(augment := model.augment, SpecAugment):
        yield 1.0
        return
    stretch, augment.time_stretch = augment.time_stretch, 0.0
    try:
        yield 1 + stretch
    finally:
        augment.time_stretch = stretch


def made_up(shape: Shape, sample_rate: float, frame: tuple[int, ...] = ()) -> Batch:
    """`frame` is the shape of one step of the input, which for audio is a number."""
    count, samples = shape.utterances, round(shape.seconds * sample_rate)
    noise = torch.randn(samples, *frame, generator=torch.Generator().manual_seed(0)) / 10
    audio = Padded(torch.stack([noise] * count), torch.full((count,), samples))
    ids = torch.arange(shape.tokens).repeat(count, 1) % 2
    names = [""] * count
    return Batch(audio, Padded(ids, torch.full((count,), shape.tokens)), names, names, [0] * count)
