"""From a batch of audio to hypotheses, for validation, `evaluate` and `transcribe`."""

from collections.abc import Sequence

import torch

from asrkit.decoding.search import GREEDY, Method, encode, refuse_bad_scores
from asrkit.heads import heads_of
from asrkit.nn.model import SpeechModel
from asrkit.types import Hypothesis, Padded, Prompt


@torch.no_grad()
def search(
    model: SpeechModel,
    audio: Padded,
    heads: Sequence[str],
    precision: torch.dtype = torch.float32,
    method: Method = GREEDY,
    prompts: Sequence[Prompt] = (),
) -> dict[str, list[Hypothesis]]:
    """Decode with each of `heads`. Only the encoder is autocast to `precision`."""
    if not len(audio):
        return {head: [] for head in heads}
    return decode(model, encode(model, audio, precision, prompts), heads, method, prompts)


@torch.no_grad()
def decode(
    model: SpeechModel,
    encoded: Padded,
    heads: Sequence[str],
    method: Method = GREEDY,
    prompts: Sequence[Prompt] = (),
) -> dict[str, list[Hypothesis]]:
    """As `search`, from the states that `encode` gives."""
    size = method.utterances_at_once or len(encoded)
    spans = [slice(first, first + size) for first in range(0, len(encoded), size)]
    parts = [(Padded(encoded.values[x], encoded.lengths[x]), method, prompts[x]) for x in spans]
    with torch.autocast(encoded.values.device.type, enabled=False):
        found = {
            head: [x for part in parts for x in heads_of(model)[head].search(*part)]
            for head in heads
        }
    refuse_bad_scores(hypothesis for own in found.values() for hypothesis in own)
    return found
