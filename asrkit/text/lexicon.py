"""A pronunciation lexicon as a tokenizer: its tokens are phones."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Self

from asrkit.text.orthography import folded_case, lower_case, without_punctuation
from asrkit.text.style import Style
from asrkit.text.tags import TAG, UNKNOWN
from asrkit.types import Pronunciations

SPOKEN_NOISE = "SPN"  # Kaldi's phone for a word that the lexicon lacks


def phones_in(entries: Mapping[str, Sequence[Sequence[str]]]) -> set[str]:
    return {phone for own in entries.values() for one in own for phone in one}


@dataclass(frozen=True, eq=False, repr=False)
class Lexicon:
    """A `Tokenizer`. Phones do not say which words they spell, so the search does."""

    pieces: list[str]  # the phones
    entries: dict[str, list[list[int]]]  # each word's pronunciations
    unknown_word: str  # stands for those that `entries` lacks
    silence: int | None = None
    counts: dict[str, int] = field(default_factory=dict)  # of the words, in the training text
    source: str = ""  # a digest of the entries as they were read

    kind = "lexicon"
    has_alternatives = True

    @classmethod
    def of(
        cls,
        entries: Mapping[str, Sequence[Sequence[str]]],
        silence: str | None = None,
        unknown_word: str = UNKNOWN,
    ) -> Self:
        """From each word's pronunciations. It adds the silence and the unknown word if need be."""
        named = [x for x in entries if x.lower() == unknown_word.lower()]
        if unknown_word not in entries and named:
            unknown_word = named[0]
        phones = phones_in(entries)
        if unknown_word not in entries:
            noise = SPOKEN_NOISE.lower() if SPOKEN_NOISE.lower() in phones else SPOKEN_NOISE
            entries = {**entries, unknown_word: [[noise]]}
            phones.add(noise)
        pieces = sorted(phones | {silence} if silence else phones)
        ids = {phone: number for number, phone in enumerate(pieces)}
        numbered = {
            word: [[ids[phone] for phone in one] for one in dict.fromkeys(map(tuple, own))]
            for word, own in entries.items()
        }
        return cls(pieces, numbered, unknown_word, ids[silence] if silence else None)

    @classmethod
    def from_serialized(cls, serialized: bytes) -> Self:
        lexicon = cls(**json.loads(serialized))
        every = [one for own in lexicon.entries.values() for one in own or [[]]]
        used = [*chain(*every), *{lexicon.silence} - {None}]
        texts = [*lexicon.pieces, lexicon.source]
        if not (
            all(every)
            and all(type(phone) is int and 0 <= phone < len(lexicon) for phone in used)
            and all(isinstance(text, str) for text in texts)
            and lexicon.entries.keys() >= {lexicon.unknown_word, *lexicon.counts}
            and all(type(count) is int and count > 0 for count in lexicon.counts.values())
        ):
            raise ValueError("its lexicon is not valid")
        return lexicon

    @cached_property
    def serialized(self) -> bytes:
        content = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return json.dumps(content, separators=(",", ":")).encode()

    def in_case_of(self, texts: Iterable[str]) -> Self:
        """With its words in the case of `texts`. A lexicon in mixed case knows best, and stays."""
        own = Style.of(word for word in self.entries if not TAG.match(word)).case
        wanted = "upper" if Style.of(texts).case == "upper" else "lower"
        if own in (None, "mixed", wanted):
            return self
        letters = "".join(sorted(set().union(*self.entries)))  # which show whether it is Turkish
        cased = str.upper if wanted == "upper" else partial(lower_case, context=letters)
        entries: dict[str, list[list[int]]] = {}
        for word, alternatives in self.entries.items():
            known = entries.setdefault(cased(word), [])
            known += [one for one in alternatives if one not in known]
        return replace(self, entries=entries, unknown_word=cased(self.unknown_word), counts={})

    def counting(self, texts: Iterable[str]) -> Self:
        """With the words of `texts` added to its counts."""
        counts = Counter(self.counts)
        counts.update(word for text in texts for word in self.words_in(text))
        return replace(self, counts=dict(counts))

    @cached_property
    def _by_folded_case(self) -> dict[str, str]:
        return {folded_case(word): word for word in reversed(self.entries)}

    def _entry(self, word: str) -> str | None:
        return word if word in self.entries else self._by_folded_case.get(folded_case(word))

    def _look_up(self, text: str) -> Iterator[tuple[str, str | None]]:
        """Each word with its entry. Only where it has none do case and punctuation not count.

        A tag without an entry, such as [noise], is left out.
        """
        for number, part in enumerate(TAG.split(text)):
            is_tag = number % 2
            for word in [part] if is_tag else part.split():
                if entry := self._entry(word):
                    yield word, entry
                elif word.lower() == UNKNOWN:  # which a Kaldi folder may call <oov>
                    yield word, self.unknown_word
                elif not is_tag:
                    bare = word.strip('.,;:!?"()')  # which keeps "well-known," and "'em." whole
                    parts = [bare] if self._entry(bare) else without_punctuation(word).split()
                    yield from ((x, self._entry(x)) for x in parts)

    def words_in(self, text: str) -> list[str]:
        """The keys of `entries` that `text` consists of."""
        return [entry or self.unknown_word for _, entry in self._look_up(text)]

    @property
    def unknown_id(self) -> int:
        return self.entries[self.unknown_word][0][0]

    @property
    def unknown_ids(self) -> list[int]:
        return [self.unknown_id]

    def __len__(self) -> int:
        return len(self.pieces)

    def pronunciations(self, text: str, language: str | None = None) -> Pronunciations:
        return Pronunciations([self.entries[word] for word in self.words_in(text)], self.silence)

    def encode_known(self, text: str, language: str | None = None) -> list[int]:
        """Each word's first pronunciation. An unknown word was spoken, so its phone is learnt."""
        return [phone for word in self.words_in(text) for phone in self.entries[word][0]]

    encode = encode_known

    def encode_word(self, word: str, *, is_first: bool, language: str | None = None) -> list[int]:
        return self.encode_known(word) or [self.unknown_id]

    def is_space(self, token: int) -> bool:
        return token == self.silence

    def decode(self, tokens: list[int]) -> str:
        return " ".join(phone for phone, _ in self.words(tokens))

    def words(self, tokens: list[int]) -> list[tuple[str, slice]]:
        """The phones, without silence. `Hypothesis.words` has the words."""
        spoken = [n for n, token in enumerate(tokens) if token != self.silence]
        return [(self.pieces[tokens[n]], slice(n, n + 1)) for n in spoken]

    def unknown_characters(self, text: str, language: str | None = None) -> Counter[str]:
        """The words that it lacks, each whole."""
        return Counter(word for word, entry in self._look_up(text) if entry is None)

    def lacks(self, character: str, language: str | None = None) -> bool:
        return bool(self.unknown_characters(character))
