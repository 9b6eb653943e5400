"""The phone error rate, against the closest of a reference's pronunciations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from asrkit.types import Pronunciations

ERROR = 2**31  # a path costs this for each error, less 1 for each phone of its reference


@dataclass(frozen=True)
class PhoneErrors:
    errors: int = 0
    reference_length: int = 0

    @classmethod
    def between(cls, reference: Pronunciations, hypothesis: Sequence[int]) -> Self:
        """Silence is left out of both. Of equally close references, the longest is taken."""
        found = np.array([x for x in hypothesis if x != reference.silence], np.int64)
        costs = insertions = ERROR * np.arange(len(found) + 1, dtype=np.int64)

        def after(costs: np.ndarray, phones: list[int]) -> np.ndarray:
            """Levenshtein's rows: `costs` has one entry for each prefix of the hypothesis."""
            for phone in (x for x in phones if x != reference.silence):
                matched, costs = costs[:-1] + ERROR * (found != phone), costs + ERROR
                costs[1:] = np.minimum(costs[1:], matched)
                costs = np.minimum.accumulate(costs - insertions) + insertions - 1
            return costs

        for alternatives in reference.words:
            costs = np.min([after(costs, phones) for phones in alternatives], axis=0)
        negated_errors, length = divmod(-int(costs[-1]), ERROR)
        return cls(-negated_errors, length)

    def __add__(self, other: "PhoneErrors") -> "PhoneErrors":
        return PhoneErrors(
            self.errors + other.errors, self.reference_length + other.reference_length
        )

    @property
    def rate(self) -> float:
        return self.errors / max(self.reference_length, 1)
