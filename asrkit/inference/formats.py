"""Transcripts as text, JSON, subtitles or CTM."""

import dataclasses
import html
import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from asrkit.cjk import CJK
from asrkit.data.records import Utterance
from asrkit.errors import UserError
from asrkit.inference.transcript import Outcome, Transcript, Word

LINE_LENGTH, LINES, LONGEST_CUE, LONGEST_PAUSE = 42, 2, 6.0, 0.8
LINGER = 0.5  # seconds. A word's last token comes before the word has ended
WIDE_STOPS = "\u3002\uff1f\uff01"  # full stop, question and exclamation mark
WIDE_LINE = LINE_LENGTH // 2  # CJK characters
CLAUSE = re.compile(f".{{1,{WIDE_LINE}}}?(?:[{WIDE_STOPS}\uff0c]|$)|.{{{WIDE_LINE}}}", re.DOTALL)
WORD_JOINER = "\N{WORD JOINER}"
SUBTITLES = ("srt", "vtt")


def render(outcomes: Iterable[Outcome], utterances: Iterable[Utterance], kind: str) -> list[str]:
    """The parts of a file in the format `kind`, from one outcome for each utterance."""
    parts, words = [], list[Word]()
    for outcome, utterance in zip(outcomes, utterances, strict=True):
        if isinstance(outcome, UserError):
            parts.append("\n" if kind == "txt" else "")  # there, only its place identifies a line
        elif kind in SUBTITLES:
            words += (word.later_by(utterance.offset) for word in outcome.words)
        elif kind == "ctm" and not utterance.has_own_id:
            # Parts of a file that have no ids share its name, so their times must be the file's.
            shifted = [word.later_by(utterance.offset) for word in outcome.words]
            parts.append(lines_of(dataclasses.replace(outcome, words=shifted), kind))
        else:
            parts.append(lines_of(outcome, kind))
    return [subtitles(sorted(words, key=lambda w: w.start), kind)] if kind in SUBTITLES else parts


def lines_of(transcript: Transcript, kind: str) -> str:
    """For txt, jsonl and ctm, in which each utterance stands by itself."""
    if kind == "txt":
        return f"{transcript.text}\n"
    if kind == "jsonl":
        fields = dataclasses.asdict(transcript)
        if not transcript.nbest:
            del fields["nbest"]
        return json.dumps(fields, ensure_ascii=False) + "\n"
    name = re.sub(r"\s|^;", "_", transcript.id)  # a space ends a field, and ;; starts a comment
    return "".join(
        f"{name} 1 {w.start:.3f} {w.end - w.start:.3f} {w.word} {w.confidence:.4f}\n"
        for w in transcript.words
    )


def subtitles(words: Sequence[Word], kind: str) -> str:
    """The whole file, for a `kind` of srt or vtt."""
    cues, blocks = list(_cues(words)), ["WEBVTT\n"] if kind == "vtt" else []
    for number, cue in enumerate(cues, start=1):
        following = cues[number][0].start if number < len(cues) else cue[-1].end + LINGER
        end = max(min(cue[-1].end + LINGER, following), cue[0].start + 0.001)
        times = " --> ".join(_clock(t, "." if kind == "vtt" else ",") for t in (cue[0].start, end))
        text = "\n".join(_as_text(line, kind) for line in _wrapped(cue))
        blocks.append(f"{number}\n{times}\n{text}\n")
    return "\n".join(blocks)


def _cues(words: Sequence[Word]) -> Iterator[list[Word]]:
    cue: list[Word] = []
    for word in (part for whole in words for part in _clauses(whole)):
        if cue and (
            word.start - cue[-1].end > LONGEST_PAUSE
            or word.end - cue[0].start > LONGEST_CUE
            or cue[-1].word.endswith((".", "?", "!", *WIDE_STOPS))
            or len(_wrapped([*cue, word])) > LINES
        ):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def _clauses(word: Word) -> Iterator[Word]:
    """Text without spaces is one long word. Its parts get times in proportion."""
    if not CJK.search(word.word):
        yield word
        return
    pace = (word.end - word.start) / len(word.word)
    for part in CLAUSE.finditer(word.word):
        start, end = (word.start + pace * place for place in part.span())
        yield Word(part[0], start, end, word.confidence)


def _wrapped(words: list[Word]) -> list[str]:
    text = " ".join(part for word in words for part in word.word.split())
    return textwrap.wrap(text, LINE_LENGTH, break_on_hyphens=False)


def _as_text(line: str, kind: str) -> str:
    if kind == "vtt":
        return html.escape(line, quote=False)
    # SubRip has no escapes. An invisible character keeps players from seeing a tag or a time.
    return re.sub(r"<|\{|--(?=>)", rf"\g<0>{WORD_JOINER}", line)


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"
