"""Read an ARPA n-gram model whose words are a tokenizer's pieces, or a lexicon's words."""

import math
import re
from array import array
from collections.abc import Iterator, Sequence

from asrkit.data.readers.lines import text_lines
from asrkit.decoding.lm.fusion import ROOT, Automaton
from asrkit.errors import UserError

BEGIN, END, UNKNOWN = "<s>", "</s>", "<unk>"
MAX_NGRAMS = 50_000_000
UNKNOWN_IF_ABSENT = -100.0  # KenLM's
MIN_FRACTION_OF_PIECES = 0.9
BUILD_ONE = "Build one for this model with `asrkit lm`."
_SEPARATOR = re.compile(r"[ \t]+")

Ngram = tuple[int, list[str], float, float]  # its line, words, and two base-10 logarithms


def read_arpa(path: str, pieces: Sequence[str], *, are_words: bool = False) -> Automaton:
    """The n-gram model, in natural logarithms. A piece that it lacks is scored as <unk>."""
    sizes, ngrams = _parse(path)
    unigrams = [ngram for _, ngram in zip(range(sizes[0]), ngrams, strict=False)]
    words = [word for _, [word], *_ in unigrams]
    if are_words:
        pieces = _as_written(pieces, words, path)
    known = {*pieces, BEGIN, END, UNKNOWN}
    foreign = [word for word in words if word not in known]
    if not are_words and len(foreign) > (1 - MIN_FRACTION_OF_PIECES) * len(words):
        raise UserError(
            f"{path}: {len(foreign):,} of its {len(words):,} words are not pieces of the model's "
            f"tokenizer, such as {', '.join(foreign[:3])}. {BUILD_ONE}"
        )
    if UNKNOWN not in words:
        unigrams.append((0, [UNKNOWN], UNKNOWN_IF_ABSENT, 0.0))
    usable = dict.fromkeys(word for word in (*words, UNKNOWN) if word in known)
    symbols = {word: number for number, word in enumerate(usable)}
    if END not in symbols or len(set(words)) < len(words):
        raise UserError(f"{path}: its 1-grams must hold {END}, and no word twice. {BUILD_ONE}")

    states: dict[tuple[int, ...], int] = {(): ROOT}
    arcs = array("q"), array("q"), array("f"), array("q")
    backoffs = array("f", [0.0]), array("q", [ROOT])

    def longest_suffix(context: tuple[int, ...]) -> int:
        while context not in states:
            context = context[1:]
        return states[context]

    for group in (unigrams, ngrams):
        for line, gram, probability, backoff in group:
            if not all(word in symbols for word in gram):
                continue  # the speech model cannot emit this n-gram
            key = tuple(symbols[word] for word in gram)
            if key[:-1] not in states:
                raise UserError(
                    f"{path}:{line}: its context is no n-gram of the model. {BUILD_ONE}"
                )
            if len(key) < len(sizes):
                backoffs[0].append(backoff * math.log(10))
                backoffs[1].append(longest_suffix(key[1:]))
                states[key] = len(backoffs[1]) - 1
            arc = states[key[:-1]], key[-1], probability * math.log(10), longest_suffix(key)
            for column, value in zip(arcs, arc, strict=True):
                column.append(value)  # type: ignore[attr-defined]
    symbol_of = [symbols.get(piece, symbols[UNKNOWN]) for piece in (*pieces, END)]
    return Automaton.of(arcs, backoffs, symbol_of, longest_suffix((symbols.get(BEGIN, -1),)))


def _as_written(lexicon: Sequence[str], words: list[str], path: str) -> list[str]:
    """The lexicon's words in the case of the model's `words`. Either may have many more."""
    written = {word.casefold(): word for word in words} | {word: word for word in words}
    found = [written.get(word) or written.get(word.casefold()) for word in lexicon]
    shared = len(set(found) - {None})
    if 2 * shared < min(len(lexicon), len(set(words) - {BEGIN, END, UNKNOWN})):
        raise UserError(
            f"{path}: only {shared:,} of its {len(words):,} words are in the model's lexicon. A "
            f"model of phones takes an n-gram model of words. {BUILD_ONE}"
        )
    return [own or UNKNOWN for own in found]


def _parse(path: str) -> tuple[list[int], Iterator[Ngram]]:
    lines = text_lines(path)
    for _, (_, text) in zip(range(1000), lines, strict=False):  # some tools write a preamble
        if text == "\\data\\":
            break
    sizes = []
    for _, text in lines:
        if not (count := re.fullmatch(r"ngram +\d+ *= *(\d{1,15})", text)):
            break
        sizes.append(int(count[1]))
    if not sizes or not sizes[0]:
        raise UserError(
            f"{path}: this is not an ARPA file, which starts with \\data\\. {BUILD_ONE}"
        )
    if sum(sizes) > MAX_NGRAMS:
        raise UserError(
            f"{path}: it has over {MAX_NGRAMS:,} n-grams. Prune it, or lower its order."
        )
    return sizes, _ngrams(path, lines, sizes)


def _ngrams(path: str, lines: Iterator[tuple[int, str]], sizes: list[int]) -> Iterator[Ngram]:
    for order, size in enumerate(sizes, start=1):
        count = 0
        for line, text in lines:
            if text.startswith("\\"):
                break
            fields = _SEPARATOR.split(text)
            try:
                probability, backoff = map(float, [fields[0], *(fields[order + 1 :] or ["0"])])
            except ValueError:
                probability = backoff = math.nan
            if len(fields) <= order or not (probability <= 0 and backoff < math.inf):
                raise UserError(
                    f"{path}:{line}: this is not a log-probability, {order} word(s) and perhaps a "
                    f"back-off. {BUILD_ONE}"
                )
            if (count := count + 1) <= size:
                yield line, fields[1 : order + 1], max(probability, -99), max(backoff, -99)
        if count != size:
            raise UserError(
                f"{path}: it has {count:,} {order}-grams, and its header says {size:,}. If it is "
                "truncated, copy it again."
            )
