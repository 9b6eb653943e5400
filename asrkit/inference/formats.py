"""Transcripts as text, JSON, subtitles or CTM."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from itertools import groupby, pairwise
from typing import Any
from urllib.parse import quote

import numpy as np

from asrkit.data.records import Utterance
from asrkit.errors import UserError
from asrkit.inference.subtitles import Part, parts_of, subtitles
from asrkit.inference.transcript import Outcome, Transcript, describe_fault
from asrkit.logs import CONTROL_CHARACTERS, as_json, printable

log = logging.getLogger(__name__)

SUBTITLES = ("srt", "vtt")
TIMED = (*SUBTITLES, "ctm")  # the formats that cannot do without word times
LEFT_OUT_IF_EMPTY = ("nbest", "left_out", "fault", "phones", "unsupported", "untranscribed")
# A space ends a field, and ;; starts a comment.
NOT_IN_A_CTM_ID = re.compile(rf"\s|^;|{CONTROL_CHARACTERS.pattern}")


def render(outcomes: Iterable[Outcome], utterances: Iterable[Utterance], kind: str) -> list[str]:
    """The parts of a file in the format `kind`, from one outcome for each utterance."""
    rows: Iterable[tuple[Outcome, Utterance]] = zip(outcomes, utterances, strict=True)
    if kind in TIMED:
        rows = [(x if isinstance(x, UserError) else with_times(x, u.duration), u) for x, u in rows]
    if kind in SUBTITLES:
        return [subtitles(words_by_channel(rows), kind)]
    if kind == "ctm":
        return ctm([(x, utterance) for x, utterance in rows if isinstance(x, Transcript)])
    if kind == "jsonl":
        return [as_json(json_row(*row)) + "\n" for row in rows]
    # Only its place identifies a line of text, so a row that failed has an empty one.
    return [lines_of(x, kind) if isinstance(x, Transcript) else "\n" for x, _ in rows]


def complaints(
    outcomes: Iterable[Outcome], utterances: Iterable[Utterance], kind: str
) -> Iterator[str]:
    """A message for each utterance that failed, is faulty, or lacks the times that `kind` needs."""
    for outcome, row in zip(outcomes, utterances, strict=True):
        name = row.origin if row.id == row.origin else f"{row.origin} ({row.id})"
        if isinstance(outcome, UserError):
            yield str(outcome)
        elif outcome.fault:
            yield describe_fault(outcome, name)
        elif kind in TIMED and (count := sum(word.start is None for word in outcome.words)):
            yield (
                f"{name}: {count:,} of its words could not be aligned with the audio, so their "
                f"times in the {kind} file are only evenly spaced. Check them, or choose another "
                "decoding.head."
            )


def with_times(transcript: Transcript, duration: float) -> Transcript:
    """Space each run of words without times evenly, between the timed words around it."""
    words, first = [*transcript.words], 0
    for is_untimed, run in groupby(transcript.words, lambda word: word.start is None):
        stop = first + len([*run])
        if is_untimed:
            start = (words[first - 1].end if first else None) or 0.0
            end = words[stop].start if stop < len(words) else duration
            edges = np.linspace(start, max(start, end or 0.0), stop - first + 1).round(3).tolist()
            for place, (low, high) in enumerate(pairwise(edges), first):
                words[place] = replace(words[place], start=low, end=high)
        first = stop
    return replace(transcript, words=words)


def lines_of(transcript: Transcript, kind: str, channel: int = 1) -> str:
    """For a `kind` of txt or ctm."""
    if kind == "txt":
        return f"{printable(transcript.text)}\n"
    source = f"{NOT_IN_A_CTM_ID.sub('_', transcript.id)} {channel}"
    return "".join(
        f"{source} {w.start:.3f} {w.end - w.start:.3f} {printable(w.word)} {w.confidence:.4f}\n"
        for w in parts_of(transcript, channel)
    )


def json_row(outcome: Outcome, utterance: Utterance) -> dict[str, Any]:
    row: dict[str, Any] = {"id": utterance.id}
    if utterance.offset or not utterance.to_end:
        row |= {"offset": round(utterance.offset, 9), "duration": round(utterance.duration, 9)}
    if channels := utterance.channels:
        row["channel"] = channels[0] if len(channels) == 1 else channels
    if isinstance(outcome, UserError):
        return row | {"text": "", "words": [], "error": str(outcome)}
    return row | asdict(outcome, dict_factory=without_empty)


def without_empty(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {key: x for key, x in items if x or key not in LEFT_OUT_IF_EMPTY}


def ctm(rows: list[tuple[Transcript, Utterance]]) -> list[str]:
    # Clips in Parquet files keep only their base names, and CTM would take those for one recording.
    sources = {(x.id, x.source) for _, x in rows if x.cell and not x.has_own_id}
    shared = {name for name, count in Counter(name for name, _ in sources).items() if count > 1}
    rows = [(replace(own, id=x.unique_id) if x.id in shared else own, x) for own, x in rows]
    names = {transcript.id: transcript.id for transcript, _ in rows}
    if len({NOT_IN_A_CTM_ID.sub("_", name) for name in names}) < len(names):
        log.warning("CTM has _ for a space, which would merge some ids, so they have %20 instead.")
        unsafe = re.compile(f"%|{NOT_IN_A_CTM_ID.pattern}")
        names = {n: unsafe.sub(lambda x: quote(x[0], errors="surrogatepass"), n) for n in names}
    parts = []
    for transcript, utterance in rows:
        # Parts of a file that have no ids share its name, so their times must be the file's.
        shift = 0.0 if utterance.has_own_id else utterance.offset
        words = [word.later_by(shift) for word in transcript.words]
        named = replace(transcript, id=names[transcript.id], words=words)
        parts.append(lines_of(named, "ctm", channel_of(utterance)))
    return parts


def channel_of(utterance: Utterance) -> int:
    """Counted from 1, as in CTM. An average of several is 1."""
    first, *others = utterance.channels or (0,)
    return 1 if others else first + 1


def words_by_channel(rows: Iterable[tuple[Outcome, Utterance]]) -> list[Part]:
    """The words of one recording's utterances, with times from its start."""
    channels: dict[int, list[tuple[float, Transcript]]] = defaultdict(list)
    for outcome, utterance in sorted(rows, key=lambda row: row[1].offset):
        if isinstance(outcome, Transcript):
            channels[channel_of(utterance)].append((utterance.offset, outcome))
    return [part for n, own in channels.items() for part in parts_of(Transcript.join("", own), n)]
