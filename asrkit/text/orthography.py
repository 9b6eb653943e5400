"""Case, punctuation and Unicode forms, by each script's own rules and without a named language."""

import unicodedata

import regex

from asrkit.cjk import UNSPACED
from asrkit.text.composition import composed
from asrkit.text.tags import TAG

_TURKIC = regex.compile("[İıƏə]")
_WORD = regex.compile(r"\w+")
_APOSTROPHE = (
    "['\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}"
    "\N{ARMENIAN APOSTROPHE}\N{HEBREW PUNCTUATION GERESH}]"
)
# Tibetan is written without spaces too, but its punctuation is what parts its syllables.
_UNSPACED = rf"(?!\p{{Tibetan}}){UNSPACED.pattern}"
_TAKES_APOSTROPHE = rf"(?!{_UNSPACED}|\p{{Hangul}})[^\W_]"
_POINT = "[.,\N{FULLWIDTH FULL STOP}\N{ARABIC DECIMAL SEPARATOR}\N{ARABIC THOUSANDS SEPARATOR}]"
# Marks that stand on a word's vowel in Armenian, the tatweel that stretches an Arabic word, and
# the invisible ones of direction and of line breaks.
_WITHOUT_WIDTH = regex.compile(
    r"[\u055b\u055c\u055e\u055f\u0640\p{Bidi_Control}\xad\u200b\u2060\ufeff]"
)
_PUNCTUATION = regex.compile(
    rf"""(?P<apostrophe> (?<={_TAKES_APOSTROPHE}) {_APOSTROPHE} (?={_TAKES_APOSTROPHE}) )
    | (?P<kept> (?<=\d) {_POINT} (?=\d) | (?<=[lL]) · (?=[lL]) )  # 3.5, and Catalan's l·l
    | (?P<closed_up>
        (?<={_UNSPACED}) \p{{P}}+ | \p{{P}}++ (?={_UNSPACED})
        # Hebrew's acronyms have gershayim, and a Korean particle may follow a quotation.
        | (?<=\p{{Hebrew}}) (?!{_APOSTROPHE}) [\p{{Quotation_Mark}}\u05f4] (?=\p{{Hebrew}})
        | (?<=\w) [\p{{Quotation_Mark}}\p{{Pe}}] (?=\p{{Hangul}})
    )
    | \p{{P}}""",
    regex.VERBOSE,
)
# Before these letters had code points, each was a consonant, a virama and a zero-width joiner.
_ONCE_JOINED = {
    **{f"{old}\u0d4d\u200d": new for old, new in zip("ണനരലളക", "ൺൻർൽൾൿ", strict=True)},
    "ত\u09cd\u200d": "ৎ",
}
_SARA_AM = {"\u0e4d\u0e32": "\u0e33", "\u0ecd\u0eb2": "\u0eb3"}  # NFKC splits Thai's and Lao's


def compatible(text: str) -> str:
    """NFKC, with the letters of Malayalam, Bengali, Thai and Lao as they are written today."""
    text = unicodedata.normalize("NFKC", text)
    for parts, letter in (_ONCE_JOINED | _SARA_AM).items():
        text = text.replace(parts, letter)
    return text


def lower_case(text: str, context: str = "") -> str:
    """In Turkish and Azerbaijani, I is the capital of a dotless i, and İ that of i.

    Such text is known by its letters, or by those of `context`. A word that either of the two
    also has in lower case, with a dotted i, is taken as foreign.
    """
    if "I" in text and _TURKIC.search(both := f"{text} {context}"):
        words = set(_WORD.findall(both))

        def lowered(match: regex.Match[str]) -> str:
            dotless = (word := match[0]).replace("I", "\N{LATIN SMALL LETTER DOTLESS I}")
            is_foreign = word == "I" or (_lower(word) in words and _lower(dotless) not in words)
            return word if is_foreign else dotless

        text = _WORD.sub(lowered, text)
    return _lower(text)


def _lower(text: str) -> str:
    return composed(text.lower().replace("i\N{COMBINING DOT ABOVE}", "i"))


def folded_case(text: str, context: str = "") -> str:
    # The Armenian ligature folds to its old spelling, and its capitals are of the reformed one.
    return composed(lower_case(text, context).casefold().replace("եւ", "եվ"))


def without_punctuation(text: str) -> str:
    """Replace punctuation by a space, or by nothing where no space would stand."""

    def replacement(match: regex.Match[str]) -> str:
        return {"apostrophe": "'", "kept": match[0], "closed_up": ""}.get(match.lastgroup, " ")

    return _PUNCTUATION.sub(replacement, _WITHOUT_WIDTH.sub("", text))


def without_punctuation_but_tags(text: str) -> str:
    parts = TAG.split(text)
    parts[::2] = map(without_punctuation, parts[::2])
    return "".join(parts)
