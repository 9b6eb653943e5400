"""Named ways to make two texts comparable. Scoring applies them to both sides."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Literal

from asrkit.han import HAN, HAN_RANGES

Name = Literal["unicode", "english", "case", "punctuation"]
_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"
_INSIDE_A_WORD = re.compile(rf"(?<=\w)[{_APOSTROPHES}](?=\w)|(?<=\d)[.,](?=\d)|([^\w\s]|_)")
_GONE = "\x1f"  # white space that no transcript holds
_BETWEEN_HAN = re.compile(f"(?<=[{HAN_RANGES}]){_GONE}+(?=[{HAN_RANGES}])")


def without_punctuation(text: str) -> str:
    """It becomes a space, but for a word's apostrophe, a number's point, and between Han."""

    def replacement(match: re.Match[str]) -> str:
        if match[1] is None:
            return "'" if match[0] in _APOSTROPHES else match[0]
        return _GONE if unicodedata.category(match[1]).startswith("P") else match[1]

    return _BETWEEN_HAN.sub("", _INSIDE_A_WORD.sub(replacement, text)).replace(_GONE, " ")


@cache
def _whisper_english() -> Callable[[str], str]:
    from whisper_normalizer.english import EnglishTextNormalizer  # late, for a quick start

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


class Normalizer:
    """Substitutions come last, and replace whole words, the longest match first, in one pass.

    One that starts and ends with Han characters applies inside a run of them too.
    """

    def __init__(self, names: Sequence[Name], substitutions: Mapping[str, str]) -> None:
        self.steps = [step for name, step in NORMALIZERS.items() if name in names]
        self.substitutions = {
            tuple(self.words(old)): self.words(new) for old, new in substitutions.items()
        }
        self.lengths = sorted({len(old) for old in self.substitutions} - {0}, reverse=True)
        self.of_han = {
            old[0]: " ".join(new)
            for old, new in self.substitutions.items()
            if len(old) == 1 and HAN.match(old[0]) and HAN.match(old[0][-1])
        }
        self.han_pattern = re.compile(
            "|".join(map(re.escape, sorted(self.of_han, key=len)[::-1])) or "(?!)"
        )

    def words(self, text: str) -> list[str]:
        for step in self.steps:
            text = step(text)
        return text.split()

    def __call__(self, text: str) -> str:
        words, place = self.words(text), 0
        result: list[str] = []
        while place < len(words):
            spans = (tuple(words[place : place + length]) for length in self.lengths)
            old = next((span for span in spans if span in self.substitutions), (words[place],))
            inside = self.han_pattern.sub(lambda match: self.of_han[match[0]], old[0])
            result += self.substitutions.get(old, inside.split())
            place += len(old)
        return " ".join(result)
