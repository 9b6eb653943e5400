"""Named normalisers, for both sides of a score and for training targets."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Literal

import regex

from asrkit.cjk import UNSPACED
from asrkit.text.composition import composed
from asrkit.text.orthography import (
    compatible,
    folded_case,
    lower_case,
    without_punctuation,
    without_punctuation_but_tags,
)
from asrkit.text.tags import TAG

Name = Literal["unicode", "english", "case", "punctuation"]
Steps = Mapping[str, Callable[[str], str]]
_NOT_SCORED = "ignore time segment in scoring"  # TED-LIUM's reference between its segments
# Ukrainian and Uzbek are written with these letters or with apostrophes, as the keyboard allows.
_AS_APOSTROPHE = str.maketrans("\u02bb\u02bc", "''")


@cache
def _whisper_english() -> Callable[[str], str]:
    # Imported late, for a quick start. Python warns of an escape in one of its docstrings.
    with warnings.catch_warnings(action="ignore"):
        from whisper_normalizer.english import EnglishTextNormalizer

    normalizer = EnglishTextNormalizer()
    # The library has added these rules to Whisper's, and the leaderboard has none of them.
    # The last would score "because" for the noun "cause" as correct.
    for word in ("kinda", "sorta", "dunno", "cause"):
        normalizer.replacers.pop(rf"\b{word}\b", None)
    return normalizer


def english(text: str) -> str:
    """Whisper's English normaliser, which the Open ASR Leaderboard scores with."""
    return _whisper_english()(text)


# In the order in which they are applied. `english` needs the punctuation: "[noise]", "50%".
# For training, `case` is lower-casing: case folding would misspell "Straße" as "strasse".
FOR_TARGETS: Steps = {
    "unicode": compatible,
    "english": english,
    "case": lower_case,
    "punctuation": without_punctuation_but_tags,
}
FOR_SCORES: Steps = {
    **FOR_TARGETS,
    "case": folded_case,
    "punctuation": lambda text: without_punctuation(text.translate(_AS_APOSTROPHE)),
}


def as_names(names: Name | list[Name]) -> list[Name]:
    return [names] if isinstance(names, str) else names


def normalized_words(text: str, names: Sequence[str], steps: Steps) -> list[str]:
    for name, step in steps.items():
        if name in names:
            text = step(text)
    return text.split()


def normalize_target(text: str, names: Sequence[Name]) -> str:
    return " ".join(normalized_words(text, names, FOR_TARGETS))


class Normalizer:
    """Substitutions come last, and replace whole words, the longest match first, in one pass.

    One that starts and ends in a script without spaces applies inside a run of it too. One that
    starts with a mark, as "(noise)" does, comes first: without its marks it would be a word.
    """

    def __init__(self, names: Sequence[Name], substitutions: Mapping[str, str]) -> None:
        self.names = [name for name in FOR_SCORES if name in names]
        # Marks are still there after these, and `english` lower-cases too.
        self.early_names = [x.replace("english", "case") for x in names if x != "punctuation"]
        self.substitutions: dict[tuple[str, ...], list[str]] = {}
        self.marked: dict[str, str] = {}
        drops_marks = "punctuation" in names or "english" in names
        for old, new in substitutions.items():
            is_marked = TAG.fullmatch(old) or (drops_marks and regex.match(r"[^\w\s]|_", old))
            words = self.words(old, self.early_names if is_marked else names)
            self.substitutions[tuple(words)] = self.words(new, names)
            if is_marked:
                self.marked[" ".join(words)] = new
        self.lengths = sorted({len(old) for old in self.substitutions} - {0}, reverse=True)
        self.unspaced = {
            old[0]: " ".join(new)
            for old, new in self.substitutions.items()
            if len(old) == 1 and UNSPACED.match(old[0]) and UNSPACED.match(old[0][-1])
        }
        self.unspaced_pattern = re.compile(any_of(self.unspaced))
        tags = any_of(filter(TAG.fullmatch, self.marked))
        self.marked_pattern = regex.compile(rf"{tags}|(?<!\w)(?:{any_of(self.marked)})(?!\w)")

    def words(self, text: str, names: Sequence[str], context: str = "") -> list[str]:
        steps: Steps = {**FOR_SCORES, "case": partial(folded_case, context=composed(context))}
        return normalized_words(composed(text), names, steps)

    def __call__(self, text: str, context: str = "") -> str:
        """`context` is the other side of the comparison, which may show the language."""
        if self.marked:
            text = self.replace_marked(" ".join(self.words(text, self.early_names, context)))
        words, place = self.words(text, self.names, context), 0
        result: list[str] = []
        while place < len(words):
            spans = (tuple(words[place : place + length]) for length in self.lengths)
            old = next((span for span in spans if span in self.substitutions), (words[place],))
            inside = self.unspaced_pattern.sub(lambda match: self.unspaced[match[0]], old[0])
            result += self.substitutions.get(old, inside.split())
            place += len(old)
        return " ".join(result)

    def replace_marked(self, text: str) -> str:
        def replacement(match: regex.Match[str]) -> str:
            before, after = text[: match.start()][-1:], text[match.end() :][:1]
            new = self.marked[match[0]]
            return new if UNSPACED.search(before + after) else f" {new} "

        return self.marked_pattern.sub(replacement, text)

    def pair(self, reference: str, hypothesis: str) -> tuple[str, str] | None:
        """Both sides normalised, or None if the utterance is not to be scored.

        With `english`, the leaderboard leaves out an utterance whose reference has no words left.
        """
        normalized = self(reference, hypothesis)
        if "english" in self.names and normalized in ("", _NOT_SCORED):
            return None
        return normalized, self(hypothesis, reference)


def any_of(texts: Iterable[str]) -> str:
    """A pattern that matches the longest that it can."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
