"""Timed words and subtitles: scripts without spaces, punctuation, and channels."""

import io
import math
import re
import unicodedata
from collections import Counter

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.records import Utterance
from asrkit.inference.aligning.utterance import spell_out
from asrkit.inference.formats import render, subtitles
from asrkit.inference.stream import Stream
from asrkit.inference.transcript import Transcript, Word
from asrkit.text.sentencepiece import SentencePieceTokenizer
from asrkit.types import Hypothesis
from tests.helpers import micro_model

FRAME = 0.08
THAI = "สองศูนย์สามเก้าห้าสี่สามแปดศูนย์ห้าแปดศูนย์แปดหนึ่งสองสี่"
TEXTS = [
    THAI,
    "我用iPhone拍「照」， ok。",
    "ちょっとコーヒー",
    "ភាសាខ្មែរ",
    "မြန်မာစာကား",
    "བོད་སྐད་",
    "മലയാളം",
]
ALPHABET = sorted(set("".join(TEXTS)))


@pytest.fixture(scope="module")
def model():
    return micro_model()


def characters(*texts, pieces=()):
    return SentencePieceTokenizer.train(texts, kind="char", size=200, pieces=pieces)


def heard(model, tokenizer, tokens, frames=None, spelling=None):
    """The transcript of `tokens`, by default one a frame."""
    frames = frames or [*range(len(tokens))]
    hypothesis = Hypothesis(tokens, frames, [-0.1] * len(tokens), 0.0)
    bundle = ModelBundle(model, tokenizer, {})
    return Transcript.from_hypothesis("a", hypothesis, 10**9, bundle, spelling=spelling)


def in_frames(transcript):
    return [(w.word, round(w.start / FRAME), round(w.end / FRAME)) for w in transcript.words]


def cues(text):
    """The start, the end and the lines of each cue of an srt file."""
    blocks = [block.splitlines() for block in text.split("\n\n") if block]
    times = [re.findall(r"(\d\d):(\d\d),(\d+)", block[1]) for block in blocks]
    seconds = [[60 * int(m) + float(f"{s}.{ms}") for m, s, ms in own] for own in times]
    return [(*own, block[2:]) for own, block in zip(seconds, blocks, strict=True)]


def starts_with_mark(text):
    return unicodedata.category(text[0]).startswith("M")


@pytest.mark.parametrize(
    "expected",
    [
        "我|用|iPhone|拍|「照」，| ok。",
        "ちょっ|と|コー|ヒー",
        "เก้า|สี่|แป|ด",
        "မြ|န်|မာ|စာ|ကား",
        "བོ|ད་|སྐ|ད་",
        "안녕| 하세요",
        "മലയാളം",
    ],
)
def test_each_character_is_timed_and_the_text_is_the_models(model, expected):
    text = expected.replace("|", "")
    tokenizer = characters(text)
    found = heard(model, tokenizer, tokenizer.encode(text))
    assert found.text == text
    assert [word.word for word in found.words] == expected.replace(" ", "").split("|")
    assert all(a.end <= b.start for a, b in zip(found.words, found.words[1:], strict=False))
    assert cues(render([found], [Utterance("a", "a", "a", 0)], "srt")[0])[0][2] == [text]


def test_a_piece_is_timed_whole(model):
    tokenizer = characters("你好世界。", pieces=["世界"])
    found = heard(model, tokenizer, tokenizer.encode("你好世界。"), [0, 3, 5, 9, 40])
    assert in_frames(found) == [("你", 3, 4), ("好", 5, 6), ("世界。", 9, 10)]


@pytest.fixture(scope="module")
def with_bytes():
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["你 a"]),
        model_writer=(serialized := io.BytesIO()),
        model_type="char",
        byte_fallback=True,
        vocab_size=262,
        minloglevel=2,
    )
    return SentencePieceTokenizer(serialized.getvalue())


def test_a_character_in_bytes_is_timed_by_all_of_them(model, with_bytes):
    found = heard(model, with_bytes, with_bytes.encode("你世界。"))
    assert in_frames(found) == [("你", 1, 2), ("世", 2, 5), ("界。", 5, 8)]


def test_a_stream_never_settles_half_a_character(with_bytes):
    bundle = ModelBundle(micro_model("encoder=streaming"), with_bytes, {})
    stream, tokens = Stream(bundle, "ctc", 16000), with_bytes.encode(text := "世界" * 10)
    stream.settle(tokens)
    assert stream.settled
    assert stream.followed_by(tokens[stream.settled :]) == text


def test_a_reference_is_timed_in_its_own_spelling(model):
    tokenizer = characters("他说好ok")
    tokens, spelling = spell_out(tokenizer, "他说「好」OK，龘好", Counter())
    found = heard(model, tokenizer, tokens, spelling=spelling)
    expected = [("他", 1, 2), ("说", 2, 3), ("「好」", 3, 4), ("OK，龘", 4, 6), ("好", 6, 7)]
    assert in_frames(found) == expected


@pytest.mark.parametrize(
    ("text", "start", "end"),
    [("ab.", 1, 3), ('"ab?!"', 2, 4), ("¿ab?", 2, 4), ("a'b", 1, 4), ("5%.", 1, 3), ("...", 1, 4)],
)
def test_punctuation_has_no_say_in_a_words_times(model, text, start, end):
    tokenizer = characters(text)
    assert in_frames(heard(model, tokenizer, tokenizer.encode(text))) == [(text, start, end)]


@pytest.mark.parametrize(
    "expected",
    [
        "一二|三|四",
        "one two| three",
        "好。|OK。|Yes",
        "我用iPhone|拍照|ok",
        "我用 iPhone| 拍照|片",
        "我们 是| 朋友 吗",
        "안녕| 하세요",
        f"{THAI} สอง||สาม",
    ],
)
def test_a_cut_has_a_space_only_where_the_model_writes_them(expected):
    chunks = [(0.0, Transcript("", text.strip(), [])) for text in expected.split("|")]
    assert Transcript.join("", chunks).text == expected.replace("|", "")


@given(st.lists(st.text(ALPHABET, max_size=150), max_size=3), st.integers(1, 9))
def test_any_text_fits_its_cues_and_nothing_starts_with_a_mark(model, texts, pace):
    tokenizer, chunks = characters(*TEXTS), []
    for number, text in enumerate(["ส", *texts]):
        tokens = tokenizer.encode(text)
        frames = [pace * n for n in range(len(tokens))]
        chunks.append((120.0 * number, heard(model, tokenizer, tokens, frames)))
        assert chunks[-1][1].text == tokenizer.decode(tokens)
    whole = Transcript.join("a", chunks)
    found = cues(render([whole], [Utterance("a", "a", "a", 0)], "srt")[0])
    lines, words = [line for *_, own in found for line in own], [w.word for w in whole.words]
    assert "".join(words) == "".join(lines).replace(" ", "") == whole.text.replace(" ", "")
    assert not any(map(starts_with_mark, words + lines))
    assert all(0 < end - start <= 6.0001 and len(own) <= 2 for start, end, own in found)
    assert max(map(len, lines)) <= 42


@pytest.mark.parametrize("text", [THAI, "മലയാളം" * 12])
def test_a_word_longer_than_a_line_is_broken_between_clusters(text):
    found = cues(subtitles([Word(text, 0.0, 10.5, 1.0)], "srt"))
    lines = [line for *_, own in found for line in own]
    assert ("".join(lines), len(found)) == (text, 2)
    assert not any(map(starts_with_mark, lines))


def spoken(text, start, step=0.5):
    times = [start + step * n for n in range(len(text.split()))]
    words = [Word(word, x, x + 0.2, 1.0) for word, x in zip(text.split(), times, strict=True)]
    return Transcript("a", text, words)


@pytest.mark.parametrize("channels", [[(0,), (1,)], [None, None]], ids=["channels", "overlap"])
def test_two_speakers_at_once_have_their_own_cues(channels):
    rows = [Utterance("a", "a", "a", 0, channels=own) for own in channels]
    [text] = render([spoken("one two three", 0.25), spoken("uno dos", 0.0)], rows, "srt")
    assert cues(text) == [(0.0, 1.2, ["uno dos"]), (0.25, 1.95, ["one two three"])]


def test_a_late_question_mark_stays_in_its_cue():
    [(start, end, lines)] = cues(subtitles(spoken("Pardon ?", 0.0, step=3).words, "srt"))
    assert (start, math.isclose(end, 0.7), lines) == (0, True, ["Pardon ?"])
