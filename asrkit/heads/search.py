"""From a batch of audio to hypotheses, for validation, `evaluate` and `transcribe`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from asrkit.decoding.search import GREEDY, Method, encode, refuse_bad_scores
from asrkit.heads import Head, default_aligner, heads_of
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
        return {
            head: [x for part in parts for x in decode_with(heads_of(model), head, *part)]
            for head in heads
        }


def decode_with(
    heads: dict[str, Head], name: str, encoded: Padded, method: Method, prompts: Sequence[Prompt]
) -> list[Hypothesis]:
    """The search of one of a model's `heads`, and then what `method` asks of the others."""
    asked: Sequence[Prompt | None] = prompts if prompts else [None] * len(encoded)
    head, utterances = heads[name], (encoded.unbind(), asked)
    if method.rescore is None:
        found = head.search(encoded, method, prompts)
    else:
        rescorer = max(heads.values(), key=lambda x: x.can_rescore)
        beams = head.search(encoded, replace(method, nbest=method.beam), prompts)
        found = [
            *map(partial(rescored, rescorer, method.rescore, method.nbest), beams, *utterances)
        ]
    refuse_bad_scores(found)
    if method.timed and not head.gives_times and (aligner := default_aligner(heads)):
        found = [*map(partial(timed, aligner), found, *utterances)]
    return found


def rescored(
    head: Head, weight: float, count: int, best: Hypothesis, encoded: Tensor, prompt: Prompt | None
) -> Hypothesis:
    """Rank a beam by `head`'s scores plus `weight` times its own, as WeNet does. Keep `count`."""
    if not len(encoded):
        return best
    beam = [replace(best, runners_up=[]), *best.runners_up]
    scores = head.score(encoded, [x.tokens for x in beam], prompt)
    beam = [replace(x, score=own + weight * x.score) for x, own in zip(beam, scores, strict=True)]
    best, *others = sorted(beam, key=lambda x: -x.score)
    return replace(best, runners_up=others[: count - 1])


def timed(head: Head, found: Hypothesis, encoded: Tensor, prompt: Prompt | None) -> Hypothesis:
    """`found` with the frames of `head`'s forced alignment, if it has one. Its scores stay."""
    if not found.tokens or (prompt and prompt.translates):
        return found
    path = head.align(encoded, found.tokens)
    return replace(found, frames=path.frames) if path else found
