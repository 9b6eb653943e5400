"""`tokenizer.json` as the SentencePiece model that it was converted from."""

import base64
import re
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from asrkit.checkpoint.foreign_config import Section
from asrkit.errors import UserError
from asrkit.text.sentencepiece import CLOSING_MARKS, WORD_START, SentencePieceTokenizer

Piece = ModelProto.SentencePiece
# A decoder's step in asrkit's exports. Earlier ones dropped the space before any punctuation.
ATTACH_PUNCTUATION, ATTACH_ANY_PUNCTUATION = (
    {"type": "Replace", "pattern": {"Regex": pattern}, "content": ""}
    for pattern in (f" +(?={CLOSING_MARKS.pattern}( |$))", r" (?=\p{P})")
)


def translate_tokenizer(stored: Section, size: int, *, prompted: bool) -> SentencePieceTokenizer:
    """A tokenizer of the first `size` ids in `stored`. Any blank comes after them.

    A `prompted` model's special tokens are ordinary symbols, as in NeMo, so that text encodes them.
    """
    proto, model = ModelProto(), stored.section("model")
    if model.one_of("type", "BPE", "Unigram") == "BPE":
        model.only(continuing_subword_prefix=(None, ""), end_of_word_suffix=(None, ""))
        # Ids are in the order of the merges, which is all that BPE's scores say.
        pieces = {number: (piece, -number) for piece, number in model.get("vocab").items()}
        unknown = model.get("unk_token", kind=str)
        kind = "CHAR" if model.get("merges") == [] else "BPE"
    else:
        pieces = dict(enumerate(model.get("vocab")))
        unknown = pieces[model.get("unk_id", kind=int)][0]
        kind = "UNIGRAM"
    proto.trainer_spec.model_type = getattr(proto.trainer_spec, kind)
    added = {token["id"]: token for token in stored.get("added_tokens", [])}
    if prompted:
        added = {number: token | {"special": False} for number, token in added.items()}
    pieces |= {number: (token["content"], 0) for number, token in added.items()}
    count = len(pieces if prompted else pieces.keys() - {size})
    if count != size or any(number not in pieces for number in range(size)):
        raise UserError(
            f"its tokenizer has {count:,} pieces{'' if prompted else ' beside blank'}, and its "
            f"config asks for ids 0 to {size - 1:,}. Put the model's own tokenizer.json there."
        )
    for number in range(size):
        piece, score = pieces[number]
        proto.pieces.add(piece=piece, score=score, type=type_of(piece, unknown, added.get(number)))
    if model.get("byte_fallback") and any(piece.piece == "<0x00>" for piece in proto.pieces):
        model.refuse("byte_fallback", "vocabularies without byte pieces")
    proto.trainer_spec.vocab_size = size
    proto.trainer_spec.unk_id = [piece.piece for piece in proto.pieces].index(unknown)
    proto.trainer_spec.bos_id = proto.trainer_spec.eos_id = -1
    set_normalizer(proto.normalizer_spec, stored)
    set_pre_tokenizer(proto, stored.section("pre_tokenizer"))
    tokenizer = SentencePieceTokenizer(proto.SerializeToString())
    steps = (stored.get("decoder") or {}).get("decoders", [])
    attaches = ATTACH_PUNCTUATION in steps or ATTACH_ANY_PUNCTUATION in steps
    return tokenizer.attaching_punctuation(attaches)


def type_of(piece: str, unknown: str, added: dict[str, Any] | None) -> int:
    if piece == unknown:
        return Piece.UNKNOWN
    if added is None:
        return Piece.NORMAL
    return Piece.CONTROL if added["special"] else Piece.USER_DEFINED  # a control has no text


def set_pre_tokenizer(proto: Any, stored: Section) -> None:
    """Metaspace, and in asrkit's exports a Split that sets the user-defined pieces apart."""
    steps = stored.get("pretokenizers") or [stored.values]
    spaces, *splits = (Section(values, stored.name) for values in steps)
    spaces.only(type=("Metaspace",), replacement=(WORD_START,))
    scheme = spaces.one_of("prepend_scheme", "always", "first", "never")
    proto.normalizer_spec.add_dummy_prefix = scheme != "never"
    for split in splits:
        split.only(type=("Split",), behavior=("Isolated",), invert=(False,))
        by_pattern = {re.escape(piece.piece): piece for piece in proto.pieces}
        for choice in re.findall(r"(?:\\.|[^|\\])+", split.get("pattern")["Regex"], re.DOTALL):
            if choice not in by_pattern:
                split.refuse("pattern", "a choice of the vocabulary's pieces")
            by_pattern[choice].type = Piece.USER_DEFINED


def set_normalizer(spec: Any, stored: Section) -> None:
    spec.name = "identity"
    normalizer = stored.get("normalizer") or {"normalizers": []}
    for values in normalizer.get("normalizers", [normalizer]):
        step = Section(values, "normalizer.")
        # Stripping and merging spaces is what SentencePiece does by itself.
        kind = step.one_of("type", "Precompiled", "Strip", "Replace")
        if kind == "Precompiled" and step.get("precompiled_charsmap"):
            spec.name = "user_defined"
            spec.precompiled_charsmap = base64.b64decode(step.get("precompiled_charsmap"))
        elif kind == "Replace":
            step.only(pattern=({"Regex": " {2,}"},), content=(WORD_START, " "))
