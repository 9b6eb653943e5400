"""The transducer head: RNN-T, or TDT if its joint scores durations too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from asrkit.decoding.alignment import align_transducer
from asrkit.decoding.graphs import GraphedGreedy
from asrkit.decoding.greedy import greedy_transducer
from asrkit.decoding.search import Method, Search
from asrkit.decoding.streaming import TransducerStream
from asrkit.decoding.transducer_beam import beam_transducer
from asrkit.errors import UserError
from asrkit.heads.base import BuildPart, Forward, Head, HeadLoss
from asrkit.losses import transducer_loss
from asrkit.losses.transducer.backend import select_backend
from asrkit.nn.cpu.int8 import uncalibrated
from asrkit.nn.cpu.products import MIN_WEIGHTS
from asrkit.nn.heads import OWN_PREDICTORS, Joint, LstmPredictor, Transducer
from asrkit.nn.model import SpeechModel
from asrkit.settings import Fraction, NonNegative, Positive, Range, construct
from asrkit.types import Batch, Hypothesis, Padded, Prompt

Band = Annotated[int, Range("a whole number of states, 2 or more", lambda n: n >= 2)]
USUAL_FOR_TDT: dict[str, Any] = {"sigma": 0.02, "omega": 0.1}
WIDEST_NEW_HEAD = 640


@dataclass(frozen=True)
class RnntOptions:
    """A null sigma or omega is the usual one for a TDT."""

    fastemit: NonNegative = 0.0
    clamp: Positive | None = None
    sigma: NonNegative | None = 0.0
    omega: Fraction | None = 0.0  # the probability that a TDT's step ignores its durations
    backend: str = "auto"
    prune: Band | None = None


class Rnnt(Head):
    name = "transducer"
    by_token = ("predictor.embedding.weight", "joint.output.weight", "joint.output.bias")
    one_token_a_frame = False
    Options = RnntOptions
    alignment_priority = 1  # below CTC's, since a transducer may emit a word late

    def __init__(self, module: Transducer) -> None:
        self.module = module

    @staticmethod
    def build(section: Any, part: BuildPart, input_dim: int, vocabulary_size: int) -> nn.Module:
        def assemble(predictor: Any, joint: Any) -> Transducer:
            predictor = part(predictor, "transducer.predictor", vocabulary_size=vocabulary_size)
            sizes = {"encoder_dim": input_dim, "predictor_dim": predictor.output_dim}
            joint = part(joint, "transducer.joint", vocabulary_size=vocabulary_size, **sizes)
            return Transducer(predictor, joint)

        return construct(assemble, section, "model.transducer")

    @staticmethod
    def new_section(width: int) -> dict[str, Any]:
        sizes = {"dim": min(2 * width, WIDEST_NEW_HEAD), "dropout": 0.2}
        return {
            "predictor": {"_target_": "asrkit.nn.LstmPredictor", **sizes},
            "joint": {"_target_": "asrkit.nn.Joint", **sizes},
        }

    @property
    def title(self) -> str:
        return "TDT" if self.module.joint.durations else "RNN-T"

    def outputs(self, encoded: Padded, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.module(encoded.values, batch.tokens.values)

    def loss(self, options: RnntOptions, model: SpeechModel) -> HeadLoss:
        if self.module.joint.durations:
            if options.prune:
                raise UserError("loss.prune is not offered for a TDT. Leave it out.")
            unset = {key: x for key, x in USUAL_FOR_TDT.items() if getattr(options, key) is None}
            options = replace(options, **unset)
        elif idle := [key for key in USUAL_FOR_TDT if getattr(options, key)]:
            raise UserError(f"loss.{idle[0]} has no effect without a tdt head. Leave it out.")
        return HeadLoss(
            {"transducer": (1.0, partial(rnnt, options))},
            backend=lambda device: select_backend(device, options.backend).name,
        )

    def search(
        self, encoded: Padded, method: Method, prompts: Sequence[Prompt]
    ) -> list[Hypothesis]:
        if method.graphed:
            return method.graphed(encoded)
        if method.is_greedy:
            return greedy_transducer(self.module, encoded)
        return beam_transducer(self.module, encoded, method.beam, method.nbest, method.fusion)

    def align(self, encoded: Tensor, tokens: list[int]) -> Hypothesis | None:
        return align_transducer(self.module, encoded, tokens)

    def stream(self) -> TransducerStream:
        return TransducerStream(self.module)

    def graphed_search(self) -> Search | None:
        has_fixed_state = isinstance(self.module.predictor, OWN_PREDICTORS)
        return partial(GraphedGreedy(), self.module) if has_fixed_state else None

    def quantize(self) -> None:
        """A search reads these matrices for each token, and only in int8 do they fit the cache."""

        def is_large(weight: Tensor) -> bool:
            return weight.numel() >= MIN_WEIGHTS and weight.shape[1] % 2 == 0

        joint, predictor = self.module.joint, self.module.predictor
        if type(joint) is Joint and is_large(joint.output.weight):
            joint.add_module("output", uncalibrated(joint.output.weight, joint.output.bias))
        if type(predictor) is LstmPredictor:
            layers: Any = predictor.lstm.all_weights  # each has two weights, then their two biases
            if is_large(layers[0][0]):
                predictor.quantized = [[*map(uncalibrated, own[:2], own[2:])] for own in layers]


def rnnt(options: RnntOptions, forward: Forward, batch: Batch, step: int) -> Tensor:
    """The RNN-T or TDT loss. It is fused with the joint, so it takes the joint's parts."""
    joint: Any = forward.model.get_submodule("transducer.joint")
    durations = joint.durations
    if options.omega and joint.training and torch.rand((), device="cpu") < options.omega:
        durations = ()
    classes = joint.blank + 1 + len(durations)
    encoder_side, predictor_side = forward.outputs["transducer"]
    losses = transducer_loss(
        encoder_side,
        predictor_side,
        joint.output.weight[:classes],
        joint.output.bias[:classes],
        batch.tokens.values,
        forward.encoded.lengths,
        batch.tokens.lengths,
        activation=joint.activation,
        dropout=joint.dropout if joint.training else 0.0,
        fastemit=options.fastemit,
        clamp=options.clamp,
        durations=durations,
        sigma=options.sigma if durations and options.sigma else 0.0,
        prune=options.prune,
        backend=options.backend,
    )
    return batch.sum_over_transcripts(losses)


HEAD: type[Head] = Rnnt
