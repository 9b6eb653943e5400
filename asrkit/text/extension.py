"""Add pieces to a tokenizer, and keep the ids of the old ones."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

from asrkit.text.sentencepiece import WORD_START, SentencePieceTokenizer, commonest_words
from asrkit.text.tags import RESERVED, tags_to_learn, without_tags
from asrkit.text.tokenizer import Tokenizer, as_sentencepiece

MAX_WORDS = 50_000  # pieces are learnt from the most frequent words
MIN_COUNT = 10  # a model could not learn a rarer piece
LONGEST_PIECE = 16


def extend(tokenizer: Tokenizer, texts: Sequence[str], new_pieces: int) -> SentencePieceTokenizer:
    """Add the tags and missing characters of `texts`, then up to `new_pieces` merges of pieces."""
    tokenizer = as_sentencepiece(tokenizer, "Choose vocabulary=keep or replace")
    tags = tags_to_learn(texts)
    tokenizer = with_tags(tokenizer.for_targets(texts), tags)
    left_out = {*tags, *RESERVED}.__contains__
    texts = [tokenizer.alphabet.spell(without_tags(text, left_out)) for text in texts]
    proto, known = tokenizer.proto(), set(tokenizer.pieces)
    # The old normaliser would go on mapping A to a, although both are now pieces.
    proto.normalizer_spec.name, proto.normalizer_spec.precompiled_charsmap = "identity", b""
    lowest = min(piece.score for piece in proto.pieces)
    for character in sorted({c.replace(" ", WORD_START) for c in set().union(*texts)} - known):
        proto.pieces.add(piece=character, score=lowest)
    kind = proto.trainer_spec
    if kind.model_type in (kind.BPE, kind.UNIGRAM):
        spell = SentencePieceTokenizer(proto.SerializeToString()).processor.encode_as_pieces
        words = Counter(word for text in texts for word in text.split()).most_common(MAX_WORDS)
        scores = {piece.piece: piece.score for piece in proto.pieces}
        pairs = commonest_pairs([(spell(word), count) for word, count in words])
        for left, right in islice((x for x in pairs if "".join(x) not in scores), new_pieces):
            # BPE merges by score, so these come last. A unigram piece must beat its parts.
            lowest -= 1
            by_parts = min(scores[left] + scores[right] + math.log(MIN_COUNT), -1)
            scores[left + right] = lowest if kind.model_type == kind.BPE else by_parts
            proto.pieces.add(piece=left + right, score=scores[left + right])
    elif any(len(x.piece) == 1 and x.type == x.USER_DEFINED for x in proto.pieces):
        # Only `kind="word"` makes single characters user-defined pieces.
        for word in [word for word in commonest_words(texts) if word not in known][:new_pieces]:
            proto.pieces.add(piece=word, type=proto.SentencePiece.USER_DEFINED)
    kind.vocab_size = len(proto.pieces)
    return SentencePieceTokenizer(proto.SerializeToString())


def with_tags(tokenizer: SentencePieceTokenizer, tags: Sequence[str]) -> SentencePieceTokenizer:
    """A copy in which `tags` are one token each."""
    proto, known = tokenizer.proto(), set(tokenizer.pieces)
    for tag in tags:
        piece = tokenizer.alphabet.spell(tag).replace(" ", WORD_START)
        if piece not in known and (tokenizer.lacks_tag(tag) or tokenizer.splits(tag)):
            proto.pieces.add(piece=piece, type=proto.SentencePiece.USER_DEFINED)
            proto.trainer_spec.vocab_size = len(proto.pieces)
    return SentencePieceTokenizer(proto.SerializeToString())


def commonest_pairs(words: list[tuple[list[str], int]]) -> Iterator[tuple[str, str]]:
    """Byte-pair encoding, from words that are in pieces already: yield a pair, then merge it."""
    uses: Counter[tuple[str, str]] = Counter()
    words_with = defaultdict(set)  # for each pair, the words that have held it

    def count(number: int, sign: int) -> None:
        pieces, times = words[number]
        for pair in filter(_may_merge, pairwise(pieces)):
            uses[pair] += sign * times
            words_with[pair].add(number)

    for number in range(len(words)):
        count(number, +1)
    while uses and uses[pair := max(uses, key=uses.__getitem__)] >= MIN_COUNT:
        yield pair
        for number in sorted(words_with[pair]):
            count(number, -1)
            pieces, place = words[number][0], 0
            while (place := place + 1) < len(pieces):
                if (pieces[place - 1], pieces[place]) == pair:
                    pieces[place - 1 : place + 1] = ["".join(pair)]
            count(number, +1)


def _may_merge(pair: tuple[str, str]) -> bool:
    """Punctuation and digits stay apart from letters."""
    joined = "".join(pair).removeprefix(WORD_START)
    is_letters = all(unicodedata.category(c)[0] in "LM" or c == "'" for c in joined)
    return is_letters and len(joined) <= LONGEST_PIECE
