"""Inputs for the joint and the loss: random, peaked like a trained model's, and a real model's."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asrkit.losses import transducer_loss

SKIPPED_WHEN_PEAKED = 0.9


class Shape(NamedTuple):
    batch: int
    frames: int
    labels: int
    width: int
    classes: int  # with blank


@dataclass(frozen=True)
class Case:
    inputs: list[Tensor]  # encoded, predicted, weight, bias
    integers: list[Tensor]  # targets, frame lengths, target lengths
    options: dict[str, Any] = field(default_factory=dict)

    def losses(self) -> Tensor:
        inputs = [tensor.requires_grad_() for tensor in self.inputs]
        return transducer_loss(*inputs, *self.integers, **self.options)

    def step(self) -> object:
        return torch.autograd.grad(self.losses().sum(), self.inputs)

    @property
    def cells(self) -> int:
        _, frames, labels = self.integers
        return int((frames * (labels + 1)).sum())

    @property
    def gradient_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.inputs)

    def kept_fraction(self) -> float:
        """Of the cells, those that the backward pass visits."""
        losses = self.losses()
        return len(losses.grad_fn.saved_tensors[-1]) / self.cells

    def repeated(self, times: int) -> "Case":
        sides = [torch.cat([side.detach()] * times) for side in self.inputs[:2]]
        integers = [torch.cat([tensor] * times) for tensor in self.integers]
        return Case([*sides, *self.inputs[2:]], integers, self.options)


def random_case(shape: Shape, device: torch.device, dtype: torch.dtype, **options: Any) -> Case:
    """A joint as torch initialises it. About a quarter of the padded lattice is padding."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(shape.width, shape.classes + len(options.get("durations", ())))
    sides = [torch.randn(shape.batch, n, shape.width) for n in (shape.frames, shape.labels + 1)]
    fractions = torch.linspace(1, 0.72, shape.batch)
    lengths = [(fractions * longest).round().long() for longest in (shape.frames, shape.labels)]
    targets = torch.randint(shape.classes - 1, (shape.batch, shape.labels), device=device)
    inputs = [x.detach().to(device, dtype) for x in (*sides, layer.weight, layer.bias)]
    return Case(inputs, [targets, *lengths], options)


def peaked_case(random: Case) -> Case:
    """The same, made just sure enough of its alignment that 90% of the cells are skipped."""
    low, high = 0.0, 64.0
    for _ in range(8):
        middle = (low + high) / 2
        is_enough = 1 - _steered(random, middle).kept_fraction() >= SKIPPED_WHEN_PEAKED
        low, high = (low, middle) if is_enough else (middle, high)
    return _steered(random, high)


def _steered(case: Case, margin: float) -> Case:
    """Two hidden units move blank's logit by `margin`: up if ahead of an even pace, else down."""
    encoded, predicted, weight, bias = inputs = [x.detach().clone() for x in case.inputs]
    _, frames, labels = case.integers
    due = torch.arange(encoded.shape[1]) * (labels / frames)[:, None]
    # With x = u - due, relu(2 x + 1) - relu(2 x - 1) - 1 is 2 x held between -1 and 1.
    encoded[..., :2] = (torch.tensor([1, -1]) - 2 * due[..., None]).to(encoded)
    predicted[..., :2] = 2 * torch.arange(predicted.shape[1])[:, None].to(predicted)
    weight[:, :2] = 0
    weight[-1, 0], weight[-1, 1], bias[-1] = margin, -margin, math.log(len(bias)) - margin
    return replace(case, inputs=inputs)


@torch.no_grad()
def real_case(
    model: str, data: str, device: torch.device, dtype: torch.dtype, **options: Any
) -> Case:
    """A trained model's joint on the first 200 s of a corpus."""
    from asrkit.checkpoint.load import load_bundle
    from asrkit.data.dataset import SpeechDataset
    from asrkit.data.index import open_corpus

    bundle = load_bundle(model)
    speech, encode = bundle.model.to(device), bundle.tokenizer.encode
    dataset = SpeechDataset(
        [open_corpus(data)], sample_rate=speech.sample_rate, tokenize=lambda text, _: encode(text)
    )
    batch = dataset[range(max(1, int((dataset.durations.cumsum() <= 200).sum())))].to(device)
    encoded, tokens, joint = speech(batch.audio), batch.tokens, speech.transducer.joint
    inputs = [*speech.transducer(encoded.values, tokens.values), *joint.output.parameters()]
    options |= {"activation": joint.activation, "durations": joint.durations}
    return Case(
        [x.to(dtype) for x in inputs], [tokens.values, encoded.lengths, tokens.lengths], options
    )
