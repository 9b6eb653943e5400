"""An attention decoder that runs a step at a time, on cached keys and values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from asrkit.nn.decoder import AttentionDecoder, attend, by_head
from asrkit.types import Padded

STEPS_AHEAD = 16  # the fewest steps for which the cache makes room when it is full


class DecoderCache:
    """The keys and values of B utterances, each with a beam of K hypotheses.

    An utterance's hypotheses form a prefix tree, whose nodes each have one slot. A hypothesis
    attends to its ancestors through a mask, so reordering a beam copies no keys.

    Attributes:
        memory: For each block, the encoder states' keys and values, (2, B, heads, T, width).
        past: Likewise the tokens', (2, B, heads, slots, width), with spare slots at the end.
        ancestors: (B, K, slots in use), true where a slot is part of a hypothesis.
    """

    def __init__(self, decoder: AttentionDecoder, encoded: Padded) -> None:
        self.decoder = decoder
        self.blocks: list[Any] = [*decoder.blocks]
        lengths = encoded.lengths.tolist()
        self.frames = encoded.mask()[:, : max(lengths)]
        states, self.memory = decoder.project(torch.cat(encoded.unbind())), []
        for cross in (block.cross_attention for block in self.blocks):
            projected = by_head(cross.key_value(states)[None], 2, cross.heads)[:, 0]
            memory = states.new_zeros(
                2, len(lengths), cross.heads, max(lengths), projected.shape[3]
            )
            for row, own in enumerate(projected.split(lengths, dim=2)):
                memory[:, row, :, : lengths[row]] = own
            self.memory.append(memory)
        self.past = [memory[:, :, :, :0] for memory in self.memory]
        self.ancestors = self.frames[:, None, :0]

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Log-probabilities (B, 1, classes) of the token after each of `prompts`."""
        tokens = Padded.stack([*map(torch.tensor, prompts)]).to(self.frames.device)
        places = torch.arange(tokens.values.shape[1], device=self.frames.device)
        self.make_room(len(places))
        states = self.run(tokens.values, places, (places <= places[:, None])[None])
        self.ancestors = tokens.mask()[:, None]
        last = states[range(len(states)), tokens.lengths - 1]
        return self.decoder.log_probs(last[:, None])

    def step(self, parents: Tensor, tokens: Tensor) -> Tensor:
        """Log-probabilities (B, K, classes) after adding `tokens` to `parents`, both (B, K)."""
        (batch, width), device = tokens.shape, tokens.device
        self.ancestors = self.ancestors.take_along_dim(parents[..., None], 1)
        if self.ancestors.shape[2] + width > self.past[0].shape[3]:
            self.make_room(width)
        positions = self.ancestors.sum(2)
        itself = torch.eye(width, dtype=torch.bool, device=device).expand(batch, -1, -1)
        self.ancestors = torch.cat([self.ancestors, itself], dim=2)
        return self.decoder.log_probs(self.run(tokens, positions, self.ancestors))

    def run(self, tokens: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
        """The blocks' output for `tokens` (B, N), which take the last N slots of `visible`."""
        x, used = self.decoder.embed(tokens, positions), visible.shape[2]
        own_mask, frame_mask = visible[:, None], self.frames[:, None, None]
        for block, past, memory in zip(self.blocks, self.past, self.memory, strict=True):
            own, cross = block.self_attention, block.cross_attention
            projected = by_head(own.query_key_value(own.norm(x)), 3, own.heads)
            past[:, :, :, used - tokens.shape[1] : used] = projected[1:]
            key, value = past[:, :, :, :used]
            x += own.output(attend(projected[0], key, value, own_mask))
            [query] = by_head(cross.query(cross.norm(x)), 1, cross.heads)
            x += cross.output(attend(query, memory[0], memory[1], frame_mask))
            x += block.feed_forward(x)
        return x

    def make_room(self, width: int) -> None:
        """Free the slots of pruned hypotheses, and add spare ones for steps of `width` tokens."""
        is_used = self.ancestors.any(1)
        count = int(is_used.sum(1).max())
        order = is_used.byte().argsort(dim=1, descending=True, stable=True)[:, :count]
        self.ancestors = self.ancestors.take_along_dim(order[:, None], 2)
        slots = count + max(STEPS_AHEAD * width, count // 4)
        for block, old in enumerate(self.past):
            self.past[block] = new = old.new_empty(*old.shape[:3], slots, old.shape[4])
            new[:, :, :, :count] = old.take_along_dim(order[None, :, None, :, None], 3)

    def drop(self, finished: list[int]) -> list[int]:
        """Move the last utterances into the rows of `finished`. Returns each row's former row."""
        count = len(self.frames) - len(finished)
        movers = [row for row in range(count, len(self.frames)) if row not in finished]
        order = [*range(count)]
        for hole, mover in zip(finished, movers, strict=False):
            order[hole] = mover
            for x in (*self.memory, *self.past):
                x[:, hole] = x[:, mover]
        self.memory, self.past = ([x[:, :count] for x in own] for own in (self.memory, self.past))
        self.frames, self.ancestors = self.frames[order], self.ancestors[order]
        return order
