"""Timed words as the cues of a SubRip or WebVTT file."""

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import regex

from asrkit.inference.transcript import Transcript, Word
from asrkit.inference.words import CLUSTER, UNIT
from asrkit.logs import printable

LINE_LENGTH, LINES, LONGEST_CUE, LONGEST_PAUSE = 42, 2, 6.0, 0.8
LINGER = 0.5  # seconds. A word's last token comes before the word has ended
SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}[\p{Pe}\p{Pf}]*$")
CLOSING = regex.compile(r"[\p{Terminal_Punctuation}\p{Pe}\p{Pf}]+")
WORD_JOINER = "\N{WORD JOINER}"


@dataclass(frozen=True)
class Part(Word):
    """What a line never breaks inside."""

    start: float
    end: float
    gap: str = " "  # before it, which is nothing in a script without spaces
    channel: int = 1


def parts_of(transcript: Transcript, channel: int) -> Iterator[Part]:
    """Its words, which all have times, with the spaces that its text has between them."""
    word_starts, place = {0, *accumulate(map(len, transcript.text.split()))}, 0
    for word in transcript.words:
        yield Part(**vars(word), gap=" " * (place in word_starts), channel=channel)
        place += len(word.word)


def subtitles(words: Sequence[Word], kind: str) -> str:
    """The whole file, for a `kind` of srt or vtt. The words of one channel come together."""
    cues, timed = list(_cues(_fitted(Part(**vars(word)) for word in words))), []
    for cue, following in zip(cues, [*cues[1:], None], strict=False):
        start = cue[0].start
        end = min(cue[-1].end + LINGER, start + LONGEST_CUE)
        if following and _continues(cue[-1], following[0]):
            end = min(end, following[0].start)
        timed.append((start, max(end, start + 0.001), _wrapped(cue)))
    blocks = ["WEBVTT\n"] if kind == "vtt" else []
    for number, (start, end, lines) in enumerate(sorted(timed, key=lambda cue: cue[0]), start=1):
        times = " --> ".join(_clock(t, "." if kind == "vtt" else ",") for t in (start, end))
        text = "\n".join(_as_text(line, kind) for line in lines)
        blocks.append(f"{number}\n{times}\n{text}\n")
    return "\n".join(blocks)


def _continues(last: Part, part: Part) -> bool:
    """False on another channel, and where two utterances overlap, since time then goes back."""
    return part.channel == last.channel and part.start >= last.start


def _cues(parts: Iterable[Part]) -> Iterator[list[Part]]:
    cue: list[Part] = []
    for part in parts:
        if cue and _continues(cue[-1], part) and CLOSING.fullmatch(part.word):  # as in French
            closed = cue[-1].word + part.gap + part.word
            part = replace(cue.pop(), word=closed) if _width(closed) <= LINE_LENGTH else part
        if cue and (
            not _continues(cue[-1], part)
            or part.start - cue[-1].end > LONGEST_PAUSE
            or part.end - cue[0].start > LONGEST_CUE
            or SENTENCE_END.search(cue[-1].word)
            or len(_wrapped([*cue, part])) > LINES
        ):
            yield cue
            cue = []
        cue.append(part)
    if cue:
        yield cue


def _fitted(parts: Iterable[Part]) -> Iterator[Part]:
    """Break up a word that is longer than a line. Its parts get times in proportion."""
    for part in parts:
        word = printable(" ".join(part.word.split()))
        texts = [text for unit in _broken(word, UNIT) for text in _broken(unit, CLUSTER)]
        start, gap, pace = part.start, part.gap, (part.end - part.start) / max(1, len(word))
        for text in texts:
            yield replace(part, word=text, start=start, end=start + pace * len(text), gap=gap)
            start, gap = start + pace * len(text), ""


def _broken(text: str, part: regex.Pattern[str]) -> list[str]:
    return [text] if _width(text) <= LINE_LENGTH else part.findall(text)


def _wrapped(cue: list[Part]) -> list[str]:
    lines = [cue[0].word]
    for part in cue[1:]:
        if _width(longer := lines[-1] + part.gap + part.word) <= LINE_LENGTH:
            lines[-1] = longer
        else:
            lines.append(part.word)
    return lines


def _width(text: str) -> int:
    """A Chinese, Japanese or Korean character is as wide as two others."""
    return len(text) + sum(unicodedata.east_asian_width(c) in ("W", "F") for c in text)


def _as_text(line: str, kind: str) -> str:
    if kind == "vtt":
        return html.escape(line, quote=False)
    # SubRip has no escapes. An invisible character keeps players from seeing a tag or a time.
    return re.sub(r"<|\{|--(?=>)", rf"\g<0>{WORD_JOINER}", line)


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"
