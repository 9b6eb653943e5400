"""What `asrkit check` found in one corpus, as text and as JSON."""

from bisect import bisect_right
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, BinaryIO

from tqdm import tqdm

from asrkit.data.audio.downmix import describe_differing
from asrkit.data.readers.nemo import manifest_line
from asrkit.data.records import Problem, Skipped
from asrkit.data.scan import nothing_in, scan
from asrkit.data.validation.check import Checker, RowResult
from asrkit.logs import printable
from asrkit.urls import redacted

EDGES = (0, 1, 2, 3, 5, 8, 12, 16, 20, 30, 60, 300)  # seconds
BAR_WIDTH = 40
MAX_CHARACTERS_SHOWN = 50


@dataclass
class Dropped:
    """The rows that one filter has dropped."""

    bound: float
    utterances: int = 0
    hours: float = 0.0


@dataclass
class Report:
    data: str
    seconds: float = 0.0  # of the usable rows, as the histogram is
    histogram: Counter[int] = field(default_factory=Counter)
    clamped: int = 0
    skipped: int = 0
    differing_channels: set[str] = field(default_factory=set)
    problems: list[Problem] = field(default_factory=list)
    unknown_characters: Counter[str] = field(default_factory=Counter)
    dropped: dict[str, Dropped] = field(default_factory=dict)  # by the filter's key
    unknown_words: Counter[str] = field(default_factory=Counter)

    @property
    def utterances(self) -> int:
        return self.histogram.total()

    def add(self, result: RowResult) -> None:
        if result.problems and isinstance(result.problems[0], Skipped):
            self.skipped += 1
            return
        if result.utterance and result.dropped_by:
            self.dropped[result.dropped_by].utterances += 1
            self.dropped[result.dropped_by].hours += result.utterance.duration / 3600
            return
        self.problems += result.problems
        self.differing_channels |= result.differing_channels
        self.unknown_characters.update(result.unknown_characters)
        self.unknown_words.update(result.unknown_words)
        if result.utterance and not result.problems:
            self.seconds += result.utterance.duration
            self.histogram[bisect_right(EDGES[:-1], result.utterance.duration) - 1] += 1
            self.clamped += result.clamped

    def as_json(self) -> dict[str, Any]:
        return {
            "data": self.data,
            "utterances": self.utterances,
            "hours": self.seconds / 3600,
            "clamped": self.clamped,
            "skipped": self.skipped,
            "dropped": {key: asdict(rows) for key, rows in self.dropped.items()},
            "differing_channels": sorted(self.differing_channels),
            "unknown_characters": dict(self.unknown_characters.most_common()),
            **(
                {"unknown_words": dict(words)}
                if (words := self.unknown_words.most_common())
                else {}
            ),
            "problems": [problem.redacted()._asdict() for problem in self.problems],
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
            low, high = EDGES[bin_ : bin_ + 2]
            lines.append(f"  {low:>3} to {high:>3} s {count:>10,}  {bar}".rstrip())
        lines += [
            f"  Rows that filter.{key}={x.bound:g} drops: {x.utterances:,}, {x.hours:.3f} h"
            for key, x in self.dropped.items()
        ]
        if self.clamped:
            lines.append(f"  Rows that end just past their file, and are clamped: {self.clamped:,}")
        if self.skipped:
            lines.append(f"  Rows that are marked {Skipped.KEY}, and left out: {self.skipped:,}")
        if self.differing_channels:
            lines.append(f"  {describe_differing(self.differing_channels)}")
        for title, unknown in (
            ("Characters that the tokenizer lacks", self.unknown_characters),
            ("Words that the lexicon lacks", self.unknown_words),
        ):
            if common := unknown.most_common(MAX_CHARACTERS_SHOWN):
                listed = ", ".join(f"{text!r} ({count:,})" for text, count in common)
                more = ", ..." if len(unknown) > len(common) else ""
                lines.append(f"  {title}: {listed}{more}")
        return "\n".join(lines)


def check_corpus(
    path: str, checker: Checker, workers: int, good: BinaryIO | None, **keys: Any
) -> Report:
    """Check the DATA at `path`, and write its usable rows to `good` as a NeMo manifest."""
    dropped = {key: Dropped(bound) for key, bound in checker.filters.bounds.items()}
    report = Report(redacted(path), dropped=dropped)
    items = scan(path, strict=True, measure=False, features=checker.features, **keys)
    results = checker.check(items, workers)
    for result in tqdm(results, printable(path), unit=" rows", leave=False, disable=None):
        report.add(result)
        if good and result.utterance and not (result.problems or result.dropped_by):
            good.write(manifest_line(result.utterance))
    if not (report.utterances or report.problems or any(x.utterances for x in dropped.values())):
        raise nothing_in(path, "utterances", report.skipped)
    return report
