"""The CTC head, with InterCTC and CR-CTC."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from asrkit.decoding.alignment import align_ctc
from asrkit.decoding.ctc_beam import beam_ctc
from asrkit.decoding.greedy import greedy_ctc
from asrkit.decoding.lexicon_beam import beam_lexicon
from asrkit.decoding.search import Method
from asrkit.decoding.streaming import CtcStream
from asrkit.errors import UserError
from asrkit.heads.base import BuildPart, Forward, Head, HeadLoss, WeightedTerms
from asrkit.losses.ctc import KERNELS, CtcBackend, consistency_loss, ctc_loss, uses_kernels
from asrkit.nn.model import SpeechModel
from asrkit.settings import Fraction, NonNegative
from asrkit.types import Batch, Hypothesis, Padded, Prompt


@dataclass(frozen=True)
class CtcOptions:
    ctc_weight: Fraction = 0.3  # in a hybrid
    intermediate_ctc: Fraction = 0.0
    consistency: NonNegative = 0.0
    ctc_backend: CtcBackend = "auto"


class Ctc(Head):
    name = "ctc"
    by_token = ("output.weight", "output.bias")
    one_token_a_frame = True
    Options = CtcOptions
    alignment_priority = 2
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
        if len(model.heads) == 1 and options.ctc_weight != CtcOptions.ctc_weight:
            raise UserError("loss.ctc_weight has no effect without a second head. Leave it out.")
        backend = options.ctc_backend
        terms: WeightedTerms = {"ctc": (1 - options.intermediate_ctc, partial(ctc, backend))}
        if options.intermediate_ctc:
            if not model.has_block_states:
                raise UserError(
                    "loss.intermediate_ctc needs an encoder whose method `states` yields each "
                    "block's output. Set it to 0."
                )
            terms["inter_ctc"] = options.intermediate_ctc, partial(inter_ctc, backend)
        if options.consistency:
            terms["cr_ctc"] = options.consistency, cr_ctc
        return HeadLoss(
            terms,
            backend=lambda device: KERNELS if uses_kernels(device, backend) else "torch's CTC",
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

    def stream(self) -> CtcStream:
        return CtcStream(self.module)


def ctc(backend: CtcBackend, forward: Forward, batch: Batch, step: int) -> Tensor:
    return batch.sum_over_transcripts(ctc_loss(forward.outputs["ctc"], batch.tokens, backend))


def inter_ctc(backend: CtcBackend, forward: Forward, batch: Batch, step: int) -> Tensor:
    """InterCTC: the same head on the middle block's output (Lee and Watanabe, 2021)."""
    middle = forward.states[(len(forward.states) - 1) // 2]
    log_probs = forward.model.get_submodule("ctc")(middle)
    return batch.sum_over_transcripts(ctc_loss(log_probs, batch.tokens, backend))


def cr_ctc(forward: Forward, batch: Batch, step: int) -> Tensor:
    """CR-CTC: two views of an utterance must agree (Yao et al., 2024)."""
    return consistency_loss(forward.outputs["ctc"]).sum()


HEAD: type[Head] = Ctc
