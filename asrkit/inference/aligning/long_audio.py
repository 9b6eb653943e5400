"""Cut a recording and its text into chunks that can be aligned, and join their alignments."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import regex

from asrkit.cjk import UNSPACED
from asrkit.data.records import Utterance
from asrkit.inference.transcript import Outcome, Span, Transcript, Word
from asrkit.inference.words import UNIT
from asrkit.limits import LONGEST_UTTERANCE_SECONDS
from asrkit.text.matching import Match, between, match_words

ANCHOR_WORDS = 3  # in a row; fewer agree by chance
LEAST_ANCHORED = 0.05  # of the words of the shorter side; less is another recording's text
PASSAGE_WORDS = 4  # by which the two sides differ between anchors
MARGIN = 0.5  # the most seconds beside an anchor's first or last word
LONG_PAUSE = 3.0  # seconds. No chunk spans one that it need not, or words would stray into it


class Cut(NamedTuple):
    time: float
    place: int  # in the text, in characters
    pause: float = 0.0  # its seconds
    is_required: bool = False


def cut_at_anchors(utterance: Utterance, heard: Sequence[Word], window: float) -> list[Utterance]:
    """Chunks of up to `window` seconds, or longer where text and hypothesis do not agree.

    They cover all the speech and all the text. There are none if the two hardly agree anywhere.
    """
    if not utterance.text:  # no mismatch: as in a short row, there is only nothing to align
        return [utterance]
    if not (cuts := anchor_cuts(utterance, heard)):
        return []
    cuts.append(Cut(utterance.duration, len(utterance.text), is_required=True))
    chosen, first = [Cut(0.0, 0)], 0
    while first < len(cuts):
        low, high = (
            bisect_right(cuts, chosen[-1].time + seconds, first, key=lambda cut: cut.time)
            for seconds in (window / 3, window)
        )
        best = max(range(low, high), key=lambda n: cuts[n].pause, default=max(first, high - 1))
        best = next((n for n in range(first, high) if cuts[n].is_required), best)
        chosen.append(cuts[best])
        first = best + 1
    chunks, starts = [], [word.start or 0.0 for word in heard]
    for (start, first, *_), (end, stop, *_) in pairwise(chosen):
        if own := heard[bisect_left(starts, start) : bisect_left(starts, end)]:
            start = max(start, (own[0].start or 0.0) - LONG_PAUSE)
            end = min(end, (own[-1].end or 0.0) + LONG_PAUSE)
        chunks.append(utterance.part(start, end)._replace(text=utterance.text[first:stop].strip()))
    return chunks


def anchor_cuts(utterance: Utterance, heard: Sequence[Word]) -> list[Cut]:
    """Within and at both ends of each anchor: a run of words that text and hypothesis share."""
    places, written = zip(*units(utterance.text), (len(utterance.text), ""), strict=True)
    anchors = anchors_of(written[:-1], [word.word for word in heard])
    if sum(map(len, anchors)) < LEAST_ANCHORED * min(len(written), len(heard)):
        return []
    # A passage that only one side has is cut off, or it would take its neighbours' frames.
    edges = [Match(range(0), range(0)), *(x for run in anchors for x in (run[0], run[-1]))]
    edges.append(Match(*(range(end, end) for end in (len(written) - 1, len(heard)))))
    gaps = map(between, edges[::2], edges[1::2])
    is_passage = [abs(len(ours) - len(theirs)) >= PASSAGE_WORDS for ours, theirs in gaps]
    ends = [0.0, *(word.end or 0.0 for word in heard)]
    starts = [*(word.start or 0.0 for word in heard), utterance.duration]

    def around(unit: int, word: int, is_required: bool = False) -> tuple[Cut, Cut]:
        """Before a unit of the text, at either end of the pause before a word that was heard."""
        middle, pause = (ends[word] + starts[word]) / 2, starts[word] - ends[word]
        cut = Cut(middle, places[unit], pause, is_required or pause > LONG_PAUSE)
        early, late = min(middle, ends[word] + MARGIN), max(middle, starts[word] - MARGIN)
        return cut._replace(time=early), cut._replace(time=late)

    cuts = []
    for run, (before, after) in zip(anchors, pairwise(is_passage), strict=True):
        cuts.append(around(run[0].reference.start, run[0].hypothesis.start, before)[1])
        for match in run[1:]:
            early, late = around(match.reference.start, match.hypothesis.start)
            cuts += [early, late] if late.is_required else [late]
        cuts.append(around(run[-1].reference.stop, run[-1].hypothesis.stop, after)[0])
    return cuts


def anchors_of(written: Sequence[str], heard: Sequence[str]) -> list[list[Match]]:
    runs: list[list[Match]] = []
    for match in match_words(written, heard):
        if not runs or any(between(runs[-1][-1], match)):
            runs.append([])
        runs[-1].append(match)
    return [run for run in runs if len(run) >= ANCHOR_WORDS]


def units(text: str) -> Iterator[tuple[int, str]]:
    """Each word, or in a script without spaces each character, with its place in `text`."""
    for word in regex.finditer(r"\S+", text):
        parts = UNIT.finditer(text, *word.span()) if UNSPACED.search(word[0]) else [word]
        yield from ((part.start(), part[0]) for part in parts)


def is_alignable(chunk: Utterance) -> bool:
    return bool(chunk.text) and 0 < chunk.duration <= LONGEST_UTTERANCE_SECONDS


def joined(
    utterance: Utterance,
    chunks: Sequence[Utterance],
    found: Mapping[int, Outcome],
    heard: Sequence[Word],
    *,
    otc: bool,
) -> Transcript:
    """The words of a chunk that could not be aligned have no times. `found` is by chunk."""
    parts = []
    for number, chunk in enumerate(chunks):
        start, aligned = chunk.offset - utterance.offset, found.get(number)
        if not isinstance(aligned, Transcript):
            words = [Word(word, None, None, 0.0, otc) for _, word in units(chunk.text)]
            speech = [x for x in heard if otc and 0 <= (x.start or 0.0) - start < chunk.duration]
            spans = [Span(speech[0].start or 0.0, speech[-1].end or 0.0)] if speech else []
            untranscribed = [span.later_by(-start) for span in spans]
            aligned = Transcript("", chunk.text, words, untranscribed=untranscribed)
        parts.append((start, aligned))
    return replace(Transcript.join(utterance.id, parts), text=utterance.text)
