"""The CTC head, with InterCTC, CR-CTC and OTC."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from asrkit.decoding.alignment import WordAlignment, align_ctc, align_graph
from asrkit.decoding.ctc_beam import beam_ctc
from asrkit.decoding.greedy import greedy_ctc
from asrkit.decoding.lexicon_beam import beam_lexicon
from asrkit.decoding.search import Method
from asrkit.decoding.streaming import CtcStream
from asrkit.errors import UserError
from asrkit.heads.base import NO_PATH, BuildPart, Forward, Head, HeadLoss, WeightedTerms
from asrkit.losses.ctc import KERNELS, CtcBackend, consistency_loss, ctc_loss, uses_kernels
from asrkit.losses.otc.graph import NO_STARS, Graphs, StarWeights
from asrkit.losses.otc.loss import otc_loss
from asrkit.losses.otc.selection import select_backend
from asrkit.losses.otc.weights import StarSchedule
from asrkit.nn.model import SpeechModel
from asrkit.settings import Fraction, NonNegative
from asrkit.types import Batch, Hypothesis, Padded, Prompt, Pronunciations

STAR_SHARES = "bypassed_share", "self_loop_share"
# From log-probabilities, each utterance's loss, and what else it counts for `Forward.counts`.
Criterion = Callable[[Padded, Forward, Batch], tuple[Tensor, dict[str, Tensor]]]


@dataclass(frozen=True)
class CtcOptions(StarSchedule):
    ctc_weight: Fraction = 0.3  # in a hybrid
    intermediate_ctc: Fraction = 0.0
    consistency: NonNegative = 0.0
    ctc_backend: CtcBackend = "auto"
    otc: bool = False

    def __post_init__(self) -> None:
        for key in (x.name for x in fields(StarSchedule) if not self.otc):
            if getattr(self, key) != getattr(StarSchedule, key):
                raise UserError(f"loss.{key} has no effect without loss.otc=true. Add that.")
        for weight, decay in (
            ("bypass_weight", "bypass_decay"),
            ("self_loop_weight", "self_loop_decay"),
        ):
            is_changed = getattr(self, decay) != getattr(StarSchedule, decay)
            if is_changed and getattr(self, weight) is None:
                raise UserError(
                    f"loss.{decay} has no effect beside loss.{weight}=null. Leave one out."
                )


class Ctc(Head):
    name = "ctc"
    by_token = ("output.weight", "output.bias")
    one_token_a_frame = True
    Options = CtcOptions
    alignment_priority = 2
    can_align_words = True
    takes_lexicon = True
    title = "CTC"

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @staticmethod
    def build(section: Any, part: BuildPart, input_dim: int, vocabulary_size: int) -> nn.Module:
        return part(section, "ctc", input_dim=input_dim, vocabulary_size=vocabulary_size)

    @staticmethod
    def new_section(width: int) -> dict[str, Any]:
        return {"_target_": "asrkit.nn.CtcHead"}

    def outputs(self, encoded: Padded, batch: Batch) -> Padded:
        return self.module(encoded)

    def loss(self, options: CtcOptions, model: SpeechModel) -> HeadLoss:
        if options.otc:
            return self.loss_over_pronunciations(options, model)

        def backend(device: torch.device) -> str:
            return KERNELS if uses_kernels(device, options.ctc_backend) else "torch's CTC"

        return self.loss_by(partial(over_tokens, options), backend, options, model)

    def loss_over_pronunciations(self, options: CtcOptions, model: SpeechModel) -> HeadLoss:
        def backend(device: torch.device) -> str:
            name = select_backend(device, options.ctc_backend).name
            return f"{name} for {'OTC' if options.otc else 'CTC'}"

        loss = self.loss_by(partial(over_graphs, options), backend, options, model)
        return loss._replace(needs_pronunciations=True, shares=STAR_SHARES if options.otc else ())

    @staticmethod
    def loss_by(
        criterion: Criterion,
        backend: Callable[[torch.device], str],
        options: CtcOptions,
        model: SpeechModel,
    ) -> HeadLoss:
        if len(model.heads) == 1 and options.ctc_weight != CtcOptions.ctc_weight:
            raise UserError("loss.ctc_weight has no effect without a second head. Leave it out.")
        terms: WeightedTerms = {"ctc": (1 - options.intermediate_ctc, partial(ctc, criterion))}
        if options.intermediate_ctc:
            if not model.has_block_states:
                raise UserError(
                    "loss.intermediate_ctc needs an encoder whose method `states` yields each "
                    "block's output. Set it to 0."
                )
            terms["inter_ctc"] = options.intermediate_ctc, partial(inter_ctc, criterion)
        if options.consistency:
            terms["cr_ctc"] = options.consistency, cr_ctc
        return HeadLoss(
            terms,
            backend,
            weight=options.ctc_weight if len(model.heads) > 1 else None,
            views=2 if options.consistency else 1,
            needs_states=bool(options.intermediate_ctc),
        )

    def search(
        self, encoded: Padded, method: Method, prompts: Sequence[Prompt]
    ) -> list[Hypothesis]:
        log_probs = self.module(encoded)
        if method.is_greedy:
            return greedy_ctc(log_probs)
        if method.trie:
            return beam_lexicon(log_probs, method.trie, method.beam, method.nbest, method.fusion)
        return beam_ctc(log_probs, method.beam, method.nbest, method.fusion)

    def align(self, encoded: Tensor, tokens: list[int]) -> Hypothesis | None:
        return align_ctc(self.module(Padded.stack([encoded])).values[0], tokens)

    def align_words(
        self, encoded: Tensor, transcript: Pronunciations, stars: StarWeights
    ) -> WordAlignment | None:
        return align_graph(self.module(Padded.stack([encoded])).values[0], transcript, stars)

    def stream(self) -> CtcStream:
        return CtcStream(self.module)


def over_tokens(
    options: CtcOptions, log_probs: Padded, forward: Forward, batch: Batch
) -> tuple[Tensor, dict[str, Tensor]]:
    return ctc_loss(log_probs, batch.tokens, options.ctc_backend), {}


def over_graphs(
    options: CtcOptions, log_probs: Padded, forward: Forward, batch: Batch
) -> tuple[Tensor, dict[str, Tensor]]:
    """As in plain CTC, an utterance with too few frames gives zero loss."""
    blank, device = log_probs.values.shape[2] - 1, log_probs.values.device
    weights = options.star_weights(blank, forward.progress) if options.otc else NO_STARS
    graphs = Graphs.of(forward.pronunciations, blank, weights)
    losses, stars = otc_loss(log_probs, graphs, select_backend(device, options.ctc_backend))
    counts = {NO_PATH: losses.isposinf(), **dict(zip(STAR_SHARES, stars.T, strict=True))}
    return losses.masked_fill(counts[NO_PATH], 0.0), counts


def ctc(criterion: Criterion, forward: Forward, batch: Batch, step: int) -> Tensor:
    losses, counts = criterion(forward.outputs["ctc"], forward, batch)
    forward.counts.update(counts)
    return batch.sum_over_transcripts(losses)


def inter_ctc(criterion: Criterion, forward: Forward, batch: Batch, step: int) -> Tensor:
    """InterCTC: the same head on the middle block's output (Lee and Watanabe, 2021)."""
    middle = forward.states[(len(forward.states) - 1) // 2]
    losses, _ = criterion(forward.model.get_submodule("ctc")(middle), forward, batch)
    return batch.sum_over_transcripts(losses)


def cr_ctc(forward: Forward, batch: Batch, step: int) -> Tensor:
    """CR-CTC: two views of an utterance must agree (Yao et al., 2024)."""
    return consistency_loss(forward.outputs["ctc"]).sum()


HEAD: type[Head] = Ctc
