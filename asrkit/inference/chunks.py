"""Long audio's chunks: their joined transcript, and what lies between them."""

import logging
from collections.abc import Callable, Iterator, Sequence

from asrkit.data.records import Utterance
from asrkit.errors import UserError
from asrkit.inference.transcript import Outcome, Transcript

log = logging.getLogger(__name__)

Join = Callable[[str, Sequence[tuple[float, Transcript]], float], Transcript]  # as Transcript.join


def report_left_out(outcomes: list[Outcome], seconds: float) -> None:
    cut = [x for x in outcomes if isinstance(x, Transcript) and x.left_out]
    if cut:
        most, total = max(cut, key=lambda x: x.left_out), sum(x.left_out for x in cut)
        where = f"of which {most.left_out:,.1f} s are " if len(cut) > 1 else ""
        log.info(
            f"The VAD left out {total:,.1f} s of {seconds:,.1f} s as silence, {where}in {most.id}."
        )


def joined(
    utterance: Utterance, chunks: list[Utterance], outcomes: Iterator[Outcome], join: Join
) -> Outcome:
    """Join the next of `outcomes`, one for each chunk. A chunk that failed fails the utterance."""
    own = [(chunk.offset - utterance.offset, next(outcomes)) for chunk in chunks]
    good = [(start, outcome) for start, outcome in own if isinstance(outcome, Transcript)]
    failures = (outcome for _, outcome in own if isinstance(outcome, UserError))
    left_out = utterance.duration - sum(chunk.duration for chunk in chunks)
    return next(failures, None) or join(utterance.id, good, left_out)
