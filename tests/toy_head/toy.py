"""A third head. A test copies it into `asrkit/heads/`, and `toy.yaml` into `configs/heads/`."""

from dataclasses import dataclass

from torch import nn

from asrkit.decoding.greedy import greedy_ctc
from asrkit.heads.base import Head, HeadLoss
from asrkit.losses.ctc import ctc_loss


@dataclass(frozen=True)
class ToyOptions:
    toy_weight: float = 0.2


class Toy(Head):
    """A linear classifier of frames. It has only the members that `Head` has no default for."""

    name = title = "toy"
    by_token = ("weight", "bias")
    one_token_a_frame = True
    Options = ToyOptions

    def __init__(self, module):
        self.module = module

    @staticmethod
    def build(section, part, input_dim, vocabulary_size):
        return nn.Linear(input_dim, vocabulary_size + 1, **section)

    @staticmethod
    def new_section(width):
        return {"bias": True}

    def outputs(self, encoded, batch=None):
        return encoded.with_values(self.module(encoded.values).log_softmax(-1))

    def loss(self, options, model):
        def term(forward, batch, step):
            return ctc_loss(forward.outputs["toy"], batch.tokens).sum()

        weight = options.toy_weight if len(model.heads) > 1 else None
        return HeadLoss({"toy": (1.0, term)}, lambda _: "torch's CTC", weight)

    def search(self, encoded, method, prompts):
        return greedy_ctc(self.outputs(encoded))


HEAD = Toy
