"""The values that travel between the parts of asrkit."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class Padded:
    """Sequences of unequal length: audio, features, encoder states or tokens.

    `lengths` stays on the host wherever `values` goes, so reading it never waits for a GPU.

    Args:
        values: (B, T, ...), each sequence followed by its padding.
        lengths: (B,) int64, on the CPU.
    """

    values: Tensor
    lengths: Tensor

    @classmethod
    def stack(cls, sequences: Sequence[Tensor]) -> Self:
        """Pad one or more `sequences`, each (T, ...), with zeros to the longest."""
        lengths = torch.tensor([len(sequence) for sequence in sequences])
        return cls(pad_sequence(list(sequences), batch_first=True), lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def mask(self) -> Tensor:
        """(B, T), true where `values` holds data, on the device of `values`."""
        device = self.values.device
        positions = torch.arange(self.values.shape[1], device=device)
        return positions < self.lengths.to(device, non_blocking=True)[:, None]

    def unbind(self) -> list[Tensor]:
        """Each sequence without its padding, (length, ...)."""
        return [row[:n] for row, n in zip(self.values, self.lengths.tolist(), strict=True)]

    def twice(self) -> Self:
        """The batch followed by a copy of itself, as CR-CTC's two views."""
        return type(self)(torch.cat([self.values] * 2), self.lengths.repeat(2))

    def with_values(self, values: Tensor) -> Self:
        """Other `values` (B, T, ...) with the same lengths."""
        return replace(self, values=values)

    def to(self, device: torch.device) -> Self:
        """Move the values, and not the lengths, to `device`."""
        return self.with_values(self.values.to(device, non_blocking=device.type == "cuda"))

    def pin_memory(self) -> Self:
        """Pin the values, as a `DataLoader` does for a faster copy to a GPU."""
        return self.with_values(self.values.pin_memory())


@dataclass(frozen=True)
class Prompt:
    """What a model is asked to do with one utterance."""

    tokens: tuple[int, ...]  # that start an attention decoder's sequence, or a language's id
    source_lang: str
    target_lang: str
    no_text: tuple[int, ...] = ()  # the tokens that stand for an empty text after this prompt

    @property
    def translates(self) -> bool:
        return self.source_lang != self.target_lang


@dataclass(frozen=True)
class Pronunciations:
    """A transcript word by word, for the losses that sum over several token sequences."""

    words: list[list[list[int]]]  # each word's one or more token sequences, none of them empty
    silence: int | None = None  # a token that may come at the start and after each word
    spaces: frozenset[int] = frozenset()  # the tokens that mark a word's start and spell nothing


@dataclass(frozen=True)
class Batch:
    """Utterances ready for the model. It is empty if none of its audio could be read.

    Args:
        audio: (B, samples) float32, or stored features (B, frames, width).
        tokens: (B, U) int64. U is 0 where no tokenizer was given.
        texts: The manifest's own transcripts, which scoring uses.
        ids: Each utterance's id.
        rows: Their positions in the dataset, to restore input order.
        unreadable: The reason for each row that was skipped, by its position.
        clamped: The rows that ran just past their file's end.
        fields: Each row's other fields, such as `language`.
        differing_channels: The recordings whose channels hold different speech, and were averaged.
        prompts: Each row's prompt, which training makes from `fields`, if the model takes one.
        prompt_targets: How many of the prompts' tokens the loss includes.
    """

    audio: Padded
    tokens: Padded
    texts: list[str]
    ids: list[str]
    rows: list[int]
    unreadable: dict[int, str] = field(default_factory=dict)
    clamped: list[int] = field(default_factory=list)
    fields: list[dict[str, Any]] = field(default_factory=list)
    differing_channels: set[str] = field(default_factory=set)
    prompts: list[Prompt] = field(default_factory=list)
    prompt_targets: int = 0

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def count(self) -> int:
        """What its loss is a mean over: tokens, plus one an utterance for its end."""
        return int(self.tokens.lengths.sum()) + len(self) + self.prompt_targets

    def sum_over_transcripts(self, losses: Tensor) -> Tensor:
        """Sum `losses` (B,) without the translations, whose words do not follow the audio."""
        if not any(prompt.translates for prompt in self.prompts):
            return losses.sum()
        translates = torch.tensor([prompt.translates for prompt in self.prompts])
        return losses.masked_fill(translates.to(losses.device, non_blocking=True), 0.0).sum()

    def twice(self) -> Self:
        """The batch followed by a copy of itself, as CR-CTC's two views."""
        lists: dict[str, Any] = {
            x: 2 * getattr(self, x) for x in ("texts", "ids", "rows", "fields", "prompts")
        }
        return replace(self, audio=self.audio.twice(), tokens=self.tokens.twice(), **lists)

    def to(self, device: torch.device) -> Self:
        """Move the audio and the tokens to `device`. Their lengths stay on the CPU."""
        return replace(self, audio=self.audio.to(device), tokens=self.tokens.to(device))

    def pin_memory(self) -> Self:
        """Pin the audio and the tokens, as a `DataLoader` does for a faster copy to a GPU."""
        return replace(self, audio=self.audio.pin_memory(), tokens=self.tokens.pin_memory())


@dataclass(frozen=True)
class Hypothesis:
    """What a decoder found for one utterance. The lists have one entry a token."""

    tokens: list[int]
    frames: list[int]  # the encoder frame at which each token was emitted; empty if unknown
    log_probs: list[float]  # a search's are among the tokens alone, and an alignment's with blank
    score: float  # log-probability, blanks included: of its path, or of all that a beam has merged
    runners_up: list["Hypothesis"] = field(default_factory=list)  # of a beam, best first
    fault: str | None = None  # why it is no proper text, as "it ran to the length limit"
    # With a lexicon, phones do not say which words they spell, so the search gives these two.
    words: list[tuple[str, slice]] | None = None  # each with its slice of `tokens`
    greedy: "Hypothesis | None" = None  # the phones that greedy search finds without the lexicon
