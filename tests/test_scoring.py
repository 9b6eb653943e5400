import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asrkit.metrics.analysis import Comparison
from asrkit.text.normalization import Normalizer, english, normalize_target
from asrkit.text.style import Style, mismatch

texts = st.text("ab ", max_size=12)


@pytest.mark.parametrize(
    ("names", "text", "expected"),
    [
        (["unicode"], "ﬁne Ａ", "fine A"),
        (["case"], "Straße ÉTÉ", "strasse été"),
        (["punctuation"], "“Don’t,” he said—3.5 $ well-known.", "Don't he said 3.5 $ well known"),
        (["punctuation"], "नमस्ते। 你好，世界", "नमस्ते 你好世界"),
        (["english"], "Uh, Mr. Grey's colour: twenty-one!", "mister gray is color 21"),
        (["english"], "The cause, kinda.", "the cause kinda"),
        (["punctuation", "english"], "[noise] It's $3.50", "it is $3.50"),
    ],
)
def test_normalisers(names, text, expected):
    assert Normalizer(names, {})(text) == expected


@pytest.fixture(scope="module")
def whispers_normalizer():
    """Transformers' copy, which has the leaderboard's rules and is handed the spellings."""
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer
    from whisper_normalizer.english import EnglishSpellingNormalizer

    return EnglishTextNormalizer(EnglishSpellingNormalizer().mapping)


def test_english_has_whispers_rules_and_no_others(whispers_normalizer):
    from whisper_normalizer.english import EnglishTextNormalizer

    rules = {**EnglishTextNormalizer().replacers, **whispers_normalizer.replacers}
    for pattern in rules:
        text = "He" + pattern.replace(r"\b", " ") + "twenty-one colours (of £3.50)."
        assert english(text) == whispers_normalizer(text)


def test_only_english_leaves_out_a_reference_that_it_empties():
    assert Normalizer(["english"], {}).pair("Uh, [noise]", "the") is None
    assert Normalizer(["english"], {}).pair("ignore_time_segment_in_scoring", "the") is None
    assert Normalizer(["english"], {"Mr": "sir"}).pair("Mister", "uh") == ("sir", "")
    assert Normalizer(["punctuation"], {}).pair("?", "the") == ("", "the")


def test_a_training_target_keeps_its_spelling():
    assert normalize_target("Die Straße, ΟΔΟΣ!", ["punctuation", "case"]) == "die straße οδος"


@pytest.mark.parametrize(
    ("reference", "hypothesis", "expected"),
    [
        ("it is so", "It is so", "references are in lower case and the hypotheses in mixed case"),
        ("IT IS SO", "It is so", "references are in upper case and the hypotheses in mixed case"),
        ("IT IS SO", "it is so", "references are in upper case and the hypotheses in lower case"),
        ("qué es", "¿qué es?", "only the hypotheses are punctuated"),
        ("你好，世界。", "你好世界", "only the references are punctuated"),
        ("It is so, Ann.", "It is so Ann.", None),
        ("l'état des états-unis 3,5 %", "l état des états unis", None),
        ("it is so", "it ⁇ so", None),
        ("ഞാൻ പാവമാണ്", "Nan pavam", None),  # a script without case
        ("It is so.", "", None),  # a model that is still all blank
        pytest.param("it is so " * 99 + "OK.", "it is so " * 99, None, id="a stray capital"),
    ],
)
def test_what_is_a_plain_difference_in_style(reference, hypothesis, expected):
    found = mismatch(Style.of([reference]), Style.of([hypothesis]))
    assert (found and found.removeprefix("the ")) == expected


def test_substitutions_are_of_whole_words_longest_first_and_once():
    table = {"Mr.": "mister", "new york": "ny", "new": "old", "ny": "no", "uh": ""}
    normalizer = Normalizer(["case", "punctuation"], table)
    assert normalizer("Uh, Mr. New of New York renews") == "mister old of ny renews"


def test_the_mixed_rate_counts_han_characters_and_other_words():
    mixed = Comparison(["我用 python 写代码"], ["我用pithon写 代"]).mixed()
    assert (mixed.reference_length, mixed.substitutions, mixed.deletions) == (6, 1, 1)
    assert Comparison(["plain"], ["字"]).mixed() is None


@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=4))
def test_edits_spell_both_sides_and_add_up(pairs):
    comparison = Comparison(*zip(*pairs, strict=True))
    for number, sides in enumerate(pairs):
        for side, text in enumerate(sides):
            assert [edit[side] for edit in comparison.edits(number) if edit[side]] == text.split()
    assert comparison.confusions().total() == comparison.total.words.errors


def test_the_interval_is_that_of_plain_resampling():
    random = np.random.default_rng(1)
    words = random.integers(1, 9, 300)
    errors = random.binomial(words, 0.2)
    comparison = Comparison(["a " * n for n in words], ["a " * n for n in words - errors])
    draws = random.integers(300, size=(5000, 300))
    expected = np.quantile(errors[draws].sum(1) / words[draws].sum(1), [0.025, 0.975])
    assert comparison.interval() == pytest.approx(expected, abs=0.004)
    assert Comparison(["a b c d"], ["a b c"]).interval() is None


def test_han_substitutions_apply_inside_a_run():
    assert (
        Normalizer([], {"甚麼": "什么", "甚": "很", "a": "b"})("你說甚麼呢 aa") == "你說什么呢 aa"
    )
