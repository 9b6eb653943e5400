"""The attention head: a Transformer decoder, trained by cross-entropy, that may take a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from asrkit.decoding.attention_beam import beam_attention
from asrkit.decoding.search import MAX_CANDIDATES, Method
from asrkit.heads.base import BuildPart, Forward, Head, HeadLoss
from asrkit.nn.cpu.int8 import uncalibrated
from asrkit.nn.cpu.products import MIN_WEIGHTS
from asrkit.nn.decoder import AttentionDecoder
from asrkit.nn.dispatch import is_plain_linear
from asrkit.nn.model import SpeechModel
from asrkit.settings import BelowOne
from asrkit.text.prompts.canary import END, PADDING
from asrkit.types import Batch, Hypothesis, Padded, Prompt

if TYPE_CHECKING:  # a model is built and trained without SentencePiece
    from asrkit.text.tokenizer import Tokenizer

WIDEST_NEW_HEAD, WIDTH_OF_A_HEAD = 512, 64
# A search's length limit. With frames of 80 ms, it allows twice the characters of fast speech.
TOKENS_A_FRAME, SPARE_TOKENS = 3, 50


@dataclass(frozen=True)
class AttentionOptions:
    label_smoothing: BelowOne = 0.0  # the target's probability that goes to the other classes
    mask_prompt: bool = False


class Attention(Head):
    name = title = "attention"
    by_token = ("embedding.weight", "output_bias")
    one_token_a_frame = False
    Options = AttentionOptions
    takes_prompt = True
    gives_times = False
    can_rescore = True
    format_version = 2

    def __init__(self, module: AttentionDecoder) -> None:
        self.module = module

    @staticmethod
    def build(section: Any, part: BuildPart, input_dim: int, vocabulary_size: int) -> nn.Module:
        return part(section, "attention", input_dim=input_dim, vocabulary_size=vocabulary_size)

    @staticmethod
    def new_section(width: int) -> dict[str, Any]:
        heads = max(2, min(width, WIDEST_NEW_HEAD) // WIDTH_OF_A_HEAD)
        sizes = {"dim": heads * WIDTH_OF_A_HEAD, "heads": heads, "layers": 4}
        return {"_target_": "asrkit.nn.AttentionDecoder", **sizes}

    @staticmethod
    def section_for(section: dict[str, Any], tokenizer: "Tokenizer") -> dict[str, Any]:
        if "max_beam_delta" in section:  # new text may take more tokens than NeMo's limit allows
            section = section | {"max_beam_delta": None}
        if END not in (pieces := tokenizer.pieces):
            return section
        padding = pieces.index(PADDING) if PADDING in pieces else None
        return section | {"end_token": pieces.index(END), "padding_token": padding}

    def outputs(self, encoded: Padded, batch: Batch) -> tuple[Tensor, Padded]:
        """Teacher-forced log-probabilities (B, U, classes), and their targets (B, U)."""
        sequences = self.sequences(batch.tokens, batch.prompts)
        targets = Padded(sequences.values[:, 1:], sequences.lengths - 1)
        return self.module(encoded, sequences.values[:, :-1]), targets

    def starts(self, prompts: Sequence[Prompt], count: int) -> list[tuple[int, ...]]:
        return [prompt.tokens for prompt in prompts] or [(self.module.end,)] * count

    def sequences(self, tokens: Padded, prompts: Sequence[Prompt]) -> Padded:
        """Each utterance's prompt, tokens and end. It reads nothing back from the device."""
        starts, counts = self.starts(prompts, len(tokens)), tokens.lengths.tolist()
        if prompts:
            starts = [
                x.tokens + (() if n else x.no_text) for x, n in zip(prompts, counts, strict=True)
            ]
        outline = [
            [*start, *[-1] * n, self.module.end] for start, n in zip(starts, counts, strict=True)
        ]
        sequences = Padded.stack([*map(torch.tensor, outline)]).to(tokens.values.device)
        if not tokens.values.shape[1]:
            return sequences
        is_text = sequences.values < 0
        places = (is_text.cumsum(1) - 1).clamp(min=0)
        return sequences.with_values(
            tokens.values.gather(1, places).where(is_text, sequences.values)
        )

    def loss(self, options: AttentionOptions, model: SpeechModel) -> HeadLoss:
        return HeadLoss(
            {"attention": (1.0, partial(cross_entropy, options))},
            backend=lambda device: "torch's cross-entropy",
            includes_prompt=not options.mask_prompt,
        )

    def search(
        self, encoded: Padded, method: Method, prompts: Sequence[Prompt]
    ) -> list[Hypothesis]:
        starts = self.starts(prompts, len(encoded))
        limits = [
            self.length_limit(len(start), frames, method)
            for start, frames in zip(starts, encoded.lengths.tolist(), strict=True)
        ]
        return beam_attention(self.module, encoded, starts, limits, method)

    def length_limit(self, prompt: int, frames: int, method: Method) -> int:
        """The most tokens that a search adds to a prompt of this length."""
        longest, delta = self.module.max_length, self.module.max_beam_delta
        if delta is not None and method.beam > 1:
            return min(longest, frames + delta) + 1 - prompt
        return min(longest - prompt, TOKENS_A_FRAME * frames + SPARE_TOKENS)

    def score(
        self, encoded: Tensor, candidates: Sequence[list[int]], prompt: Prompt | None
    ) -> list[float]:
        tokens = Padded.stack([torch.tensor(x, dtype=torch.int64) for x in candidates])
        prompts = [prompt] * len(candidates) if prompt else []
        sequences = self.sequences(tokens.to(encoded.device), prompts)
        values, first = sequences.values, len(prompt.tokens) if prompt else 1
        size = max(1, MAX_CANDIDATES // (values.shape[1] * len(self.module.output_bias)))
        log_probs = [
            self.module(Padded.stack([encoded]), x[:, :-1]).gather(2, x[:, 1:, None])[..., 0]
            for x in values.split(size)
        ]
        counted = torch.cat(log_probs).where(sequences.mask()[:, 1:], 0.0)
        return counted[:, first - 1 :].sum(1).tolist()

    def quantize(self) -> None:
        """A search reads the blocks' matrices for each token, so their size sets its speed."""
        for name, layer in [*self.module.blocks.named_modules()]:
            weight: Any = getattr(layer, "weight", None)
            if is_plain_linear(layer) and weight.numel() >= MIN_WEIGHTS:
                bias: Any = layer.bias
                self.module.blocks.set_submodule(name, uncalibrated(weight, bias))


def cross_entropy(options: AttentionOptions, forward: Forward, batch: Batch, step: int) -> Tensor:
    log_probs, targets = forward.outputs["attention"]
    losses = -log_probs.gather(2, targets.values[..., None])[..., 0]
    if smoothing := options.label_smoothing:
        others = (-log_probs.sum(2) - losses) / (log_probs.shape[2] - 1)
        losses = (1 - smoothing) * losses + smoothing * others
    counted = targets.mask()
    if options.mask_prompt and batch.prompts:
        lengths = torch.tensor([len(prompt.tokens) - 1 for prompt in batch.prompts])
        counted &= ~Padded(targets.values, lengths).mask()
    return losses.where(counted, 0.0).sum()


HEAD: type[Head] = Attention
