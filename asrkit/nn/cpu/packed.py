"""Run a conformer on packed sequences, so that no matrix product is spent on padding.

The linear layers see the frames of many utterances as one matrix. Subsampling, attention and
convolution see one utterance at a time.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from asrkit.nn.attention import Frames
from asrkit.nn.conformer import ConformerEncoder
from asrkit.nn.cpu.products import float32_product, openblas
from asrkit.types import Padded

NARROWEST = 512  # a narrower encoder would spend more on the loops than it saves
# Encoder frames in a group: enough to hide the reading of the weights, and no more than keeps the
# feed-forward layer's activations on the heap, since larger ones are mapped afresh each time.
FEWEST_FRAMES, MOST_FRAMES = 200, 1600
MOST_UNEVEN = 1.1  # the largest group over the mean, for threads that take one each


def can_pack(encoder: nn.Module, features: Padded) -> bool:
    is_inference = not (encoder.training or torch.is_grad_enabled())
    is_float32_on_cpu = features.values.is_cpu and not torch.is_autocast_enabled("cpu")
    is_wide = type(encoder) is ConformerEncoder and encoder.output_dim >= NARROWEST
    return is_inference and is_float32_on_cpu and is_wide and bool(features.lengths.any())


def encode_packed(encoder: Any, features: Padded) -> Padded:
    """What `encoder` computes, with zeros in the padding."""
    utterances, threads = features.unbind(), torch.get_num_threads()
    sizes = (features.lengths / encoder.subsampling).tolist()
    count = math.ceil(sum(sizes) / MOST_FRAMES)
    groups = even_groups(sizes, math.ceil(count / threads) * threads)
    totals = [sum(sizes[row] for row in group) for group in groups]
    # Threads that each have utterances of their own never wait for one another.
    one_each = min(totals) >= FEWEST_FRAMES and max(totals) * len(groups) <= MOST_UNEVEN * sum(
        sizes
    )
    if not one_each:
        groups = [group for group in even_groups(sizes, count) if group]
    inputs = [[utterances[row] for row in group] for group in groups]
    work = partial(encode_group, encoder)
    outputs = on_own_threads(work, inputs) if one_each and threads > 1 else map(work, inputs)
    encoded = [features.values.new_zeros(0, encoder.output_dim)] * len(utterances)
    for group, states in zip(groups, outputs, strict=True):
        for row, own in zip(group, states, strict=True):
            encoded[row] = own
    return Padded.stack(encoded)


def even_groups(sizes: list[float], count: int) -> list[list[int]]:
    """The rows that are not empty, each in turn, longest first, joining the smallest group."""
    groups: list[list[int]] = [[] for _ in range(count)]
    totals = [0.0] * count
    for row in sorted(range(len(sizes)), key=lambda row: -sizes[row]):
        if sizes[row]:
            smallest = totals.index(min(totals))
            groups[smallest].append(row)
            totals[smallest] += sizes[row]
    return groups


def on_own_threads(work: Callable[[Any], list[Tensor]], inputs: list[Any]) -> list[list[Tensor]]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        # OpenBLAS's limit is the whole process's, so no thread may be the one to lift it.
        with openblas().limit(limits=1), ThreadPoolExecutor(threads) as pool:
            return [*pool.map(work, inputs)]
    finally:
        torch.set_num_threads(threads)


@torch.no_grad()
def encode_group(encoder: Any, utterances: list[Tensor]) -> list[Tensor]:
    subsampled = [encoder.subsample(Padded.stack([own])).values[0] for own in utterances]
    lengths = [len(own) for own in subsampled]
    frames = [encoder.describe(torch.ones(1, count, dtype=torch.bool)) for count in lengths]
    x = torch.cat(subsampled) * encoder.input_scale
    for block in encoder.blocks:
        x.add_(feed_forward(block.first_feed_forward, x), alpha=0.5)
        x.add_(attention(block.attention, x, lengths, frames))
        x.add_(convolution(block.convolution, x, lengths, frames))
        x.add_(feed_forward(block.last_feed_forward, x), alpha=0.5)
        x = block.norm(x)
    return [*x.split(lengths)]


def linear(layer: nn.Module, x: Tensor) -> Tensor:
    return float32_product()(x, layer.weight, layer.bias) if type(layer) is nn.Linear else layer(x)


def feed_forward(module: Any, x: Tensor) -> Tensor:
    wide = linear(module.expand, module.norm(x))
    return linear(module.output, functional.silu(wide, inplace=True))


def attention(module: Any, x: Tensor, lengths: list[int], frames: list[Frames]) -> Tensor:
    # The offsets within a shorter utterance are the middle of those within the longest.
    longest = max(lengths)
    positions = linear(module.position, frames[lengths.index(longest)].sinusoids)
    projected = linear(module.query_key_value, module.norm(x)).split(lengths)
    mixed = [
        module.mix(own[None], positions[longest - count : longest + count], described)[0]
        for own, count, described in zip(projected, lengths, frames, strict=True)
    ]
    return linear(module.output, torch.cat(mixed))


def convolution(module: Any, x: Tensor, lengths: list[int], frames: list[Frames]) -> Tensor:
    expanded = linear(module.expand, module.norm(x)).split(lengths)
    mixed = [
        module.mix(own[None], described.valid)[0]
        for own, described in zip(expanded, frames, strict=True)
    ]
    return linear(module.output, torch.cat(mixed))
