"""Word and character errors, as counts that add up across batches, corpora and ranks."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import jiwer


def comparable(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


@dataclass(frozen=True)
class ErrorCounts:
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    reference_length: int = 0

    @classmethod
    def from_alignment(cls, alignment: jiwer.WordOutput | jiwer.CharacterOutput) -> Self:
        length = alignment.hits + alignment.substitutions + alignment.deletions
        return cls(alignment.substitutions, alignment.deletions, alignment.insertions, length)

    def __add__(self, other: "ErrorCounts") -> "ErrorCounts":
        return ErrorCounts(
            self.substitutions + other.substitutions,
            self.deletions + other.deletions,
            self.insertions + other.insertions,
            self.reference_length + other.reference_length,
        )

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def rate(self) -> float:
        """Errors over reference length. With an empty reference, it is the number of errors."""
        return self.errors / max(self.reference_length, 1)


@dataclass(frozen=True)
class Score:
    """The errors in a set of utterances. Characters include the spaces between words."""

    utterances: int = 0
    words: ErrorCounts = field(default_factory=ErrorCounts)
    characters: ErrorCounts = field(default_factory=ErrorCounts)

    @classmethod
    def between(cls, references: Sequence[str], hypotheses: Sequence[str]) -> Self:
        """Compare texts as they are, apart from white space and NFC: case and marks count."""
        if not references and not hypotheses:
            return cls()
        sides = [[*map(comparable, side)] for side in (references, hypotheses)]
        return cls(
            len(references),
            ErrorCounts.from_alignment(jiwer.process_words(sides[0], sides[1])),
            ErrorCounts.from_alignment(jiwer.process_characters(sides[0], sides[1])),
        )

    def __add__(self, other: "Score") -> "Score":
        return Score(
            self.utterances + other.utterances,
            self.words + other.words,
            self.characters + other.characters,
        )
