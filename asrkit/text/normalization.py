"""Named normalisers, for both sides of a score and for training targets."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Literal

from asrkit.cjk import CJK, CJK_RANGES

Name = Literal["unicode", "english", "case", "punctuation"]
_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"
_INSIDE_A_WORD = re.compile(rf"(?<=\w)[{_APOSTROPHES}](?=\w)|(?<=\d)[.,](?=\d)|([^\w\s]|_)")
_NOT_SCORED = "ignore time segment in scoring"  # TED-LIUM's reference between its segments
_REMOVED = "\x1f"  # white space that no transcript holds
_BETWEEN_CJK = re.compile(f"(?<=[{CJK_RANGES}]){_REMOVED}+(?=[{CJK_RANGES}])")


def without_punctuation(text: str) -> str:
    """Replace punctuation by a space, or by nothing between CJK. "don't" and "3.5" keep theirs."""

    def replacement(match: re.Match[str]) -> str:
        if match[1] is None:
            return "'" if match[0] in _APOSTROPHES else match[0]
        return _REMOVED if unicodedata.category(match[1]).startswith("P") else match[1]

    return _BETWEEN_CJK.sub("", _INSIDE_A_WORD.sub(replacement, text)).replace(_REMOVED, " ")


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
NORMALIZERS: dict[str, Callable[[str], str]] = {
    "unicode": lambda text: unicodedata.normalize("NFKC", text),
    "english": english,
    "case": str.casefold,
    "punctuation": without_punctuation,
}


def as_names(names: Name | list[Name]) -> list[Name]:
    return [names] if isinstance(names, str) else names


def normalize_target(text: str, names: Sequence[Name]) -> str:
    """For training, `case` is lower-casing: case folding would misspell "Straße" as "strasse"."""
    for name, step in NORMALIZERS.items():
        if name in names:
            text = text.lower() if name == "case" else step(text)
    return " ".join(text.split())


class Normalizer:
    """Substitutions come last, and replace whole words, the longest match first, in one pass.

    One that starts and ends with CJK characters applies inside a run of them too.
    """

    def __init__(self, names: Sequence[Name], substitutions: Mapping[str, str]) -> None:
        self.names = [name for name in NORMALIZERS if name in names]
        self.substitutions = {
            tuple(self.words(old)): self.words(new) for old, new in substitutions.items()
        }
        self.lengths = sorted({len(old) for old in self.substitutions} - {0}, reverse=True)
        self.within_cjk = {
            old[0]: " ".join(new)
            for old, new in self.substitutions.items()
            if len(old) == 1 and CJK.match(old[0]) and CJK.match(old[0][-1])
        }
        longest_first = sorted(self.within_cjk, key=len, reverse=True)
        self.cjk_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def words(self, text: str) -> list[str]:
        for name in self.names:
            text = NORMALIZERS[name](text)
        return text.split()

    def __call__(self, text: str) -> str:
        words, place = self.words(text), 0
        result: list[str] = []
        while place < len(words):
            spans = (tuple(words[place : place + length]) for length in self.lengths)
            old = next((span for span in spans if span in self.substitutions), (words[place],))
            inside = self.cjk_pattern.sub(lambda match: self.within_cjk[match[0]], old[0])
            result += self.substitutions.get(old, inside.split())
            place += len(old)
        return " ".join(result)

    def pair(self, reference: str, hypothesis: str) -> tuple[str, str] | None:
        """Both sides normalised, or None if the utterance is not to be scored.

        With `english`, the leaderboard leaves out an utterance whose reference has no words left.
        """
        reference = self(reference)
        if "english" in self.names and reference in ("", _NOT_SCORED):
            return None
        return reference, self(hypothesis)
