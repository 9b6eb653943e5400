"""Detect a clear mismatch of case or punctuation between references and hypotheses."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Self

# English prose has about 3 capitals and 2 punctuation marks in 100 characters.
RARE = 0.005
MISMATCH_RATIO = 4  # between the two sides' frequencies
# Unpunctuated transcripts have these too: "don't", "états-unis", "50%", "3.5", and <unk>'s mark.
_NOT_A_MARK = re.compile(
    r"['\N{RIGHT SINGLE QUOTATION MARK}\-%\N{DOUBLE QUESTION MARK}]|(?<=\d)[.,:](?=\d)"
)


@dataclass(frozen=True)
class Style:
    """Counts of characters, which add up across batches and ranks."""

    characters: int = 0
    upper: int = 0
    lower: int = 0
    marks: int = 0

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        categories: Counter[str] = Counter()
        for character, count in Counter(_NOT_A_MARK.sub("", "".join(texts))).items():
            categories[unicodedata.category(character)] += count
        marks = sum(count for name, count in categories.items() if name.startswith("P"))
        return cls(categories.total(), categories["Lu"], categories["Ll"], marks)

    def __add__(self, other: "Style") -> "Style":
        return Style(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def upper_fraction(self) -> float:
        return self.upper / max(self.upper + self.lower, 1)

    @property
    def mark_fraction(self) -> float:
        return self.marks / max(self.characters, 1)

    @property
    def case(self) -> str | None:
        """None for a script that has no case."""
        if not self.upper + self.lower:
            return None
        if self.upper_fraction < RARE:
            return "lower"
        return "upper" if self.upper_fraction > 0.9 else "mixed"

    def differs_in_case(self, other: "Style") -> bool:
        if self.case is None or other.case is None or self.case == other.case:
            return False
        less, more = sorted([self.upper_fraction, other.upper_fraction])
        return more > MISMATCH_RATIO * less or 1 - less > MISMATCH_RATIO * (1 - more)

    def is_punctuated_unlike(self, other: "Style") -> bool:
        least = max(RARE, MISMATCH_RATIO * other.mark_fraction)
        return other.characters > 0 and self.mark_fraction > least

    def beyond(self, other: "Style") -> list[str]:
        """Which of punctuation and capitalisation this has, and `other` clearly lacks."""
        has = {
            "punctuation": self.is_punctuated_unlike(other),
            "capitalisation": self.case == "mixed" and self.differs_in_case(other),
        }
        return [name for name, is_beyond in has.items() if is_beyond]


def mismatch(references: Style, others: Style, name: str = "hypotheses") -> str | None:
    """A clause that says how the two clearly differ, if they do. `name` is that of `others`."""
    clauses = []
    if references.differs_in_case(others):
        clauses.append(
            f"the references are in {references.case} case and the {name} in {others.case} case"
        )
    if references.is_punctuated_unlike(others):
        clauses.append("only the references are punctuated")
    if others.is_punctuated_unlike(references):
        clauses.append(f"only the {name} are punctuated")
    return ", and ".join(clauses) or None
