"""Add pieces to a tokenizer, and leave the old ones their ids."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from asrkit.text.sentencepiece import WORD_START, SentencePieceTokenizer, commonest_words

MOST_WORDS = 50_000  # the commonest, from which pieces are learnt
FEWEST_USES = 10  # of a new piece; a rarer one could not be learnt
LONGEST_PIECE = 16


def extend(
    tokenizer: SentencePieceTokenizer, texts: Sequence[str], new_pieces: int
) -> SentencePieceTokenizer:
    """Every character of `texts` that it lacks, then up to `new_pieces` joined from its pieces."""
    proto, known = tokenizer.proto(), set(tokenizer.pieces)
    # Or it would go on reading A as a, although it can now write both.
    proto.normalizer_spec.name, proto.normalizer_spec.precompiled_charsmap = "identity", b""
    lowest = min(piece.score for piece in proto.pieces)
    for character in sorted({c.replace(" ", WORD_START) for c in set().union(*texts)} - known):
        proto.pieces.add(piece=character, score=lowest)
    kind = proto.trainer_spec
    if kind.model_type in (kind.BPE, kind.UNIGRAM):
        spell = SentencePieceTokenizer(proto.SerializeToString()).processor.encode_as_pieces
        words = Counter(word for text in texts for word in text.split()).most_common(MOST_WORDS)
        scores = {piece.piece: piece.score for piece in proto.pieces}
        pairs = commonest_pairs([(spell(word), count) for word, count in words])
        for left, right in pairs if new_pieces else ():
            if left + right not in scores:
                # BPE joins by score, so these come last. A unigram piece must beat its parts.
                lowest -= 1
                by_parts = min(scores[left] + scores[right] + math.log(FEWEST_USES), -1)
                scores[left + right] = lowest if kind.model_type == kind.BPE else by_parts
                proto.pieces.add(piece=left + right, score=scores[left + right])
                if not (new_pieces := new_pieces - 1):
                    break
    elif is_of_words(tokenizer):
        for word in [word for word in commonest_words(texts) if word not in known][:new_pieces]:
            proto.pieces.add(piece=word, type=proto.SentencePiece.USER_DEFINED)
    kind.vocab_size = len(proto.pieces)
    return SentencePieceTokenizer(proto.SerializeToString())


def is_of_words(tokenizer: SentencePieceTokenizer) -> bool:
    """As `kind="word"` makes them: even its characters are listed pieces."""
    pieces = tokenizer.proto().pieces
    return any(len(piece.piece) == 1 and piece.type == piece.USER_DEFINED for piece in pieces)


def commonest_pairs(words: list[tuple[list[str], int]]) -> Iterator[tuple[str, str]]:
    """Byte-pair encoding, from words that are in pieces already: yield a pair, then join it."""
    uses: Counter[tuple[str, str]] = Counter()
    homes = defaultdict(set)  # for each pair, the words that have held it

    def count(number: int, sign: int) -> None:
        pieces, times = words[number]
        for pair in filter(_may_join, pairwise(pieces)):
            uses[pair] += sign * times
            homes[pair].add(number)

    for number in range(len(words)):
        count(number, +1)
    while uses and uses[pair := max(uses, key=uses.__getitem__)] >= FEWEST_USES:
        yield pair
        for number in sorted(homes[pair]):
            count(number, -1)
            pieces, place = words[number][0], 0
            while (place := place + 1) < len(pieces):
                if (pieces[place - 1], pieces[place]) == pair:
                    pieces[place - 1 : place + 1] = ["".join(pair)]
            count(number, +1)


def _may_join(pair: tuple[str, str]) -> bool:
    """Punctuation and digits stay apart from letters."""
    joined = "".join(pair).removeprefix(WORD_START)
    is_letters = all(unicodedata.category(c)[0] in "LM" or c == "'" for c in joined)
    return is_letters and len(joined) <= LONGEST_PIECE
