"""Cut a recording and its text into chunks that can be aligned, and join their alignments."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, starmap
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


class Cut(NamedTuple):
    time: float
    place: int  # in the text, in characters
    pause: float = 0.0  # its seconds
    is_required: bool = False


def cut_at_anchors(utterance: Utterance, heard: Sequence[Word], window: float) -> list[Utterance]:
    """Chunks of up to `window` seconds, or longer where text and hypothesis do not agree.

    They cover all the audio and all the text. There are none if the two hardly agree anywhere.
    """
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
    return [
        utterance.part(a.time, b.time)._replace(text=utterance.text[a.place : b.place].strip())
        for a, b in pairwise(chosen)
    ]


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

    def cut(unit: int, word: int, low: float = 0.0, high: float = math.inf) -> Cut:
        """Before a unit of the text, in the pause before a word of the hypothesis."""
        middle = (ends[word] + starts[word]) / 2
        return Cut(min(max(low, middle), high), places[unit], starts[word] - ends[word])

    cuts = []
    for run, (before, after) in zip(anchors, pairwise(is_passage), strict=True):
        (unit, word), *inner = ((x.reference.start, x.hypothesis.start) for x in run)
        cuts.append(cut(unit, word, low=starts[word] - MARGIN)._replace(is_required=before))
        cuts += starmap(cut, inner)
        unit, word = run[-1].reference.stop, run[-1].hypothesis.stop
        cuts.append(cut(unit, word, high=ends[word] + MARGIN)._replace(is_required=after))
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
    return 0 < chunk.duration <= LONGEST_UTTERANCE_SECONDS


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
