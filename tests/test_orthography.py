"""The normalisers in other scripts than English's, and with tags."""

import unicodedata

import pytest

from asrkit.metrics.analysis import Comparison
from asrkit.text.normalization import Normalizer, normalize_target

ALL = ["unicode", "case", "punctuation"]


@pytest.mark.parametrize(
    ("reference", "hypothesis", "words"),
    [
        ("İstanbul IŞIK", "istanbul ışık", 2),
        ('he [the king] said"so"twice', "he the king said so twice", 6),
        ("ԵՎ նա", "և նա", 2),
        ("KIZ", "kız", 1),
        ("Instagram'da açık", "instagram’da açık", 2),
        ("İki", "i\u0307ki", 1),
        ("QIZ ƏLİ", "qız əli", 2),
        ("I saw Iğdır. It is", "i saw ığdır it is", 5),
        ("ΟΔΟΣ, οδός;", "οδοσ οδός", 2),
        ("\u0390", "\u03aa\u0301", 1),
        ("こんにちは、みなさん。コーヒー・ゼリー、3つ", "こんにちはみなさんコーヒーゼリー3つ", 1),
        ("他说‘你好’，Tom", "他说你好Tom", 1),
        ("“สวัสดี”ครับ พ.ศ.", "สวัสดีครับ พศ", 2),
        ("ខ្ញុំ\u200bទៅ។", "ខ្ញុំទៅ", 1),
        ("བོད་སྐད།", "བོད སྐད", 2),
        ("‘안녕’이라고 했다.", "안녕이라고 했다", 2),
        ("ինչպե՞ս ես։ Այո՛", "ինչպես ես այո", 3),
        ("צה״ל ג׳ירפה", "צה\"ל ג'ירפה", 2),
        ("مـرحبا، عالم؟\u200f ٣٫٥", "مرحبا عالم ٣٫٥", 3),
        ("Coŀlegi, col·legi", "col·legi col·legi", 2),
        ("пʼять o‘zbek oʻzbek", "п'ять o'zbek o'zbek", 3),
        ("কা’লৈ যাম।", "কা'লৈ যাম", 2),
        ("അവന്\u200d", "അവൻ", 1),
    ],
)
def test_a_correct_hypothesis_has_no_error(reference, hypothesis, words):
    reference, hypothesis = Normalizer(ALL, {}).pair(reference, hypothesis)
    assert (reference, len(reference.split())) == (hypothesis, words)


@pytest.mark.parametrize("pair", [("sık", "sik"), ("SİK", "sık"), ("कि", "की"), ("ไม่", "ไม้")])
def test_different_words_stay_different(pair):
    assert len({*Normalizer(ALL, {}).pair(*pair)}) == 2


def test_canonically_equal_texts_are_equal():
    texts = ["하나 été"], [unicodedata.normalize("NFD", "하나 été")]
    comparison = Comparison(*texts)
    assert comparison.total.characters.errors == 0
    assert all(left == right for left, right in comparison.edits(0))


@pytest.mark.parametrize("tag", ["[noise]", "<noise>", "(noise)", "%noise", "_noise_", "++NOISE++"])
@pytest.mark.parametrize("names", [ALL, ["english"], []])
def test_dropping_a_tag_leaves_its_word(names, tag):
    assert Normalizer(names, {tag: ""})(f"{tag} the noise {tag} is") == "the noise is"


def test_substitutions_inside_a_run_of_kana():
    normalizer = Normalizer(ALL, {"えーと": "", "[noise]": ""})
    assert normalizer("えーと、今日[NOISE]は") == "今日は"


def test_targets_keep_their_spelling_and_their_tags():
    text = "İki IŞIK, [no_speech] ինչպե՞ս น้ำ Hawaiʻi"
    assert normalize_target(text, ALL) == "iki ışık [no_speech] ինչպես น้ำ hawaiʻi"
