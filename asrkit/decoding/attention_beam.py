"""Batched beam search for an attention decoder. With a width of 1, it is greedy search."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from asrkit.decoding.decoder_cache import DecoderCache
from asrkit.decoding.loops import has_loop
from asrkit.decoding.search import Method
from asrkit.errors import UserError
from asrkit.nn.decoder import AttentionDecoder
from asrkit.types import Hypothesis, Padded

AT_LIMIT, LOOPS = "it ran to the length limit", "it repeats itself in a loop"
NO_ROOM = "its prompt, with any decodercontext, leaves no room under the model's max_length"
# Floats in the caches if no two hypotheses shared a token: of utterances that are searched
# together, and of one alone.
CACHE_OF_A_GROUP, CACHE_OF_AN_UTTERANCE = 2**29, 2**31


@torch.no_grad()
def beam_attention(
    decoder: AttentionDecoder,
    encoded: Padded,
    prompts: Sequence[Sequence[int]],
    limits: Sequence[int],
    method: Method,
) -> list[Hypothesis]:
    """Continue each of `prompts` by at most its `limits` tokens, the end among them.

    A score is the sum of the log-probabilities, with no length penalty. A hypothesis that has ended
    stays in the beam, and competes with the others.
    """
    frames = encoded.lengths.tolist()
    found = [Hypothesis([], [], [], 0.0, fault=NO_ROOM if n else None) for n in frames]
    rows = [row for row, n in enumerate(frames) if n and limits[row] > 0]
    slots = {row: len(prompts[row]) + method.beam * limits[row] for row in rows}
    sizes = {row: cache_size(decoder, frames[row], slots[row], method.beam) for row in rows}
    for group in groups(sizes):
        states = Padded(encoded.values[group], encoded.lengths[group])
        own = [prompts[row] for row in group], [limits[row] for row in group]
        for place, hypothesis in search_group(decoder, states, *own, method):
            found[group[place]] = hypothesis
    return found


def cache_size(decoder: AttentionDecoder, frames: int, slots: int, width: int) -> int:
    """In floats, with the mask of each hypothesis's ancestors."""
    size = (frames + slots) * 2 * decoder.dim * len(decoder.blocks) + slots * width
    if width > 1 and size > CACHE_OF_AN_UTTERANCE:
        raise UserError(
            f"With decoding.beam={width}, this model's cache for one utterance may take "
            f"{size * 4 / 2**30:.1f} GiB, and the most is {CACHE_OF_AN_UTTERANCE * 4 // 2**30}. "
            "Lower decoding.beam or decoding.window."
        )
    return size


def groups(sizes: dict[int, int]) -> list[list[int]]:
    """The rows, largest first, in groups whose padded caches stay within the bound."""
    found: list[list[int]] = []
    for row in sorted(sizes, key=lambda row: -sizes[row]):
        if not found or (len(found[-1]) + 1) * sizes[found[-1][0]] > CACHE_OF_A_GROUP:
            found.append([])
        found[-1].append(row)
    return found


def search_group(
    decoder: AttentionDecoder,
    encoded: Padded,
    prompts: Sequence[Sequence[int]],
    limits: Sequence[int],
    method: Method,
) -> Iterator[tuple[int, Hypothesis]]:
    """Yield each utterance's row and result as soon as it has one. It then leaves the batch."""
    cache, fusion, device = DecoderCache(decoder, encoded), method.fusion, encoded.values.device
    rows, end = [*range(len(encoded))], decoder.vocabulary_size
    scores = torch.zeros(len(rows), 1, device=device)
    ended = torch.zeros_like(scores, dtype=torch.bool)
    log_probs = scores.new_zeros(len(rows), 1, 0)
    tokens = log_probs.long()
    contexts = fusion.start(len(rows), device)[:, None] if fusion else tokens
    # Without fusion a score can only fall, so the best are final once they have ended.
    deciding = method.beam if fusion else method.nbest
    outputs = cache.start(prompts)
    while True:
        arcs = offers = with_end_last(decoder, outputs)
        if fusion:
            bonuses, targets = fusion.follow(contexts.flatten(0, 1))
            offers = arcs + bonuses.view_as(arcs)
        offers = offers.masked_fill(ended[..., None], -math.inf)
        offers[..., end].masked_fill_(ended, 0.0)
        candidates = offers.add_(scores[..., None]).flatten(1)
        scores, chosen = candidates.topk(min(method.beam, candidates.shape[1]))
        parents, token = chosen // (end + 1), chosen % (end + 1)
        ended = (token == end) | ~(scores > -math.inf)
        tokens = extended(tokens, parents, token)
        log_probs = extended(log_probs, parents, arcs.flatten(1).gather(1, chosen))
        if fusion:
            targets = targets.view(len(rows), candidates.shape[1], -1)
            contexts = targets.take_along_dim(chosen[..., None], 1)

        is_decided, steps = ended[:, :deciding].all(1).tolist(), tokens.shape[2]
        finished = [n for n, row in enumerate(rows) if is_decided[n] or steps == limits[row]]
        for n in finished:
            beam = (x[n, : method.nbest].tolist() for x in (tokens, log_probs, scores))
            best, *others = (spelled(*own, end=end) for own in zip(*beam, strict=True))
            yield rows[n], replace(best, runners_up=[x for x in others if x.score > -math.inf])
        if len(finished) == len(rows):
            return
        if finished:
            order = cache.drop(finished)
            rows = [rows[n] for n in order]
            scores, ended, tokens, log_probs, contexts, parents, token = (
                x[order] for x in (scores, ended, tokens, log_probs, contexts, parents, token)
            )
        outputs = cache.step(parents, token.masked_fill(ended, decoder.end))


def with_end_last(decoder: AttentionDecoder, log_probs: Tensor) -> Tensor:
    """(..., classes) as (..., V + 1), which fusion scores: the tokens of text, and then the end."""
    size = decoder.vocabulary_size
    endings = [x for x in (decoder.end, decoder.padding_token) if x is not None]
    ending = torch.stack([log_probs[..., x] for x in endings], dim=-1).amax(-1, keepdim=True)
    arcs = torch.cat([log_probs[..., :size], ending], dim=-1)
    for token in endings:
        if token < size:
            arcs[..., token] = -math.inf
    return arcs


def extended(history: Tensor, parents: Tensor, latest: Tensor) -> Tensor:
    return torch.cat([history.take_along_dim(parents[..., None], 1), latest[..., None]], dim=2)


def spelled(tokens: list[int], log_probs: list[float], score: float, *, end: int) -> Hypothesis:
    if end not in tokens:
        return Hypothesis(tokens, [], log_probs, score, fault=AT_LIMIT)
    tokens = tokens[: tokens.index(end)]
    fault = LOOPS if has_loop(tokens) else None
    return Hypothesis(tokens, [], log_probs[: len(tokens)], score, fault=fault)
