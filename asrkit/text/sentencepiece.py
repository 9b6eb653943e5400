"""SentencePiece: between text and token ids."""

import importlib
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

import sentencepiece

from asrkit.cjk import UNSPACED
from asrkit.errors import UserError, first_line
from asrkit.settings import Count
from asrkit.text.composition import Alphabet, composed
from asrkit.text.tags import OTHER_UNKNOWN, RESERVED, TAG, UNKNOWN, tags_to_learn, without_tags
from asrkit.types import Pronunciations

WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"
# A mark in a field that SentencePiece ignores, so that it goes wherever the tokenizer does.
ATTACHES_PUNCTUATION = "asrkit: no space before punctuation"
# What is attached, as a whole word. Other marks, such as "¿", "[" and "-", do follow a space.
CLOSING_MARKS = re.compile("[,.:;?!]+")
Kind = Literal["bpe", "unigram", "char", "word"]
LARGEST_FILE = 64 * 2**20
LONGEST_WORD = 32  # characters
NOT_IN_A_WORD = (WORD_START, "\0", UNKNOWN)  # SentencePiece has its own uses for them


class SentencePieceTokenizer:
    """A `Tokenizer` with a BPE, unigram, character or word vocabulary."""

    kind = "sentencepiece"
    has_alternatives = False

    def __init__(self, serialized: bytes) -> None:
        if not serialized:
            raise ValueError("the SentencePiece model is empty")
        self.serialized = serialized
        self.attaches_punctuation = ATTACHES_PUNCTUATION.encode() in serialized
        try:
            self.processor = sentencepiece.SentencePieceProcessor(model_proto=serialized)
        except RuntimeError as error:
            raise ValueError("not a SentencePiece model") from error

    @classmethod
    def from_file(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                return cls.from_foreign(file.read(LARGEST_FILE))
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise UserError(
                f"{path}: {cause}. Give tokenizer.path a SentencePiece .model file, "
                "or leave it out to train one."
            ) from error

    @classmethod
    def from_foreign(cls, serialized: bytes) -> Self:
        """A model file must hold no path of the machine on which its tokenizer was trained."""
        proto = cls(serialized).proto()
        proto.trainer_spec.ClearField("input")
        proto.trainer_spec.ClearField("model_prefix")
        proto.normalizer_spec.ClearField("normalization_rule_tsv")
        return cls(proto.SerializeToString())

    @classmethod
    def of_characters(cls, characters: Sequence[str]) -> Self:
        """Each character's id is its index. <unk>, which SentencePiece requires, comes last."""
        proto = _schema().ModelProto()
        for character in characters:
            proto.pieces.add(piece=character.replace(" ", WORD_START))
        proto.pieces.add(piece=UNKNOWN, type=proto.SentencePiece.UNKNOWN)
        proto.trainer_spec.model_type = proto.trainer_spec.CHAR
        proto.normalizer_spec.name, proto.normalizer_spec.add_dummy_prefix = "identity", False
        return cls(proto.SerializeToString())

    @classmethod
    def of_symbols(cls, symbols: Sequence[str]) -> Self:
        """<unk>, then each of `symbols` as one token, then a space: NeMo's special tokens."""
        proto = _schema().ModelProto()
        proto.pieces.add(piece=UNKNOWN, type=proto.SentencePiece.UNKNOWN)
        for symbol in symbols:
            proto.pieces.add(piece=symbol, type=proto.SentencePiece.USER_DEFINED)
        proto.pieces.add(piece=WORD_START)
        spec = proto.trainer_spec
        spec.model_type, spec.vocab_size = spec.BPE, len(proto.pieces)
        spec.bos_id = spec.eos_id = -1
        proto.normalizer_spec.name = "identity"
        return cls(proto.SerializeToString())

    @classmethod
    def train(
        cls, texts: Sequence[str], *, kind: Kind, size: Count, pieces: Sequence[str] = ()
    ) -> Self:
        """Learn about `size` pieces: fewer from a small text, more if it has more characters.

        Each of `pieces` and each tag is one token wherever it occurs, and is never joined to
        another. With "word", so are the commonest words, and others are made of those and of
        characters. A reserved tag, such as <unk>, is left out unless it is in `pieces`.
        """
        texts = [composed(text) for text in texts]
        given = dict.fromkeys([*map(composed, pieces), *tags_to_learn(texts)])
        texts = [without_tags(text, lambda x: x in RESERVED and x not in given) for text in texts]
        pieces = [piece.replace(" ", WORD_START) for piece in given]
        untagged = [without_tags(text, given.__contains__) for text in texts]
        alphabet = {WORD_START}.union(*untagged) - {" "}
        if not any(texts):
            raise UserError("Every training transcript is empty. Check the text in data.train.")
        if kind == "word":
            kind, pieces = "char", with_words(pieces, untagged, size)
        smallest, serialized = len(alphabet) + len(pieces) + 1, io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=filter(None, texts),
                model_writer=serialized,
                model_type=kind,
                vocab_size=smallest if kind == "char" else max(size, smallest),
                user_defined_symbols=list(pieces),
                unk_piece=OTHER_UNKNOWN if UNKNOWN in pieces else UNKNOWN,
                hard_vocab_limit=False,
                character_coverage=1.0,
                normalization_rule_name="identity",  # so the model can write its references
                max_sentence_length=2**20,
                bos_id=-1,
                eos_id=-1,
                num_threads=1,  # unigram's result depends on the number of threads
                minloglevel=2,
            )
        except RuntimeError as error:
            raise UserError(
                f"SentencePiece could not learn from the training text ({first_line(error)}). "
                "Try tokenizer.kind=char, or give tokenizer.path."
            ) from error
        return cls(serialized.getvalue())

    def __len__(self) -> int:
        return self.processor.vocab_size()

    @property
    def unknown_id(self) -> int:
        return self.processor.unk_id()

    @property
    def unknown_ids(self) -> list[int]:
        return [self.unknown_id]

    @cached_property
    def alphabet(self) -> Alphabet:
        return Alphabet(self.pieces)

    def encode(self, text: str, language: str | None = None) -> list[int]:
        return self.processor.encode(self.alphabet.spell(text))

    def encode_known(self, text: str, language: str | None = None) -> list[int]:
        tokens, unknown = self.encode(without_tags(text, self.lacks_tag)), self.unknown_id
        return [token for token in tokens if token != unknown] if unknown in tokens else tokens

    def encode_word(self, word: str, *, is_first: bool, language: str | None = None) -> list[int]:
        tokens, space = self.encode_known(word), self.processor.piece_to_id(WORD_START)
        has_start = tokens and self.processor.id_to_piece(tokens[0]).startswith(WORD_START)
        needs_space = not (is_first or has_start or space == self.unknown_id)
        return [space, *tokens] if needs_space or not tokens else tokens

    def pronunciations(self, text: str, language: str | None = None) -> Pronunciations:
        tokens = self.encode_known(text)
        return word_by_word(tokens, self.processor.id_to_piece(tokens))

    @property
    def pieces(self) -> list[str]:
        return self.processor.id_to_piece(list(range(len(self))))

    def proto(self) -> Any:
        return _schema().ModelProto.FromString(self.serialized)

    def unknown_characters(self, text: str, language: str | None = None) -> Counter[str]:
        """A character that the normaliser maps to another, such as A to a, is unknown too."""
        found = Counter(filter(self.lacks_tag, TAG.findall(text)))
        if not self.writes(text := without_tags(composed(text), lambda tag: True)):
            # One letter may stand for two characters of NFC, of which neither is a piece.
            text = self.alphabet.spell(text)
            unknown = set(filter(self.lacks, set(text)))
            found.update(character for character in text if character in unknown)
        return found

    def writes(self, text: str) -> bool:
        return composed(self.processor.decode(self.encode(text))).strip() == composed(text)

    def lacks(self, character: str, language: str | None = None) -> bool:
        if character in (" ", WORD_START):
            return self.processor.piece_to_id(WORD_START) == self.unknown_id
        return not self.writes(character)

    def lacks_tag(self, tag: str) -> bool:
        return not self.writes(tag) or (tag in RESERVED and self.splits(tag))

    def splits(self, tag: str) -> bool:
        return sum(not self.is_space(token) for token in self.encode(tag)) > 1

    def is_space(self, token: int) -> bool:
        return self.processor.id_to_piece(token) == WORD_START

    def decode(self, tokens: list[int]) -> str:
        return " ".join(word for word, _ in self.words(tokens))

    def words(self, tokens: list[int]) -> list[tuple[str, slice]]:
        return split_words(
            self.processor.id_to_piece(tokens),
            lambda span: self.processor.decode(tokens[span]),
            attaches_punctuation=self.attaches_punctuation,
        )

    def attaching_punctuation(self, attaches: bool = True) -> Self:
        """A copy that writes no space before `CLOSING_MARKS`, which NeMo's models may rely on."""
        if self.attaches_punctuation == attaches:
            return self
        proto = self.proto()
        marks = proto.trainer_spec.accept_language
        (marks.append if attaches else marks.remove)(ATTACHES_PUNCTUATION)
        return type(self)(proto.SerializeToString())

    def for_targets(self, texts: Sequence[str]) -> Self:
        """A copy that keeps the space before `CLOSING_MARKS`, if any of `texts` has one."""
        is_spaced = any(CLOSING_MARKS.fullmatch(x) for text in texts for x in text.split()[1:])
        return self.attaching_punctuation(False) if is_spaced else self


def split_words(
    pieces: Sequence[str], text: Callable[[slice], str], *, attaches_punctuation: bool
) -> list[tuple[str, slice]]:
    """`text` decodes a slice of `pieces`. The words are in NFC, as transcripts are.

    The words of one piece share their slice.
    """
    starts = [n for n, piece in enumerate(pieces) if n == 0 or piece.startswith(WORD_START)]
    words: list[tuple[str, slice]] = []
    for span in map(slice, starts, [*starts[1:], len(pieces)]):
        for word in composed(text(span)).split():
            if attaches_punctuation and words and CLOSING_MARKS.fullmatch(word):
                before, earlier = words.pop()
                words.append((before + word, slice(earlier.start, span.stop)))
            else:
                words.append((word, span))
    return words


def word_by_word(tokens: list[int], pieces: Sequence[str]) -> Pronunciations:
    """`pieces` are the texts of `tokens`. In a script without spaces, each is a word."""
    starts = [
        n
        for n, piece in enumerate(pieces)
        if n == 0
        or piece.startswith(WORD_START)
        or (UNSPACED.match(piece) and pieces[n - 1] != WORD_START)
    ]
    words = [[tokens[a:b]] for a, b in pairwise([*starts, len(tokens)])]
    spaces = frozenset(tokens[n] for n in starts if pieces[n] == WORD_START)
    return Pronunciations(words, spaces=spaces)


def with_words(pieces: Sequence[str], texts: Sequence[str], size: int) -> list[str]:
    """`pieces`, all characters, and as many words as a vocabulary of `size` has room for."""
    # SentencePiece would leave out the characters that occur only inside pieces.
    characters = sorted(set().union(*texts) - {" ", *NOT_IN_A_WORD, *pieces})
    words = [word for word in commonest_words(texts) if not any(x in word for x in pieces)]
    room = size - len([*pieces, *characters, WORD_START, UNKNOWN])
    return [*pieces, *characters, *words[: max(0, room)]]


def commonest_words(texts: Sequence[str]) -> list[str]:
    """The words that can be pieces, the most frequent first."""
    uses = Counter(word for text in texts for word in text.split())
    return [
        word
        for word, _ in uses.most_common()
        if 1 < len(word) <= LONGEST_WORD and not any(x in word for x in NOT_IN_A_WORD)
    ]


def _schema() -> Any:
    """Import the schema late, because protobuf is slow to load and decoding does not need it."""
    return importlib.import_module("sentencepiece.sentencepiece_model_pb2")
