"""A recording's transcript: where it is, and its words without markup, tags and speaker labels."""

import html
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import regex

from asrkit.cjk import UNSPACED
from asrkit.data.readers.audio_files import has_audio_suffix
from asrkit.data.readers.lines import text_lines
from asrkit.data.records import Utterance
from asrkit.data.storage.paths import as_path
from asrkit.errors import UserError
from asrkit.files import TRANSCRIPT_SUFFIXES
from asrkit.inference.words import UNIT, join_texts
from asrkit.segmentation.captions import read_cues, without_repeats
from asrkit.text.composition import composed
from asrkit.text.matching import tokens_of
from asrkit.urls import redacted

# Tags of HTML and WebVTT, with a ruby's reading; SubStation's {\an8}; Markdown's emphasis.
_MARKUP = regex.compile(
    r"<rt>[^<>]*</rt>|<(?!br\b)/?\w[^<>\n]{0,200}>|\{\\[^{}]*\}|[\u2060\ufeff]"
    r"|(?<![\w*])[*_]+|[*_]++(?!\w)"
)
_ENTITY = regex.compile(r"&#?\w+;")  # `html.unescape` alone would also take the &not of "yes&not"
_TAG = r"\[[^\[\]]{0,200}\]|\{[^{}]{0,200}\}"
_TAG_BEFORE_MARK = regex.compile(rf" ?(?:{_TAG})(?=[.,;:!?])")
_NOT_SPEECH = regex.compile(rf"{_TAG}|<br\b[^<>]{{0,9}}>|>>+|[♪♫♬♩]|\\[Nh]")
_LINE_MARK = regex.compile(
    r"^(?:[-\u2013\u2014•#>:]+(?!\d)|\(?\d+:\d\d:\d\d\S*)\s*", regex.MULTILINE
)
# A row's text has no lines, so a label may also follow the end of a sentence.
_LABEL = regex.compile(
    r"(?<=^|\p{Sentence_Terminal}\p{Pf}? )"
    r"((?:[\p{Lu}\p{Lo}][\w'.-]{0,20})(?: [\p{Lu}\d(][\w'.()-]{0,20}){0,3})(?::(?=\s|$)|\uff1a)",
    regex.MULTILINE,
)
_PUNCTUATION = regex.compile(r"\p{P}")
_OPENING = regex.compile(r"[\p{Ps}\p{Pi}¿¡]+")


@dataclass(frozen=True)
class LooseText:
    """In a script without spaces, each character is a word. Punctuation is part of a word."""

    name: str  # in messages
    text: str
    spans: list[tuple[int, int]]  # of the words in `text`
    line_ends: set[int]  # places in `text`

    @classmethod
    def of(cls, name: str, lines: Iterable[str]) -> Self:
        """`lines` have no markup."""
        text = _LINE_MARK.sub("", "\n".join(lines))
        labels = Counter(_LABEL.findall(text))
        # Other words before a colon may have been said. If not, matching leaves them out.
        text = _LABEL.sub(lambda x: "" if x[1].isupper() or labels[x[1]] > 1 else x[0], text)
        lines = _tidy(text)
        text, line_ends = join_texts(lines), [0]
        for line in lines:
            line_ends.append(text.index(line, line_ends[-1]) + len(line))
        return cls(name, text, _word_spans(text), set(line_ends))

    @property
    def words(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]

    def excerpt(self, words: range) -> str:
        return self.text[self.spans[words[0]][0] : self.spans[words[-1]][1]]

    def has_break_after(self, word: int) -> bool:
        """Punctuation, or the end of a line."""
        end = self.spans[word][1]
        return end in self.line_ends or bool(_PUNCTUATION.match(self.text, end - 1))


def transcript_of(recording: Utterance) -> LooseText | None:
    """Its row's text, or else the file beside it. An empty or malformed one raises `UserError`."""
    if recording.text:
        name, lines = recording.origin, plain_lines(recording.text)
    elif path := file_beside(recording):
        name, lines = redacted(path), read_transcript(path)
    else:
        return None
    if not (transcript := LooseText.of(name, lines)).spans:
        raise UserError(
            f"{name}: this transcript has no words. Fill it in, or remove it to get pseudo-labels."
        )
    return transcript


def file_beside(recording: Utterance) -> str | None:
    if recording.is_command or recording.member or recording.cell or recording.cut:
        return None
    audio = as_path(recording.audio)
    stem = audio.stem if has_audio_suffix(audio.name) else audio.name
    names = (stem + case for suffix in TRANSCRIPT_SUFFIXES for case in (suffix, suffix.upper()))
    files = map(audio.with_name, names)
    return next((str(file) for file in files if file.exists() or file.is_symlink()), None)


def read_transcript(path: str) -> list[str]:
    suffix = as_path(path).suffix.lower()
    if suffix == ".txt":
        return plain_lines("\n".join(line for _, line in text_lines(path)))
    cues = read_cues(path, is_vtt=suffix == ".vtt")
    return [*without_repeats(plain_lines("\n".join(cue)) for cue in cues)]


def plain_lines(text: str) -> list[str]:
    """Without markup, and without what stands for a sound, such as [music]."""
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), _MARKUP.sub("", text))
    return _tidy(composed(_NOT_SPEECH.sub(" ", _TAG_BEFORE_MARK.sub("", text))))


def _tidy(text: str) -> list[str]:
    return [" ".join(line.split()) for line in text.splitlines() if line.strip()]


def _word_spans(text: str) -> list[tuple[int, int]]:
    """Punctuation that stands alone, as in French, joins the word that it belongs to."""
    spans: list[tuple[int, int]] = []
    opened = None
    for run in regex.finditer(r"\S+", text):
        for word in UNIT.finditer(text, *run.span()) if UNSPACED.search(run[0]) else [run]:
            if tokens_of(word[0]):
                spans.append((word.start() if opened is None else opened, word.end()))
                opened = None
            elif opened is None and _OPENING.fullmatch(word[0]):
                opened = word.start()
            elif opened is None and spans:
                spans[-1] = spans[-1][0], word.end()
    return spans
