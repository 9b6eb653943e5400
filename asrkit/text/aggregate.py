"""NeMo's aggregate tokenizer: a SentencePiece model for each language, whose ids are joined."""

import base64
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Self

from asrkit.errors import UserError
from asrkit.text.sentencepiece import WORD_START, SentencePieceTokenizer, split_words, word_by_word
from asrkit.types import Pronunciations

SPECIAL = "spl_tokens"  # the name of the part that holds the prompts' tokens
SPECIAL_TOKEN = re.compile(r"(<\|[^<>|]+\|>)")
# NeMo's CanaryTokenizer looks these up by name.
ALWAYS_SPECIAL = ("<|nospeech|>", "<pad>", "<|endoftext|>", "<|startoftranscript|>")


class AggregateTokenizer:
    """A `Tokenizer` whose ids are those of its `parts`, one after the other.

    A piece may occur in several parts, and each part has an unknown token of its own. Where no
    `language` is given, it takes the one that writes the text best.
    """

    kind = "aggregate"
    has_alternatives = False

    def __init__(self, parts: dict[str, SentencePieceTokenizer]) -> None:
        self.parts = dict(parts)
        self.languages = [name for name in parts if name != SPECIAL]
        if not self.languages:
            raise ValueError("the aggregate tokenizer has no language")
        starts = accumulate(map(len, parts.values()), initial=0)
        self.offsets = dict(zip(parts, starts, strict=False))
        self.pieces = [piece for part in parts.values() for piece in part.pieces]
        self.unknown_ids = [self.offsets[name] + part.unknown_id for name, part in parts.items()]
        self.unknown_id = self.unknown_ids[0]
        self.attaches_punctuation = all(part.attaches_punctuation for part in parts.values())
        special = (
            enumerate(parts[SPECIAL].pieces, self.offsets[SPECIAL]) if SPECIAL in parts else ()
        )
        self.special_ids = {piece: n for n, piece in special if SPECIAL_TOKEN.fullmatch(piece)}

    @classmethod
    def with_special_tokens(
        cls, tokens: Iterable[str], languages: dict[str, SentencePieceTokenizer]
    ) -> Self:
        """Put a part of special tokens before `languages`. "en" stands for "<|en|>"."""
        pieces = (token if token.startswith("<") else f"<|{token}|>" for token in tokens)
        special = SentencePieceTokenizer.of_symbols([*dict.fromkeys([*ALWAYS_SPECIAL, *pieces])])
        attaches = all(part.attaches_punctuation for part in languages.values())
        return cls({SPECIAL: special.attaching_punctuation(attaches), **languages})

    @classmethod
    def from_serialized(cls, serialized: bytes) -> Self:
        try:
            stored = json.loads(serialized).items()
            return cls({key: SentencePieceTokenizer(base64.b64decode(x)) for key, x in stored})
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError("not an aggregate tokenizer") from error

    @property
    def serialized(self) -> bytes:
        stored = {name: base64.b64encode(x.serialized).decode() for name, x in self.parts.items()}
        return json.dumps(stored).encode()

    def __len__(self) -> int:
        return len(self.pieces)

    def part_name(self, language: str) -> str:
        """The part that writes `language`. As in NeMo, a part named en-US writes en."""
        if language in self.languages:
            return language
        if len(regional := [x for x in self.languages if x.startswith(f"{language}-")]) == 1:
            return regional[0]
        raise UserError(
            f"the model's tokenizer has no language {language[:40]!r}. Choose from "
            f"{', '.join(self.languages)}, or add it by fine-tuning with vocabulary=extend."
        )

    def language_for(self, text: str, language: str | None = None) -> str:
        """The part for `language`, or else that with the fewest unknowns, then tokens."""
        if language is not None:
            return self.part_name(language)
        text = self.without_special(text)

        def cost(name: str) -> tuple[int, int]:
            part = self.parts[name]
            return part.unknown_characters(text).total(), len(part.encode(text))

        return min(self.languages, key=cost)

    def split(self, text: str) -> list[str]:
        """Runs of text at the even places, and the special tokens between them at the odd."""
        first, *rest = SPECIAL_TOKEN.split(text)
        runs = [first]
        for token, after in zip(rest[::2], rest[1::2], strict=True):
            if token in self.special_ids:
                runs += [token, after]
            else:
                runs[-1] += token + after
        return runs

    def without_special(self, text: str) -> str:
        return " ".join(filter(None, map(str.strip, self.split(text)[::2])))

    def encode(self, text: str, language: str | None = None) -> list[int]:
        return self._encode(text, language, known_only=False)

    def encode_known(self, text: str, language: str | None = None) -> list[int]:
        return self._encode(text, language, known_only=True)

    def _encode(self, text: str, language: str | None, *, known_only: bool) -> list[int]:
        name = self.language_for(text, language)
        encode = self.parts[name].encode_known if known_only else self.parts[name].encode
        tokens = []
        for place, run in enumerate(self.split(text)):
            if place % 2:
                tokens.append(self.special_ids[run])
            elif run.strip():
                tokens += [self.offsets[name] + token for token in encode(run)]
        return tokens

    def encode_word(self, word: str, *, is_first: bool, language: str | None = None) -> list[int]:
        name = self.language_for(word, language)
        tokens = self.parts[name].encode_word(self.without_special(word), is_first=is_first)
        return [self.offsets[name] + token for token in tokens]

    def pronunciations(self, text: str, language: str | None = None) -> Pronunciations:
        tokens = self.encode_known(text, language)
        return word_by_word(tokens, [self.pieces[token] for token in tokens])

    def unknown_characters(self, text: str, language: str | None = None) -> Counter[str]:
        part = self.parts[self.language_for(text, language)]
        return part.unknown_characters(self.without_special(text))

    def lacks(self, character: str, language: str | None = None) -> bool:
        names = self.languages if language is None else [self.part_name(language)]
        return all(self.parts[name].lacks(character) for name in names)

    def is_space(self, token: int) -> bool:
        return self.pieces[token] == WORD_START

    def decode(self, tokens: list[int]) -> str:
        return " ".join(word for word, _ in self.words(tokens))

    def words(self, tokens: list[int]) -> list[tuple[str, slice]]:
        def text(span: slice) -> str:
            joined = b"".join(self.spellings[token] for token in tokens[span])
            return joined.decode(errors="replace").replace(WORD_START, " ")

        pieces = [self.pieces[token] for token in tokens]
        return split_words(pieces, text, attaches_punctuation=self.attaches_punctuation)

    @cached_property
    def spellings(self) -> list[bytes]:
        return [_spelling(part, n) for part in self.parts.values() for n in range(len(part))]

    def attaching_punctuation(self, attaches: bool = True) -> Self:
        """As `SentencePieceTokenizer.attaching_punctuation`."""
        return type(self)({key: x.attaching_punctuation(attaches) for key, x in self.parts.items()})

    def for_targets(self, texts: Sequence[str]) -> Self:
        """As `SentencePieceTokenizer.for_targets`."""
        first = self.parts[self.languages[0]]
        return self if first.for_targets(texts) is first else self.attaching_punctuation(False)


def _spelling(part: SentencePieceTokenizer, token: int) -> bytes:
    """A token's UTF-8. A byte-fallback piece, such as <0xC3>, is a part of a character."""
    piece = part.processor.id_to_piece(token)
    if part.processor.is_byte(token):
        return bytes.fromhex(piece[3:5])
    return b"" if part.processor.is_control(token) else piece.encode()
