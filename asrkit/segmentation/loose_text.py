"""A recording's transcript: where it is, and its words without markup, tags and speaker labels."""

import html
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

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
from asrkit.text.matching import match_words, tokens_of
from asrkit.urls import redacted

# Tags of HTML and WebVTT, with a ruby's reading; SubStation's {\an8}; Markdown's emphasis; and
# invisible marks for hyphenation and the direction of writing.
_MARKUP = regex.compile(
    r"<rt>[^<>]*</rt>|<(?!br\b)/?\w[^<>\n]{0,200}>|\{\\[^{}]*\}|(?<![\w*])[*_]+|[*_]++(?!\w)"
    r"|[\xad\u2060\ufeff\p{Bidi_Control}]"
)
_ENTITY = regex.compile(r"&#?\w+;")  # `html.unescape` alone would also take the &not of "yes&not"
_TAG = r"\[[^\[\]]{0,200}\]|\{[^{}]{0,200}\}"
_UNSPACED_TAG = regex.compile(rf" ?(?:{_TAG})(?=\p{{Terminal_Punctuation}}|{UNSPACED.pattern})")
_NOT_SPEECH = regex.compile(rf"{_TAG}|<br\b[^<>]{{0,9}}>|>>+|[♪♫♬♩]|\\[Nh]")
_LINE_MARK = regex.compile(
    r"^(?:(?:[-\u2013\u2014•#>:]+(?!\d)|\(?\d+:\d\d:\d\d\S*)\s*)+", regex.MULTILINE
)
# A row's text has no lines, so a label may also follow the end of a sentence.
_LABEL = regex.compile(
    r"(?<=^|^\(?\d+:\d\d\)? |\p{Sentence_Terminal}[\p{Pf}\"]? )"
    r"((?i:(?:mrs?|ms|dr|prof)\. )?\p{L}[\w'-]{0,20}(?: [\p{Lu}\d][\w'-]{0,20}){0,3})"
    r"(?: \([^()\n]{1,20}\))?(?::(?=\s|$)|\uff1a)",
    regex.MULTILINE,
)
# What may or may not have been said: a parenthesis, a label, a line without letters, a time.
_ASIDE = regex.compile(
    rf"[(\uff08][^()\uff08\uff09]{{0,200}}[)\uff09]|{_LABEL.pattern}|^[^\p{{L}}\n]+$|^\d+:\d\d\b",
    regex.MULTILINE,
)
_HYPHENATED = regex.compile(r"\b(\p{L}++)-\n(\p{Ll}++)")
_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}[\p{Pe}\p{Pf}\"' ]*$")
_RUN = regex.compile(r"\S+?(?:[\u2014…]|--|\.\.\.)(?=\w)|\S+")  # a dash between words is a pause
_OPENING = regex.compile(r"[\p{Ps}\p{Pi}¿¡]+")


@dataclass(frozen=True)
class LooseText:
    """In a script without spaces, each character is a word. Punctuation is part of a word."""

    text: str
    spans: list[tuple[int, int]]  # of the words in `text`
    line_ends: set[int]  # places in `text`

    @classmethod
    def of(cls, text: str, heard: Sequence[str]) -> Self:
        """`text` is `plain`. The words that were `heard` settle what its form leaves open."""
        lines = _tidy(_without_unheard_asides(_dehyphenated(text, heard), heard)).splitlines()
        text, line_ends = join_texts(lines), [0]
        for line in lines:
            line_ends.append(text.index(line, line_ends[-1]) + len(line))
        return cls(text, _word_spans(text), set(line_ends))

    @property
    def words(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]

    def excerpt(self, words: range) -> str:
        return self.text[self.spans[words[0]][0] : self.spans[words[-1]][1]]

    def starts_sentence(self, word: int) -> bool:
        """Or follows a heading. The text's end counts too."""
        if word in (0, len(self.spans)):
            return True
        start, end = self.spans[word - 1]
        is_new_line = end in self.line_ends and not self.text[self.spans[word][0]].islower()
        return is_new_line or ends_sentence(self.text[start:end])


def ends_sentence(text: str) -> bool:
    return bool(_SENTENCE_END.search(text))


class Written(NamedTuple):
    """A recording's transcript."""

    name: str  # in messages
    text: str  # in lines, without markup


def transcript_of(recording: Utterance) -> Written | None:
    """Its row's text, or else the file beside it. An empty or malformed one raises `UserError`."""
    if recording.text:
        name, text = recording.origin, plain(recording.text)
    elif path := file_beside(recording):
        name, text = redacted(path), read_transcript(path)
    else:
        return None
    text = without_labels(text)
    if not any(map(tokens_of, text.split())):
        raise UserError(
            f"{name}: this transcript has no words. Fill it in, or remove it to get pseudo-labels."
        )
    return Written(name, text)


def file_beside(recording: Utterance) -> str | None:
    if recording.is_command or recording.member or recording.cell or recording.cut:
        return None
    audio = as_path(recording.audio)
    stem = audio.stem if has_audio_suffix(audio.name) else audio.name
    names = (stem + case for suffix in TRANSCRIPT_SUFFIXES for case in (suffix, suffix.upper()))
    files = (audio.with_name(name) for name in names)
    return next((str(file) for file in files if file.exists() or file.is_symlink()), None)


def read_transcript(path: str) -> str:
    suffix = as_path(path).suffix.lower()
    if suffix == ".txt":
        return plain("\n".join(line for _, line in text_lines(path)))
    cues = read_cues(path, is_vtt=suffix == ".vtt")
    return "\n".join(without_repeats(plain("\n".join(cue)).splitlines() for cue in cues))


def plain(text: str) -> str:
    """Without markup, and without what stands for a sound, such as [music]."""
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), _MARKUP.sub("", text))
    return _LINE_MARK.sub("", _tidy(composed(text)))


def without_labels(text: str) -> str:
    """Those that are in capitals or recur. Other words before a colon may have been said."""
    labels = Counter(label for label in _LABEL.findall(text) if not label.islower())
    return _tidy(_LABEL.sub(lambda x: "" if x[1].isupper() or labels[x[1]] > 1 else x[0], text))


def _without_unheard_asides(text: str, heard: Sequence[str]) -> str:
    """Left in, each would cost the speech around it."""
    if not _ASIDE.search(text):
        return text
    spans = _word_spans(text)
    matches = match_words([text[start:end] for start, end in spans], heard)
    starts = {spans[word][0] for match in matches for word in match.reference}
    return _ASIDE.sub(lambda x: "[]" if starts.isdisjoint(range(*x.span())) else x[0], text)


def _dehyphenated(text: str, heard: Sequence[str]) -> str:
    """A word that is broken over two lines keeps its hyphen, unless it was heard as one."""
    whole = {*map(tokens_of, heard)}
    return _HYPHENATED.sub(
        lambda x: x[1] + "-" * (tokens_of(x[1] + x[2]) not in whole) + x[2], text
    )


def _tidy(text: str) -> str:
    """Without tags, blank lines and runs of spaces."""
    lines = _NOT_SPEECH.sub(" ", _UNSPACED_TAG.sub("", text)).splitlines()
    return "\n".join(" ".join(line.split()) for line in lines if line.strip())


def _word_spans(text: str) -> list[tuple[int, int]]:
    """Punctuation that stands alone, as in French, joins the word that it belongs to."""
    spans: list[tuple[int, int]] = []
    opened = None
    for run in _RUN.finditer(text):
        for word in UNIT.finditer(text, *run.span()) if UNSPACED.search(run[0]) else [run]:
            if tokens_of(word[0]):
                spans.append((word.start() if opened is None else opened, word.end()))
                opened = None
            elif opened is None and _OPENING.fullmatch(word[0]):
                opened = word.start()
            elif opened is None and spans:
                spans[-1] = spans[-1][0], word.end()
    return spans
