import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from asrkit.errors import UserError
from asrkit.text.extension import extend
from asrkit.text.sentencepiece import SentencePieceTokenizer

TEXTS = ["the cat sat on the mat", "Ça va, très bien!", "x² ﬁ", "你好 世界", "привет мир", ""]


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char", "word"])
@pytest.mark.parametrize("size", [1, 45, 5000])
@pytest.mark.parametrize(
    "texts", [TEXTS, ["a"], ["no " * 3000 + "end"]], ids=["mixed", "a", "long"]
)
def test_any_size_trains_and_writes_its_text_exactly(kind, size, texts):
    tokenizer = SentencePieceTokenizer.train(texts, kind=kind, size=size)
    assert [tokenizer.decode(tokenizer.encode(text)) for text in texts] == texts
    assert (
        SentencePieceTokenizer.train(texts, kind=kind, size=size).serialized == tokenizer.serialized
    )


def test_the_size_is_met_where_the_text_allows():
    assert len(SentencePieceTokenizer.train(TEXTS, kind="bpe", size=45)) == 45


def test_words_cover_any_tokens_in_order():
    tokenizer = SentencePieceTokenizer.train(TEXTS, kind="bpe", size=50)

    @given(st.lists(st.integers(0, len(tokenizer) - 1), max_size=12))
    def check(tokens):
        words = tokenizer.words(tokens)
        assert [word for word, _ in words] == tokenizer.processor.decode(tokens).split()
        assert all(tokens[span] for _, span in words)
        assert [span.start for _, span in words] == sorted(span.start for _, span in words)

    check()


def test_a_given_tokenizer_loses_the_paths_of_its_training(tmp_path):
    (tmp_path / "text").write_text("\n".join(TEXTS))
    sentencepiece.SentencePieceTrainer.train(
        input=str(tmp_path / "text"), model_prefix=str(tmp_path / "own"), model_type="char"
    )
    original = SentencePieceTokenizer((tmp_path / "own.model").read_bytes())
    tokenizer = SentencePieceTokenizer.from_file(tmp_path / "own.model")
    assert bytes(tmp_path) in original.serialized
    assert bytes(tmp_path) not in tokenizer.serialized
    assert tokenizer.encode(TEXTS[0]) == original.encode(TEXTS[0])
    with pytest.raises(UserError, match=r"own\.vocab: not a SentencePiece model"):
        SentencePieceTokenizer.from_file(tmp_path / "own.vocab")


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char", "word"])
def test_given_pieces_are_one_token_each(kind):
    tokenizer = SentencePieceTokenizer.train(
        ["six on six <noise>"], kind=kind, size=5, pieces=["six", "<noise>"]
    )
    tokens = tokenizer.encode("six six <noise>")
    assert (len(tokens), tokenizer.decode(tokens)) == (6, "six six <noise>")


def test_the_commonest_words_are_tokens_and_the_others_are_spelt():
    tokenizer = SentencePieceTokenizer.train(["six six ten ten a one"], kind="word", size=12)
    pieces = tokenizer.processor.encode_as_pieces("ten six one")
    assert (len(tokenizer), " ".join(pieces)) == (12, "▁ ten ▁ six ▁ o n e")


def test_words_do_not_swallow_given_pieces_or_fail_on_odd_text():
    texts = ["hi <noise>, yes<noise>", "a" * 9000, "a\0b <unk> a▁b ▁"]
    tokenizer = SentencePieceTokenizer.train(texts, kind="word", size=99, pieces=["<noise>"])
    assert tokenizer.processor.encode_as_pieces(texts[0]).count("<noise>") == 2


def test_a_vocabulary_of_words_is_extended_by_words():
    old = SentencePieceTokenizer.train(["one two"], kind="word", size=99)
    new = extend(old, ["three three ten"], new_pieces=1)
    assert new.pieces[: len(old)] == old.pieces
    assert " ".join(new.processor.encode_as_pieces("one three ten")) == "▁ one ▁ three ▁ t e n"
