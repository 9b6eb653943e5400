import pickle

import pytest

from asrkit.errors import UserError
from asrkit.text.aggregate import SPECIAL, AggregateTokenizer
from asrkit.text.sentencepiece import SentencePieceTokenizer
from asrkit.text.tokenizer import load_tokenizer

TEXTS = {"en": ["one two three ."] * 5, "de-DE": ["eins zwei fünf ."] * 5}


@pytest.fixture(scope="module")
def tokenizer():
    parts = {key: SentencePieceTokenizer.train(x, kind="bpe", size=30) for key, x in TEXTS.items()}
    return AggregateTokenizer.with_special_tokens(["en", "<|de|>", "<pad>"], parts)


def in_part(tokenizer, name, text):
    return [tokenizer.offsets[name] + token for token in tokenizer.parts[name].encode(text)]


def test_text_goes_to_its_language_and_special_tokens_to_their_part(tokenizer):
    assert ([*tokenizer.parts], tokenizer.languages) == ([SPECIAL, *TEXTS], [*TEXTS])
    en, de = map(tokenizer.pieces.index, ["<|en|>", "<|de|>"])
    assert tokenizer.encode("<|en|><|de|>") == [en, de]
    assert tokenizer.encode("<|en|>eins<|de|>", "de") == [
        en,
        *in_part(tokenizer, "de-DE", "eins"),
        de,
    ]
    assert tokenizer.encode("ee <|fr|>", "en") == in_part(tokenizer, "en", "ee <|fr|>")
    for language in ("fr", SPECIAL):
        with pytest.raises(UserError, match=f"no language '{language}'. Choose from en, de-DE"):
            tokenizer.encode("one", language)


def test_without_a_language_the_best_one_writes(tokenizer):
    for name, text in {"en": "one two", "de-DE": "fünf zwei"}.items():
        assert tokenizer.encode(text) == in_part(tokenizer, name, text)
        assert tokenizer.encode_word(text[:4], is_first=False) == in_part(tokenizer, name, text[:4])


def test_each_language_has_its_own_unknown_characters(tokenizer):
    assert [tokenizer.lacks("ü", x) for x in ("en", "de", None)] == [True, False, False]
    assert tokenizer.unknown_characters("<|en|>oneü", "en") == {"ü": 1}
    assert not tokenizer.unknown_characters("fünf")
    assert tokenizer.encode("oneü", "en")[-1] in tokenizer.unknown_ids
    assert tokenizer.encode_known("oneü", "en") == tokenizer.encode("one", "en")


def test_words_may_mix_languages(tokenizer):
    first, second = tokenizer.encode("one", "en"), tokenizer.encode("fünf .", "de")
    tokens = first + second
    assert tokenizer.decode(tokens) == "one fünf ."
    assert tokenizer.attaching_punctuation().words(tokens) == [
        ("one", slice(0, len(first))),
        ("fünf.", slice(len(first), len(tokens))),
    ]
    assert not tokenizer.attaching_punctuation().for_targets(["oui ?"]).attaches_punctuation


def test_byte_pieces_spell_a_character(tokenizer):
    proto = tokenizer.parts["en"].proto()
    proto.trainer_spec.byte_fallback = True
    for byte in range(256):
        proto.pieces.add(piece=f"<0x{byte:02X}>", type=proto.SentencePiece.BYTE)
    with_bytes = AggregateTokenizer({"en": SentencePieceTokenizer(proto.SerializeToString())})
    assert with_bytes.decode(with_bytes.encode("one жü")) == "one жü"


def test_it_is_stored_and_pickled(tokenizer):
    for copy in (
        load_tokenizer("aggregate", tokenizer.serialized),
        pickle.loads(pickle.dumps(tokenizer)),
    ):
        assert (copy.offsets, copy.pieces) == (tokenizer.offsets, tokenizer.pieces)


@pytest.mark.parametrize(
    "damaged", [b"\xff", b"[]", b"{}", b'{"en": 1}', b'{"en": "AAAA"}', b"[" * 100_000], ids=len
)
def test_damaged_bytes_are_refused(damaged):
    with pytest.raises(ValueError, match="not an aggregate tokenizer"):
        load_tokenizer("aggregate", damaged)
