"""Cut one recording into segments, given its hypothesis, its levels and any transcript."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from asrkit.data.audio.levels import SYLLABLE, smoothed
from asrkit.errors import UserError
from asrkit.inference.subtitles import CLOSING
from asrkit.inference.transcript import Transcript, mean_confidence
from asrkit.segmentation.agreement import agreements, is_same_speech
from asrkit.segmentation.loose_text import LooseText, Written, ends_sentence
from asrkit.segmentation.options import SegmentOptions
from asrkit.segmentation.phrases import Phrase, find_phrases, timed_words, with_text
from asrkit.segmentation.tally import Reason, Tally
from asrkit.text.matching import letters_of

LONGEST_GAP = 1.0  # seconds between padded phrases. More may hide speech that was not recognised
# Costs, beside the square of each segment's duration over the longest, which favours even lengths.
PER_SEGMENT, PER_SECOND_DROPPED, INSIDE_CLAUSE, INSIDE_SENTENCE = 0.05, 10.0, 0.6, 0.3


@dataclass(frozen=True)
class Segment:
    start: float  # in seconds from the start of the recording's row
    end: float
    text: str
    pred_text: str
    confidence: float


def find_segments(
    hypothesis: Transcript,
    source: Written | None,
    levels: np.ndarray,
    duration: float,
    options: SegmentOptions,
) -> tuple[list[Segment], Tally]:
    """Without a transcript the text is the hypothesis. That of other speech raises `UserError`."""
    words, found = timed_words(hypothesis, duration), []
    transcript = source and LooseText.of(source.text, [x.word for x in words])
    written = transcript.words if transcript else []
    if source:
        found = agreements(written, words, options.tolerance)
        if not is_same_speech(found, len(written), len(words)):
            raise UserError(
                f"{source.name}: this transcript does not match its recording: next to none of "
                f"its {len(written):,} words are among the {len(words):,} that were recognised, in "
                "order. Check that it is of this recording, and that MODEL knows the language."
            )
    phrases = []
    if words:
        phrases = find_phrases(words, found, smoothed(levels, SYLLABLE), duration, options)
    if transcript:
        phrases = [*with_text(phrases, found, transcript)]

    def heard(places: range) -> str:
        return "".join(words[n].gap + words[n].word for n in places).strip()

    texts = [
        transcript.excerpt(x.written) if transcript and x.written else heard(x.heard)
        for x in phrases
    ]
    segments, kept = [], set[int]()
    for group in best_groups(phrases, texts, options):
        first, last = phrases[group[0]], phrases[group[-1]]
        text = pred_text = heard(range(first.heard.start, last.heard.stop))
        if transcript:
            text = transcript.excerpt(range(first.written.start, last.written.stop))
        confidence = mean_confidence(words[first.heard.start : last.heard.stop])
        times = round(first.start, 3), round(last.end, 3)
        segments.append(Segment(*times, text, pred_text, confidence))
        kept.update(group)
    tally = Tally(1, int(not transcript), segments=len(segments), words=len(written))
    tally.kept = sum(segment.end - segment.start for segment in segments)
    for n, phrase in enumerate(phrases):
        if n in kept:
            tally.words_kept += len(phrase.written)
        else:
            tally.dropped[_why_dropped(phrase, options)] += phrase.end - phrase.start
    speech = tally.kept + sum(tally.dropped.values())
    tally.dropped[Reason.NO_SPEECH] = max(0.0, round(duration - speech, 2))
    return segments, tally


def best_groups(
    phrases: Sequence[Phrase], texts: Sequence[str], options: SegmentOptions
) -> list[range]:
    """The runs of phrases that make the segments of least cost, by dynamic programming."""
    letters = [len(letters_of(text.split())) for text in texts]
    costs, firsts = [0.0], list[int | None]()  # of the best cuts up to each phrase
    for last, phrase in enumerate(phrases):
        least, choice = costs[-1] + PER_SECOND_DROPPED * (phrase.end - phrase.start), None
        ending = PER_SEGMENT + cost_of_cut(phrase, texts[last])
        for first in _possible_starts(phrases, letters, last, options):
            length = (phrase.end - phrases[first].start) / options.max_duration
            if (cost := costs[first] + length**2 + ending) < least:
                least, choice = cost, first
        costs.append(least)
        firsts.append(choice)
    groups, stop = [], len(phrases)
    while stop:
        if (start := firsts[stop - 1]) is not None:
            groups.append(range(start, stop))
        stop = stop - 1 if start is None else start
    return groups[::-1]


def cost_of_cut(phrase: Phrase, text: str) -> float:
    """After `phrase`, which has this text. A longer pause costs less."""
    if ends_sentence(text):
        return 0.0
    cost = INSIDE_SENTENCE if CLOSING.fullmatch(text[-1]) else INSIDE_CLAUSE
    return cost * math.exp(-2 * phrase.pause)


def _possible_starts(
    phrases: Sequence[Phrase], letters: list[int], last: int, options: SegmentOptions
) -> Iterator[int]:
    """The phrases at which a segment may start, if it ends with the phrase `last`."""
    errors = length = 0
    for first in range(last, -1, -1):
        phrase, duration = phrases[first], phrases[last].end - phrases[first].start
        if phrase.fault or duration > options.max_duration:
            return
        if first < last and not _continues(phrase, phrases[first + 1]):
            return
        errors, length = errors + phrase.errors, length + letters[first]
        if duration >= options.min_duration and errors <= options.max_cer * length:
            yield first


def _continues(before: Phrase, after: Phrase) -> bool:
    return before.written.stop == after.written.start and after.start - before.end <= LONGEST_GAP


def _why_dropped(phrase: Phrase, options: SegmentOptions) -> Reason:
    if phrase.end - phrase.start > options.max_duration and phrase.fault != Reason.UNWRITTEN:
        return Reason.TOO_LONG  # so much speech nearly always differs somewhere
    return phrase.fault or (Reason.DIFFERS if phrase.errors else Reason.TOO_SHORT)
