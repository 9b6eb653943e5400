"""What training, decoding and model files need of a tokenizer."""

from collections import Counter
from collections.abc import Callable
from typing import Protocol

from asrkit.errors import UserError
from asrkit.text.aggregate import AggregateTokenizer
from asrkit.text.lexicon import Lexicon
from asrkit.text.sentencepiece import SentencePieceTokenizer
from asrkit.types import Hypothesis, Pronunciations


class Tokenizer(Protocol):
    """Text to token ids and back. Ids run from 0 to len - 1; the heads add blank after them.

    It must pickle, since loader workers get a copy.
    """

    @property
    def kind(self) -> str:
        """The tokenizer's key in `TOKENIZERS`."""

    @property
    def has_alternatives(self) -> bool:
        """Whether `pronunciations` may allow other tokens than `encode_known` gives."""

    @property
    def serialized(self) -> bytes:
        """All that a model file stores of the tokenizer."""

    @property
    def pieces(self) -> list[str]:
        """Each token's text, by id. An aggregate tokenizer's languages may share a text."""

    @property
    def unknown_id(self) -> int:
        """The first of `unknown_ids`."""

    @property
    def unknown_ids(self) -> list[int]:
        """The ids that `encode` gives to what it cannot write: an aggregate has one a part."""

    def __len__(self) -> int: ...

    def encode(self, text: str, language: str | None = None) -> list[int]:
        """The ids of `text`. A tokenizer that serves all languages alike ignores `language`."""

    def encode_known(self, text: str, language: str | None = None) -> list[int]:
        """As `encode`, without `unknown_ids`, which a model should never learn to emit.

        A tag that it cannot write, such as [noise], is left out whole.
        """

    def encode_word(self, word: str, *, is_first: bool, language: str | None = None) -> list[int]:
        """As `encode_known` for one word of a reference, but with at least one token to align."""

    def pronunciations(self, text: str, language: str | None = None) -> Pronunciations:
        """The tokens of `encode_known` word by word, with any others that a word may have."""

    def is_space(self, token: int) -> bool:
        """Whether `token` only separates words."""

    def decode(self, tokens: list[int]) -> str:
        """The words that `tokens` spell, with one space between them."""

    def words(self, tokens: list[int]) -> list[tuple[str, slice]]:
        """Each word with the slice of `tokens` that spells it, from which it gets its times."""

    def unknown_characters(self, text: str, language: str | None = None) -> Counter[str]:
        """The characters of `text` that it cannot write. Such a tag counts as one.

        A lexicon gives whole words.
        """

    def lacks(self, character: str, language: str | None = None) -> bool:
        """Whether it cannot write `character` on its own."""


NO_EXPORT = "Run it with asrkit itself"
DEFAULT_KIND = SentencePieceTokenizer.kind  # of a model file that names none
TOKENIZERS: dict[str, Callable[[bytes], Tokenizer]] = {
    DEFAULT_KIND: SentencePieceTokenizer,
    AggregateTokenizer.kind: AggregateTokenizer.from_serialized,
    Lexicon.kind: Lexicon.from_serialized,
}


def load_tokenizer(kind: str, serialized: bytes) -> Tokenizer:
    """Rebuild a tokenizer from its `kind` and `serialized`. Damaged bytes raise `ValueError`."""
    if kind not in TOKENIZERS:
        raise UserError(f"its tokenizer is of the unknown kind {kind!r}. Upgrade asrkit.")
    return TOKENIZERS[kind](serialized)


def words_of(tokenizer: Tokenizer, found: Hypothesis) -> list[tuple[str, slice]]:
    """As `Tokenizer.words`, or those that the search chose."""
    return tokenizer.words(found.tokens) if found.words is None else found.words


def text_of(tokenizer: Tokenizer, found: Hypothesis) -> str:
    if found.words is None:
        return tokenizer.decode(found.tokens)
    return " ".join(word for word, _ in found.words)


def as_sentencepiece(tokenizer: Tokenizer, remedy: str = NO_EXPORT) -> SentencePieceTokenizer:
    """For exporting and for extending a vocabulary, which need SentencePiece's own model."""
    if not isinstance(tokenizer, SentencePieceTokenizer):
        raise UserError(f"This needs a SentencePiece tokenizer, not {tokenizer.kind}. {remedy}.")
    return tokenizer
