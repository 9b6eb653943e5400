"""What is timed as a word, by which tokens, and where a space belongs."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import regex
from rapidfuzz.distance import Levenshtein

from asrkit.cjk import UNSPACED
from asrkit.text.lexicon import Lexicon
from asrkit.text.tokenizer import Tokenizer

# A grapheme cluster. Unicode lets some Burmese vowel signs start one, though they are marks.
CLUSTER = regex.compile(r"\X\p{M}*")
MARKS = regex.compile(r"\p{M}*")
# Unicode counts these signs as punctuation, but they are read aloud.
SILENT = regex.compile(r"(?:(?![%‰\uff05&#@§])\p{P})*")
# Such as brackets, and the Thai and Lao vowels that are written before their consonant.
_OPENING = r"[\p{Ps}\p{Pi}¿¡\p{Logical_Order_Exception}]"
# Such as full stops, small kana, and the Thai and Lao vowels that are written after theirs.
_CLOSING = r"[\p{P}\p{M}\p{Line_Break=CJ}\p{Line_Break=NS}\u0e30\u0e32\u0eb0\u0eb2]"
# A character of a script without spaces, or a run of any others, with what must stay beside it.
UNIT = regex.compile(
    rf"{_OPENING}*(?:(?={UNSPACED.pattern})\X|(?:(?!{UNSPACED.pattern}|{_OPENING})\X)+|\X)"
    rf"(?:(?!{_OPENING})(?={_CLOSING})\X)*"
)
_NEEDS_NO_SPACE = regex.compile(rf"{UNSPACED.pattern}|(?=\p{{P}})[\u3001-\u303f\uff01-\uff65]")
# Of neighbouring characters. Thai has a space after about 1 in 30, and segmented Thai 1 in 5.
USUALLY_SPACED = 1 / 8
LONGEST_CHARACTER = 4  # bytes in UTF-8


def token_texts(tokenizer: Tokenizer, tokens: list[int], span: slice) -> list[tuple[str, slice]]:
    """The text of each token in `span`. With byte fallback, a character's bytes count as one."""
    texts, start = [], span.start
    for stop in range(start + 1, span.stop + 1):
        text = tokenizer.decode(tokens[start:stop])
        is_whole = "\N{REPLACEMENT CHARACTER}" not in text
        if is_whole or stop in (start + LONGEST_CHARACTER, span.stop):
            texts.append((text, slice(start, stop)))
            start = stop
    return texts


def split_unspaced(
    tokenizer: Tokenizer, tokens: list[int], word: str, span: slice
) -> Iterator[tuple[str, slice]]:
    """`word`, which `tokens[span]` spell, or in a script without spaces each character or piece."""
    if not UNSPACED.search(word) or isinstance(tokenizer, Lexicon):
        yield word, span
        return
    texts = token_texts(tokenizer, tokens, span)
    spelt = "".join(text for text, _ in texts)
    tokens_of_spelt = [own for text, own in texts for _ in text]
    # A reference may differ from its tokens in case, and by characters that the model lacks.
    tokens_at = {
        block.dest_start + n: tokens_of_spelt[block.src_start + n]
        for block in Levenshtein.opcodes(spelt, word, processor=_folded)
        if block.tag in ("equal", "replace")
        for n in range(block.src_end - block.src_start)
    }
    cuts, used = [(0, span.start)], span.start
    for unit in UNIT.finditer(word):
        places = [place for place in range(*unit.span()) if place in tokens_at]
        if any(not SILENT.fullmatch(word[place]) for place in places):
            if span.start < used <= (first := tokens_at[places[0]].start):
                cuts.append((unit.start(), first))
            used = tokens_at[places[-1]].stop
    for (start, first), (end, stop) in pairwise([*cuts, (len(word), span.stop)]):
        yield word[start:end], slice(first, stop)


def _folded(text: str) -> list[str]:
    return [unicodedata.normalize("NFKC", character).casefold() for character in text]


def spoken_ends(tokenizer: Tokenizer, tokens: list[int], word: str, span: slice) -> tuple[int, int]:
    """The first and last token that time `word`. Spaces and punctuation may come in any pause."""
    first, last = span.start, span.stop - 1
    first += first < last and tokenizer.is_space(tokens[first])
    if word.isalnum() or isinstance(tokenizer, Lexicon):  # then every token is spoken
        return first, last
    spoken = [own for x, own in token_texts(tokenizer, tokens, span) if not SILENT.fullmatch(x)]
    return (spoken[0].start, spoken[-1].stop - 1) if spoken else (first, last)


def join_texts(texts: Sequence[str]) -> str:
    """Beside a script without spaces, a space is put only where the texts usually have one."""
    texts = [text for text in texts if text]
    if not any(map(UNSPACED.search, texts)):
        return " ".join(texts)

    def unspaced(left: str, right: str) -> int:
        return len(_NEEDS_NO_SPACE.findall(left + right))

    words = [text.split() for text in texts]
    spaced = Counter(unspaced(a[-1], b[0]) for own in words for a, b in pairwise(own))
    joined = Counter(unspaced(a, b) for own in words for word in own for a, b in pairwise(word))
    parts = texts[:1]
    for left, right in pairwise(texts):
        count = unspaced(left[-1], right[0])
        is_spaced = not count or spaced[count] > USUALLY_SPACED * (spaced[count] + joined[count])
        parts += [" " * is_spaced, right]
    return "".join(parts)
