"""From a batch of audio to hypotheses, for validation, `evaluate` and `transcribe`."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from asrkit.decoding.ctc_beam import beam_ctc
from asrkit.decoding.greedy import greedy_ctc, greedy_transducer
from asrkit.decoding.lm.fusion import Fusion
from asrkit.decoding.transducer_beam import beam_transducer
from asrkit.errors import UserError
from asrkit.limits import SHORTEST_SPEECH_SECONDS
from asrkit.nn.heads import Transducer
from asrkit.nn.model import SpeechModel
from asrkit.types import Hypothesis, Padded


@dataclass(frozen=True)
class Method:
    """Greedy search with fusion is a beam of one."""

    beam: int = 1
    nbest: int = 1
    fusion: Fusion | None = None
    greedy_transducer: Callable[[Transducer, Padded], list[Hypothesis]] = greedy_transducer

    @property
    def is_greedy(self) -> bool:
        return self.beam == 1 and self.fusion is None


GREEDY = Method()


@torch.no_grad()
def search(
    model: SpeechModel,
    audio: Padded,
    heads: Sequence[str],
    precision: torch.dtype = torch.float32,
    method: Method = GREEDY,
) -> dict[str, list[Hypothesis]]:
    """Decode with each of `heads`. Only the encoder is autocast to `precision`."""
    if not len(audio):
        return {head: [] for head in heads}
    with torch.autocast(audio.values.device.type, enabled=False):
        encoded = encode(model, audio, precision)
        found = {head: search_head(model, head, encoded, method) for head in heads}
    refuse_bad_scores(hypothesis for own in found.values() for hypothesis in own)
    return found


def refuse_bad_scores(hypotheses: Iterable[Hypothesis]) -> None:
    if not all(math.isfinite(hypothesis.score) for hypothesis in hypotheses):
        raise UserError(
            "The search's scores are not finite. The weights of the model's head are damaged, or "
            "a weight under decoding is far too large."
        )


def encode(model: SpeechModel, audio: Padded, precision: torch.dtype) -> Padded:
    """Finite float32 states, and none for a clip too short to hold speech."""
    with torch.autocast(audio.values.device.type, precision, enabled=precision != torch.float32):
        encoded = model(audio)
    has_speech = audio.lengths >= SHORTEST_SPEECH_SECONDS * model.sample_rate
    encoded = Padded(encoded.values.float(), encoded.lengths * has_speech)
    values = encoded.values.masked_fill(~encoded.mask()[..., None], 0.0)
    return encoded.with_values(refuse_non_finite(values))


def refuse_non_finite(states: Tensor) -> Tensor:
    if not states.isfinite().all():
        raise UserError(
            "The encoder's output is not finite, so it cannot be decoded. Its weights have "
            "diverged (train with a lower optim.lr), or 16 bits overflow (use "
            "trainer.precision=32)."
        )
    return states


def search_head(model: SpeechModel, head: str, encoded: Padded, method: Method) -> list[Hypothesis]:
    beam = method.beam, method.nbest, method.fusion
    if head == "transducer" and model.transducer is not None:
        if method.is_greedy:
            return method.greedy_transducer(model.transducer, encoded)
        return beam_transducer(model.transducer, encoded, *beam)
    if head == "ctc" and model.ctc is not None:
        log_probs = model.ctc(encoded)
        return greedy_ctc(log_probs) if method.is_greedy else beam_ctc(log_probs, *beam)
    raise ValueError(f"the model has no {head} head")
