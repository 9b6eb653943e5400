"""Estimate an n-gram model with interpolated, modified Kneser-Ney smoothing (Chen and Goodman)."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from asrkit.decoding.lm.arpa import BEGIN, END, MAX_NGRAMS, UNKNOWN
from asrkit.errors import UserError

Gram = tuple[str, ...]
DISCOUNTS_OF_A_SMALL_TEXT = (0.5, 1.0, 1.5)  # for counts of 1, 2, and more


def arpa_lines(
    sentences: Iterable[Sequence[str]], pieces: Sequence[str], order: int
) -> Iterator[str]:
    """Each of `pieces` gets a probability, whether it occurs or not."""
    counts = adjusted_counts(sentences, order)
    vocabulary = [word for word in dict.fromkeys([UNKNOWN, END, *pieces]) if word != BEGIN]
    counts[0].update({(word,): 0 for word in vocabulary})
    probabilities: dict[Gram, float] = {(): 1 / len(vocabulary)}
    backoffs: dict[Gram, float] = {}
    for grams in counts:
        discounts = (0.0, *estimate_discounts(grams))
        totals: dict[Gram, float] = defaultdict(float)
        discounted: dict[Gram, float] = defaultdict(float)
        for gram, count in grams.items():
            totals[gram[:-1]] += count
            discounted[gram[:-1]] += discounts[min(count, 3)]
        backoffs |= {context: discounted[context] / total for context, total in totals.items()}
        for gram, count in grams.items():
            own = (count - discounts[min(count, 3)]) / totals[gram[:-1]]
            probabilities[gram] = own + backoffs[gram[:-1]] * probabilities[gram[1:]]
    counts[0][BEGIN,], probabilities[BEGIN,] = 0, 1e-99

    yield "\\data\\"
    yield from (f"ngram {size}={len(grams)}" for size, grams in enumerate(counts, start=1))
    for size, grams in enumerate(counts, start=1):
        yield f"\n\\{size}-grams:"
        for gram in grams:
            backoff = f"\t{math.log10(backoffs[gram]):.6f}" if gram in backoffs else ""
            yield f"{math.log10(probabilities[gram]):.6f}\t{' '.join(gram)}{backoff}"
    yield "\n\\end\\"


def adjusted_counts(sentences: Iterable[Sequence[str]], order: int) -> list[Counter[Gram]]:
    """By order. Below the highest, an n-gram counts the different words that come before it."""
    counts: list[Counter[Gram]] = [Counter() for _ in range(order)]
    for sentence in sentences:
        words = (BEGIN, *sentence, END)
        for end in range(2, len(words) + 1):  # at a sentence's start there is no word before
            gram = words[max(0, end - order) : end]
            counts[len(gram) - 1][gram] += 1
        if len(counts[-1]) > MAX_NGRAMS // 3:
            raise UserError(
                f"The text has over {MAX_NGRAMS // 3:,} different {order}-grams. Use less text or "
                "a lower --order, or write its pieces out and use KenLM's lmplz."
            )
    if not any(counts):
        raise UserError("The text is empty. Give a file with a sentence on each line, or DATA.")
    for size in range(order - 1, 0, -1):
        counts[size - 1].update(gram[1:] for gram in counts[size])
    return counts


def estimate_discounts(grams: Counter[Gram]) -> tuple[float, ...]:
    times = Counter(grams.values())
    if all(times[count] for count in range(1, 5)):
        ratio = times[1] / (times[1] + 2 * times[2])
        discounts = tuple(n - (n + 1) * ratio * times[n + 1] / times[n] for n in (1, 2, 3))
        if min(discounts) > 0:
            return discounts
    return DISCOUNTS_OF_A_SMALL_TEXT
