"""How much audio was kept, how much was dropped, and why."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any


class Reason(Enum):
    NO_SPEECH = "pauses, and sound in which no word was recognised"
    UNWRITTEN = "speech that is not in the transcript"
    DIFFERS = "speech that differs from the transcript (see segment.tolerance and segment.max_cer)"
    TOO_LONG = "speech with no pause to cut at (see segment.max_duration and segment.min_pause)"
    TOO_SHORT = "speech that is too short alone (see segment.min_duration)"
    FAILED = "recordings that failed"


@dataclass
class Tally:
    """Times are in seconds."""

    recordings: int = 0
    pseudo_labelled: int = 0  # recordings
    failed: int = 0
    segments: int = 0
    kept: float = 0.0
    dropped: dict[Reason, float] = field(default_factory=lambda: dict.fromkeys(Reason, 0.0))
    words: int = 0  # of the transcripts
    words_kept: int = 0
    decoding: float = 0.0
    matching: float = 0.0  # with reading the transcripts and finding the pauses

    def __add__(self, other: "Tally") -> "Tally":
        sums = {key: x + getattr(other, key) for key, x in vars(self).items() if key != "dropped"}
        return Tally(**sums, dropped={x: self.dropped[x] + other.dropped[x] for x in Reason})

    def summary(self) -> dict[str, Any]:
        return {
            "recordings": self.recordings,
            "pseudo_labelled": self.pseudo_labelled,
            "failed": self.failed,
            "segments": self.segments,
            "hours_kept": self.kept / 3600,
            "hours_dropped": {x.name.lower(): self.dropped[x] / 3600 for x in Reason},
            "words": self.words,
            "words_kept": self.words_kept,
            "decoding_seconds": self.decoding,
            "matching_seconds": self.matching,
        }

    def describe(self) -> str:
        dropped = sum(self.dropped.values())
        reasons = sorted(self.dropped.items(), key=lambda pair: -pair[1])
        total, matched = self.kept + dropped, self.recordings - self.pseudo_labelled - self.failed

        def amount(seconds: float) -> str:
            share = seconds / total if total else 0  # a missing file has no duration
            return f"{seconds / 3600:,.{2 if total >= 3600 else 4}f} hours ({share:.1%})"

        lines = [
            f"Recordings: {matched:,} matched with a transcript, {self.pseudo_labelled:,} "
            f"pseudo-labelled, {self.failed:,} failed.",
            f"Kept {amount(self.kept)} in {self.segments:,} segment{'s' * (self.segments != 1)}.",
            f"Dropped {amount(dropped)}{':' if dropped else '.'}",
            *(f"  {amount(x)} of {reason.value}" for reason, x in reasons if x > 0),
        ]
        if self.words:
            lines[1] += f" They hold {self.words_kept:,} of the transcripts' {self.words:,} words."
        return "\n".join(lines)
