"""The `segment` keys as typed values. See `configs/segment.yaml`."""

from dataclasses import dataclass

from asrkit.settings import Fraction, NonNegative, Positive


@dataclass(frozen=True)
class SegmentOptions:
    transcripts: bool
    min_duration: NonNegative
    max_duration: Positive
    min_pause: NonNegative
    padding: NonNegative
    tolerance: Fraction
    max_cer: Fraction

    def __post_init__(self) -> None:
        if self.min_duration >= self.max_duration:
            raise ValueError(
                f"min_duration ({self.min_duration:g}) leaves no room below max_duration "
                f"({self.max_duration:g}). Change one of them"
            )
