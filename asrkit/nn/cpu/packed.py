"""Run a Conformer on packed sequences, so that no matrix product is spent on padding.

The linear layers see the frames of all utterances as the rows of one matrix. Subsampling,
attention and convolution see one utterance at a time.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from asrkit.nn.attention import Frames, RelativeAttention, relative_shift
from asrkit.nn.conformer import ConformerEncoder
from asrkit.nn.cpu.products import has_bfloat16, openblas
from asrkit.nn.dispatch import is_float32_inference_on_cpu, is_plain_linear
from asrkit.threads import available_threads, map_on_threads
from asrkit.types import Padded

MIN_WIDTH = 512  # a narrower encoder would spend more on the loops than it saves
# In a chunk of fewer frames the products wait for their weights, and with more the activations
# leave the cache. Float32 weights are repacked for each product, which larger chunks amortise.
MIN_FRAMES, MAX_FRAMES, MAX_FLOAT32_FRAMES = 150, 300, 1400
SUBSAMPLING_CHUNK = 48  # output frames

ForEach = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]


def can_pack(encoder: nn.Module, features: Padded) -> bool:
    is_inference = is_float32_inference_on_cpu(features.values) and not encoder.training
    is_wide = type(encoder) is ConformerEncoder and encoder.output_dim >= MIN_WIDTH
    return is_inference and is_wide and bool(features.lengths.any())


def encode_packed(encoder: Any, features: Padded) -> Padded:
    """What `encoder` computes, with zeros in the padding."""

    def subsample(utterance: Tensor) -> Tensor:
        if not len(utterance):
            return utterance.new_zeros(0, encoder.output_dim)
        if encoder.subsample.causal:
            return encoder.subsample(Padded.stack([utterance])).values[0]
        return encoder.subsample.in_chunks(utterance, SUBSAMPLING_CHUNK)

    # Threads that take whole jobs wait less for one another than torch's do in every operator.
    threads, frames = available_threads(), int(features.lengths.sum()) / encoder.subsampling
    workers = threads if min(len(features), frames / MIN_FRAMES) >= threads else 1
    for_each = map_in_parallel if workers > 1 else map_serially
    subsampled = for_each(subsample, features.unbind())
    lengths, x = [*map(len, subsampled)], torch.cat(subsampled) * encoder.input_scale
    utterances = [
        (slice(end - count, end), encoder.describe(torch.ones(1, count, dtype=torch.bool)))
        for count, end in sorted(zip(lengths, accumulate(lengths), strict=True), reverse=True)
        if count
    ]
    is_float32 = is_plain_linear(encoder.blocks[0].first_feed_forward.expand)
    limit = (MAX_FLOAT32_FRAMES if is_float32 else MAX_FRAMES) * torch.get_num_threads()
    size = math.ceil(len(x) / (workers * math.ceil(len(x) / limit)))
    chunks = [slice(start, start + size) for start in range(0, len(x), size)]
    in_bfloat16 = not (is_float32 or encoder.contexts or encoder.chunk_context) and has_bfloat16()
    run_blocks(encoder.blocks, x, chunks, utterances, for_each, attend_in_bfloat16=in_bfloat16)
    return Padded.stack(x.split(lengths))


def run_blocks(
    blocks: Any,
    x: Tensor,
    chunks: list[slice],
    utterances: list[tuple[slice, Frames]],
    for_each: ForEach,
    *,
    attend_in_bfloat16: bool,
) -> None:
    """Update `x` in place. The longest utterance comes first, so that threads finish together."""
    projected, mixed = x.new_empty(len(x), 3 * x.shape[1]), torch.empty_like(x)
    expanded = projected[:, : 2 * x.shape[1]]

    def before_attention(block: Any, rows: slice) -> None:
        x[rows].add_(feed_forward(block.first_feed_forward, x[rows]), alpha=0.5)
        projected[rows] = block.attention.query_key_value(block.attention.norm(x[rows]))

    def attend(block: Any, positions: Tensor, utterance: tuple[slice, Frames]) -> None:
        # The offsets within a shorter utterance are the middle of those within the longest.
        (rows, frames), middle = utterance, len(positions) // 2
        offsets = positions[middle - frames.valid.numel() : middle + frames.valid.numel()]
        if attend_in_bfloat16:
            mixed[rows] = mix_in_bfloat16(block.attention, projected[rows], offsets)
        else:
            mixed[rows] = block.attention.mix(projected[None, rows], offsets, frames)[0]

    def before_convolution(block: Any, rows: slice) -> None:
        x[rows].add_(block.attention.output(mixed[rows]))
        expanded[rows] = block.convolution.expand(block.convolution.norm(x[rows]))

    def convolve(block: Any, utterance: tuple[slice, Frames]) -> None:
        rows, frames = utterance
        mixed[rows] = block.convolution.mix(expanded[None, rows], frames.valid)[0]

    def after_convolution(block: Any, rows: slice) -> None:
        x[rows].add_(block.convolution.output(mixed[rows]))
        x[rows].add_(feed_forward(block.last_feed_forward, x[rows]), alpha=0.5)
        x[rows] = block.norm(x[rows])

    for block in blocks:
        jobs = [partial(before_attention, block, rows) for rows in chunks]
        project = partial(block.attention.position, utterances[0][1].sinusoids)
        positions, *_ = for_each(operator.call, [project, *jobs])
        for_each(partial(attend, block, positions), utterances)
        for_each(partial(before_convolution, block), chunks)
        for_each(partial(convolve, block), utterances)
        for_each(partial(after_convolution, block), chunks)


def mix_in_bfloat16(attention: RelativeAttention, projected: Tensor, positions: Tensor) -> Tensor:
    """`attention.mix` without a batch or a mask: (T, 3 * dim) to (T, dim).

    torch's fused attention multiplies with MKL, at a quarter of this rate on an AMD CPU.
    """

    def by_head(x: Tensor) -> Tensor:
        return x.transpose(0, 1).to(torch.bfloat16, memory_format=torch.contiguous_format)

    query, key, value = projected.unflatten(1, (3, attention.heads, -1)).unbind(1)
    scale, positions = key.shape[-1] ** -0.5, positions.unflatten(1, (attention.heads, -1))
    content, position = (
        by_head(torch.add(bias * scale, query, alpha=scale))
        for bias in (attention.content_bias, attention.position_bias)
    )
    scores = (content @ by_head(key).mT).add_(relative_shift(position @ by_head(positions).mT))
    return (scores.softmax(-1) @ by_head(value)).transpose(0, 1).flatten(1)


def feed_forward(module: Any, x: Tensor) -> Tensor:
    expanded = module.expand(module.norm(x))
    return module.output(functional.silu(expanded, inplace=True))


def map_serially(work: Callable[[Any], Any], jobs: Sequence[Any]) -> list[Any]:
    return [*map(work, jobs)]


def map_in_parallel(work: Callable[[Any], Any], jobs: Sequence[Any]) -> list[Any]:
    # OpenBLAS's limit is the whole process's, so no thread may be the one to lift it.
    with openblas().limit(limits=1):
        return map_on_threads(work, jobs)
