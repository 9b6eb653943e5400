"""From audio to hypotheses: the one path of validation, `evaluate` and `transcribe`."""

from collections.abc import Sequence

import torch

from asrkit.decoding.greedy import greedy_ctc, greedy_transducer
from asrkit.errors import UserError
from asrkit.limits import SHORTEST_SPEECH_SECONDS
from asrkit.nn.model import SpeechModel
from asrkit.types import Hypothesis, Padded


@torch.no_grad()
def search(
    model: SpeechModel, audio: Padded, heads: Sequence[str], precision: torch.dtype = torch.float32
) -> dict[str, list[Hypothesis]]:
    """Decode with each of `heads`. Only the encoder runs in `precision`; searches use float32."""
    if not len(audio):
        return {head: [] for head in heads}
    device = audio.values.device.type
    with torch.autocast(device, enabled=False):
        with torch.autocast(device, precision, enabled=precision != torch.float32):
            encoded = model(audio)
        has_speech = audio.lengths >= SHORTEST_SPEECH_SECONDS * model.sample_rate
        encoded = Padded(encoded.values.float(), encoded.lengths * has_speech)
        if not encoded.values[encoded.mask()].isfinite().all():
            raise UserError(
                "The encoder's output is not finite, so it cannot be decoded. Its weights have "
                "diverged (train with a lower optim.lr), or 16 bits overflow (use "
                "trainer.precision=32)."
            )
        return {head: search_head(model, head, encoded) for head in heads}


def search_head(model: SpeechModel, head: str, encoded: Padded) -> list[Hypothesis]:
    if head == "transducer" and model.transducer is not None:
        return greedy_transducer(model.transducer, encoded)
    if head == "ctc" and model.ctc is not None:
        return greedy_ctc(model.ctc(encoded))
    raise ValueError(f"the model has no {head} head")
