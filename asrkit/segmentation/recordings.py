"""Decode recordings and cut them, a few hours at a time, so that memory does not grow."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from more_itertools import constrained_batches

from asrkit.data.audio.vad import measure_levels
from asrkit.data.corpus import Corpus
from asrkit.data.readers.nemo import manifest_line
from asrkit.data.records import RowError, Utterance
from asrkit.errors import UserError
from asrkit.heads import default_aligner, heads_of
from asrkit.inference.aligning.refusals import NO_ALIGNER
from asrkit.inference.prompts import asks_for, to_transcribe
from asrkit.inference.recognizer import Recognizer
from asrkit.inference.transcript import OF_A_HYPOTHESIS, Outcome, describe_fault
from asrkit.segmentation.loose_text import Written, transcript_of
from asrkit.segmentation.options import SegmentOptions
from asrkit.segmentation.segments import Segment, find_segments
from asrkit.segmentation.tally import Reason, Tally

log = logging.getLogger(__name__)

NAMED = 5  # recordings, in a message
SECONDS_AT_ONCE = 2 * 3600  # for each rank: enough to batch short recordings by length


class Result(NamedTuple):
    """Of one recording."""

    lines: bytes  # of the manifest
    tally: Tally
    failure: UserError | None = None


def refuse_unfit(recognizer: Recognizer, corpora: Sequence[Corpus]) -> None:
    """A model or a prompt that gives no times in the audio."""
    if recognizer.feature_format:
        raise UserError(
            "`segment` cuts audio, and MODEL takes stored features. Give another MODEL."
        )
    if default_aligner(heads_of(recognizer.model)) is None:
        raise UserError(f"`segment` needs word times, and {NO_ALIGNER}, or give another MODEL.")
    recognizer.check_prompts(corpora)
    for row in chain(*corpora) if recognizer.prompter.format else ():
        if (prompt := recognizer.prompts.prompt(row.fields, row.origin)) and prompt.translates:
            raise UserError(
                f"{asks_for(prompt, row.origin)}, which has no word times, and `segment` needs "
                f"them. To cut the speech, {to_transcribe(prompt, row.fields)}."
            )


def segment_corpora(
    recognizer: Recognizer, corpora: Sequence[Corpus], options: SegmentOptions
) -> Iterator[Result]:
    """In input order. Every rank calls this, and gets every result."""
    limit = SECONDS_AT_ONCE * len(recognizer.ranks)
    rows = chain(*corpora)
    for group in constrained_batches(rows, limit, get_len=_seconds, strict=False):
        yield from _segment_group(recognizer, group, options)


def _seconds(recording: Utterance) -> int:
    return int(recording.duration) + 1


def _segment_group(
    recognizer: Recognizer, group: Sequence[Utterance], options: SegmentOptions
) -> Iterable[Result]:
    ranks = recognizer.ranks
    results: dict[int, Result] = {}
    transcripts: dict[int, Written | None] = {}
    started = time.perf_counter()
    for n in range(len(group))[ranks.shard]:  # first, so that a bad one costs no decoding
        try:
            transcripts[n] = transcript_of(group[n]) if options.transcripts else None
        except UserError as error:
            results[n] = _failed(group[n], error)
    unwritten = ranks.merge({n: group[n].origin for n, x in transcripts.items() if not x})
    if unwritten and options.transcripts and ranks.is_rank_zero:
        log.info(_describe_unwritten([unwritten[n] for n in sorted(unwritten)]))
    unusable, read = ranks.merge(results), time.perf_counter()
    saved = recognizer.journal.seconds_saved
    usable = [n for n in range(len(group)) if n not in unusable]
    dataset = recognizer.dataset_of([Corpus.of(group[n]._replace(text="") for n in usable)])
    outcomes = dict(zip(usable, recognizer.transcribe_rows(dataset) if usable else [], strict=True))
    decoded = time.perf_counter()
    for n, transcript in recognizer.bar(transcripts.items(), desc="Cutting", unit=" files"):
        try:
            results[n] = _segmented(group[n], outcomes[n], transcript, options)
        except UserError as error:
            results[n] = _failed(group[n], error)
    results = ranks.merge(results)
    # The time that a killed job took for the hypotheses which are reused counts too.
    results[0].tally.decoding = decoded - read + recognizer.journal.seconds_saved - saved
    results[0].tally.matching = time.perf_counter() - decoded + read - started
    return [results[n] for n in range(len(group))]


def _describe_unwritten(names: list[str]) -> str:
    """A transcript with another name, such as talk.en.srt, must not go unnoticed."""
    more = f" and {len(names) - NAMED:,} more" if len(names) > NAMED else ""
    return (
        f"Pseudo-labels for {', '.join(names[:NAMED])}{more}: no text was given, and no .txt, .srt "
        "or .vtt file has the audio's name."
    )


def _segmented(
    recording: Utterance, outcome: Outcome, transcript: Written | None, options: SegmentOptions
) -> Result:
    if isinstance(outcome, UserError):
        raise outcome
    if outcome.fault and not transcript:  # with one, the faulty words are simply not matched
        raise UserError(describe_fault(outcome, recording.origin))
    try:
        levels = measure_levels(recording) if outcome.words else np.zeros(0)
    except RowError as error:
        raise UserError(f"{recording.origin}: {error}") from error
    segments, tally = find_segments(outcome, transcript, levels, recording.duration, options)
    return Result(b"".join(manifest_line(_row(recording, x)) for x in segments), tally)


def _row(recording: Utterance, segment: Segment) -> Utterance:
    part = recording.part(segment.start, segment.end)
    fields = {key: x for key, x in (recording.fields or {}).items() if key not in OF_A_HYPOTHESIS}
    return part._replace(
        id=f"{part.id}-{round(1000 * segment.start):08}" if part.has_own_id else part.id,
        offset=round(part.offset, 6),
        text=segment.text,
        fields=fields | {"pred_text": segment.pred_text, "confidence": segment.confidence},
    )


def _failed(recording: Utterance, error: UserError) -> Result:
    tally = Tally(recordings=1, failed=1)
    tally.dropped[Reason.FAILED] = recording.duration
    return Result(b"", tally, error)
