"""Targets decode to their text, however the run got its tokenizer."""

import io
import random
import unicodedata
from collections import Counter

import pytest
import sentencepiece

from asrkit.inference.aligning.utterance import spell_out
from asrkit.text.extension import extend, with_tags
from asrkit.text.sentencepiece import SentencePieceTokenizer
from asrkit.text.tags import MOST_TAGS, tags_to_learn, without_tags

KINDS = ["bpe", "unigram", "char", "word"]
PARTS = [
    *"the cat Été ılık ß x² 3.5 .5 하나 둘 你好 ー น้ำ ക്കൊ য় việt".split(),  # noqa: SIM905
    *"¿?¡!,.:;'\"«»-()%",
    *["[noise]", "<UNK>", "{breath}", "<no speech>", '[a,"b]'],
]


def nfc(text):
    return unicodedata.normalize("NFC", text)


def random_texts(seed):
    draw = random.Random(seed)
    texts = ("".join(x + draw.choice(["", " "]) for x in draw.sample(PARTS, 7)) for _ in range(60))
    return [nfc(text.strip()) for text in texts]


def users_tokenizer(texts, kind="bpe", rule="identity", **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=(model := io.BytesIO()),
        model_type=kind,
        vocab_size=500,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name=rule,
        minloglevel=2,
        **options,
    )
    return SentencePieceTokenizer.from_foreign(model.getvalue())


def given(texts, *arguments, **options):
    return with_tags(users_tokenizer(texts, *arguments, **options), tags_to_learn(texts))


def from_nemo(kind):
    return users_tokenizer(["the cat's mat"], kind, "nmt_nfkc_cf").attaching_punctuation()


def decomposed(texts):
    return [unicodedata.normalize("NFD", text) for text in texts]


def trained(texts, kind, **options):
    return SentencePieceTokenizer.train(texts, kind=kind, size=120, **options)


def target(tokenizer, text):
    return tokenizer.decode(tokenizer.encode_known(text))


WAYS = {
    **{f"trained {k}": lambda texts, k=k: trained(texts, k) for k in KINDS},
    **{f"extended {k}": lambda t, k=k: extend(trained(["a cat"], k), t, 20) for k in KINDS},
    **{f"NeMo's {k}": lambda t, k=k: extend(from_nemo(k), t, 20) for k in KINDS[:3]},
    **{f"given {k}": lambda texts, k=k: given(texts, k) for k in KINDS[:3]},
    **{f"given NFD {k}": lambda texts, k=k: given(decomposed(texts), k) for k in KINDS[:3]},
    "NeMo's letters": lambda t: extend(SentencePieceTokenizer.of_characters("act "), t, 20),
    "extended NFD": lambda texts: extend(users_tokenizer(decomposed(["하나 é"])), texts, 20),
    "given bytes": lambda texts: given(texts[:2], byte_fallback=True),
    "given phrases": lambda texts: given(texts * 2, split_by_whitespace=False),
    "given suffixes": lambda texts: given(texts, treat_whitespace_as_suffix=True),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", range(3))
def test_targets_decode_to_their_text(way, seed):
    tokenizer = WAYS[way](texts := random_texts(seed))
    assert [target(tokenizer, text) for text in texts] == texts
    assert not any(map(tokenizer.unknown_characters, texts))
    for tag in tags_to_learn(texts) if way != "given bytes" else []:
        assert sum(not tokenizer.is_space(x) for x in tokenizer.encode_known(tag)) == 1


@pytest.mark.parametrize("way", WAYS)
def test_unk_is_left_out_whole(way):
    texts = ["one <unk> two", "<s> nun </s>", "<unk>", "no <unk>, a<unk>b"]
    tokenizer = WAYS[way](texts)
    assert [target(tokenizer, text) for text in texts] == ["one two", "nun", "", "no, a b"]
    assert tokenizer.unknown_characters(texts[0]) == {"<unk>": 1}


@pytest.mark.parametrize("kind", KINDS)
def test_unk_is_one_token_on_request(kind):
    tokenizer = trained(["one <unk> two"], kind, pieces=["<unk>", "<unk>"])
    assert tokenizer.pieces.index("<unk>") in tokenizer.encode_known("one <unk> two")
    assert target(tokenizer, "one <unk> two") == "one <unk> two"


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_of_tags_alone_and_one_of_too_many(kind):
    assert target(trained(["[noise]", ""], kind), "[noise]") == "[noise]"
    texts = [f"[laughter-{number}]" for number in range(2 * MOST_TAGS)]
    tokenizer = trained(texts, kind)
    assert [target(tokenizer, text) for text in texts] == texts


@pytest.mark.parametrize("tag", ["<UNK>", "[cat]", "{the}", "<the cat>"])
def test_a_tag_that_cannot_be_written_leaves_no_letters(tag):
    assert target(from_nemo("bpe"), f"the {tag} cat") == "the cat"


def test_alignment_spells_no_part_of_a_tag():
    tokenizer = from_nemo("char")
    tokens, words = spell_out(tokenizer, "the [cat] <a cat> mat", Counter())
    assert [tokenizer.decode(tokens[span]) for _, span in words] == ["the", "", "", "", "mat"]


def test_what_is_no_tag_stays():
    assert without_tags("a < b > c, [] 你<unk>好", lambda _: True) == "a < b > c, [] 你好"


@pytest.mark.parametrize(
    "written",
    ["\u1112\u1161\u1102\u1161", "\u09ae\u09df", "vi\u00ea\u0323t", "\u304b\u3099"],
    ids=["jamo", "nukta", "one mark apart", "dakuten"],
)
def test_the_targets_are_in_the_tokenizers_own_form(written):
    tokenizer = users_tokenizer([written], "char")
    assert nfc(written) != written
    assert tokenizer.encode_known(nfc(written)) == tokenizer.processor.encode(written)
    assert extend(tokenizer, [nfc(written)], 0).pieces == tokenizer.pieces
