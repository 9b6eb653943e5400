"""A SentencePiece model as `tokenizer.json`: the reverse of `tokenizer.py`."""

import base64
import re
from typing import Any

from asrkit.checkpoint.transformers.tokenizer import ATTACH_PUNCTUATION, Piece
from asrkit.text.sentencepiece import WORD_START, SentencePieceTokenizer

Json = dict[str, Any]


def tokenizer_obstacles(tokenizer: SentencePieceTokenizer, blank: str) -> list[str]:
    proto, found = tokenizer.proto(), []
    spec = proto.trainer_spec
    if spec.model_type == spec.WORD:
        found.append("its tokenizer is SentencePiece's word model, not BPE, unigram or characters")
    if any(piece.type in (Piece.BYTE, Piece.UNUSED) for piece in proto.pieces):
        found.append("its tokenizer has byte pieces or unused ones")
    if spec.treat_whitespace_as_suffix or not proto.normalizer_spec.escape_whitespaces:
        found.append(f"its tokenizer does not start words with {WORD_START}")
    scores = [x.score for x in proto.pieces if x.type == Piece.NORMAL and len(x.piece) > 1]
    if spec.model_type == spec.BPE and scores != sorted(scores, reverse=True):
        found.append("its BPE pieces are not in the order of their merges")
    if blank in tokenizer.pieces:
        found.append(f"its tokenizer has the piece {blank}, which is blank's name there")
    return found


def tokenizer_json(tokenizer: SentencePieceTokenizer, blank: str) -> Json:
    proto = tokenizer.proto()
    special = {
        number: piece.piece
        for number, piece in enumerate(proto.pieces)
        if piece.type in (Piece.UNKNOWN, Piece.CONTROL)
    }
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": content, **flags, "special": True}
            for number, content in (special | {len(tokenizer): blank}).items()
        ],
        "normalizer": normalizer(proto.normalizer_spec),
        "pre_tokenizer": pre_tokenizer(proto),
        "decoder": decoder(tokenizer),
        "model": model(proto, tokenizer.unknown_id),
    }


def normalizer(spec: Any) -> Json:
    steps: list[Json] = []
    if spec.precompiled_charsmap:
        table = base64.b64encode(spec.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": table})
    if spec.remove_extra_whitespaces:
        steps.append({"type": "Strip", "strip_left": True, "strip_right": True})
        steps.append(replace(" {2,}", " "))
    return {"type": "Sequence", "normalizers": steps}


def pre_tokenizer(proto: Any) -> Json:
    spaces = {
        "type": "Metaspace",
        "replacement": WORD_START,
        "prepend_scheme": "always" if proto.normalizer_spec.add_dummy_prefix else "never",
        "split": False,
    }
    # Not as added tokens: Metaspace starts a word after each of those, so 25 would become 2 5.
    listed = [piece.piece for piece in proto.pieces if piece.type == Piece.USER_DEFINED]
    if not listed:
        return spaces
    pattern = {"Regex": "|".join(map(re.escape, sorted(listed, key=len, reverse=True)))}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [spaces, split]}


def decoder(tokenizer: SentencePieceTokenizer) -> Json:
    """As `SentencePieceTokenizer.decode`, with one space between words and none at the ends."""
    steps = [replace(WORD_START, " "), {"type": "Fuse"}]
    if tokenizer.attaches_punctuation:
        steps.append(ATTACH_PUNCTUATION)
    return {"type": "Sequence", "decoders": [*steps, replace(" {2,}", " "), replace("^ | $", "")]}


def replace(pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def model(proto: Any, unknown: int) -> Json:
    pieces, spec = proto.pieces, proto.trainer_spec
    if spec.model_type == spec.UNIGRAM:
        return {"type": "Unigram", "unk_id": unknown, "vocab": [[x.piece, x.score] for x in pieces]}
    normal = dict.fromkeys(piece.piece for piece in pieces if piece.type == Piece.NORMAL)
    # SentencePiece joins any two neighbours that spell a piece, the earliest such piece first.
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in normal
        for cut in range(1, len(piece))
        if piece[:cut] in normal and piece[cut:] in normal
    ]
    return {
        "type": "BPE",
        "unk_token": pieces[unknown].piece,
        "fuse_unk": True,
        "ignore_merges": any(piece.type == Piece.USER_DEFINED for piece in pieces),
        "vocab": {piece.piece: number for number, piece in enumerate(pieces)},
        "merges": merges if spec.model_type == spec.BPE else [],
    }
