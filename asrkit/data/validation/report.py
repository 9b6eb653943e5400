"""What `asrkit check` found in one corpus, as text and as JSON."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from asrkit.data.records import Problem
from asrkit.data.validation.check import Verdict

EDGES = (0, 1, 2, 3, 5, 8, 12, 16, 20, 30, 60, 300)  # seconds
BAR_WIDTH = 40
MOST_CHARACTERS_SHOWN = 50


@dataclass
class Report:
    data: str
    seconds: float = 0.0  # of the usable rows, as the histogram is
    histogram: Counter[int] = field(default_factory=Counter)
    clamped: int = 0
    problems: list[Problem] = field(default_factory=list)
    unknown_characters: Counter[str] = field(default_factory=Counter)

    @property
    def utterances(self) -> int:
        return self.histogram.total()

    def add(self, verdict: Verdict) -> None:
        self.problems += verdict.problems
        self.unknown_characters.update(verdict.unknown_characters)
        if verdict.utterance and not verdict.problems:
            self.seconds += verdict.utterance.duration
            self.histogram[bisect_right(EDGES[:-1], verdict.utterance.duration) - 1] += 1
            self.clamped += verdict.clamped

    def as_json(self) -> dict[str, Any]:
        return {
            "data": self.data,
            "utterances": self.utterances,
            "hours": self.seconds / 3600,
            "clamped": self.clamped,
            "unknown_characters": dict(self.unknown_characters.most_common()),
            "problems": [problem._asdict() for problem in self.problems],
        }

    def __str__(self) -> str:
        lines = [str(problem).replace("\n", r"\n") for problem in self.problems]
        lines.append(
            f"{self.data}: {self.utterances:,} usable utterances, {self.seconds / 3600:.3f} h; "
            f"problems: {f'{len(self.problems):,}' if self.problems else 'none'}"
        )
        for bin_ in range(min(self.histogram, default=0), max(self.histogram, default=-1) + 1):
            count = self.histogram[bin_]
            bar = "#" * -(-BAR_WIDTH * count // max(self.histogram.values()))
            lines.append(
                f"  {EDGES[bin_]:>3} to {EDGES[bin_ + 1]:>3} s {count:>10,}  {bar}".rstrip()
            )
        if self.clamped:
            lines.append(f"  Rows that end just past their file, and are clamped: {self.clamped:,}")
        if common := self.unknown_characters.most_common(MOST_CHARACTERS_SHOWN):
            listed = ", ".join(f"{character!r} ({count:,})" for character, count in common)
            more = ", ..." * (len(self.unknown_characters) > len(common))
            lines.append(f"  Characters that the tokenizer lacks: {listed}{more}")
        return "\n".join(lines)
