"""One utterance's reference, spelled in a model's tokens and timed by its encoder's output."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise

from torch import Tensor

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.records import RowError
from asrkit.heads import Head
from asrkit.inference.transcript import Span, Transcript
from asrkit.inference.words import split_unspaced
from asrkit.losses.otc.graph import NO_STARS, StarWeights
from asrkit.text.tags import TAG
from asrkit.text.tokenizer import Tokenizer
from asrkit.types import Pronunciations

TOO_SHORT = (
    "its text has more tokens than its audio has frames. Check that the two belong together."
)


@dataclass
class Aligner:
    bundle: ModelBundle
    head: Head
    stars: StarWeights = NO_STARS
    unknown: Counter[str] = field(default_factory=Counter)  # what the model could not write

    def align(self, text: str, language: str | None, encoded: Tensor, samples: int) -> Transcript:
        """`encoded` (T, dim) is of so many `samples`. A text that cannot fit raises `RowError`."""
        tokenizer, self_loops = self.bundle.tokenizer, list[range]()
        tokens, words = spell_out(tokenizer, text, self.unknown, language)
        if tokens and all(map(tokenizer.is_space, tokens)):
            raise RowError(
                "the model can write nothing of its text. Spell it in the model's own letters, or "
                "give another MODEL."
            )
        if self.stars == NO_STARS and not tokenizer.has_alternatives:
            if (path := self.head.align(encoded, tokens)) is None:
                raise RowError(TOO_SHORT)
        else:
            words = [part for word in words for part in split_unspaced(tokenizer, tokens, *word)]
            transcript, ends = pronunciations(tokenizer, tokens, words)
            if (found := self.head.align_words(encoded, transcript, self.stars)) is None:
                raise RowError(TOO_SHORT)
            path, spans, self_loops = found
            words = [
                (word, slice(spans[first].start, spans[end - 1].stop))
                for (word, _), (first, end) in zip(words, pairwise([0, *ends]), strict=True)
            ]
        frame, seconds = self.bundle.model.frame_seconds, samples / self.bundle.model.sample_rate
        untranscribed = [
            Span(*(round(min(n * frame, seconds), 3) for n in (frames.start, frames.stop)))
            for frames in self_loops
        ]
        timed = Transcript.from_hypothesis("", path, samples, self.bundle, spelling=words)
        return replace(timed, text=text, untranscribed=untranscribed)


def pronunciations(
    tokenizer: Tokenizer, tokens: list[int], words: list[tuple[str, slice]]
) -> tuple[Pronunciations, list[int]]:
    """Each word's slice of `tokens`, or all that a lexicon has for it, and where each word ends.

    A written word, such as "twenty-one", may be several words of a lexicon.
    """
    if not tokenizer.has_alternatives:
        return Pronunciations([[tokens[span]] for _, span in words]), [*range(1, len(words) + 1)]
    each = [tokenizer.pronunciations(word).words or [[tokens[span]]] for word, span in words]
    transcript = Pronunciations([*chain(*each)], tokenizer.pronunciations("").silence)
    return transcript, [*accumulate(map(len, each))]


def spell_out(
    tokenizer: Tokenizer, text: str, unknown: Counter[str], language: str | None = None
) -> tuple[list[int], list[tuple[str, slice]]]:
    """The tokens of `text` in whichever case the model can write, and each word's slice of them."""
    tokens: list[int] = []
    words = []
    # A tag of several words is spelled whole with the first of them.
    spellings = TAG.sub(lambda tag: tag[0].replace(" ", "\0") + " \0" * tag[0].count(" "), text)
    for word, spelling in zip(text.split(), spellings.split(), strict=True):
        spelling = spelling.replace("\0", " ").strip()
        cases = spelling, spelling.lower(), spelling.upper()
        case = min(cases, key=lambda case: tokenizer.unknown_characters(case, language).total())
        unknown.update(filter(str.isalnum, tokenizer.unknown_characters(case, language).elements()))
        own = tokenizer.encode_word(case, is_first=not tokens, language=language)
        words.append((word, slice(len(tokens), len(tokens) + len(own))))
        tokens += own
    return tokens, words
