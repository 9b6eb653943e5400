"""The matching of a hypothesis with a loose transcript."""

import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asrkit.text.matching import letters_of, match_words


def matched(written, heard):
    written, heard = written.split(), heard.split()
    return [
        (" ".join(written[n] for n in ours), " ".join(heard[n] for n in theirs))
        for ours, theirs in match_words(written, heard)
    ]


def prose(seed, length, vocabulary=3000):
    """Words with Zipf's frequencies, so that common ones match by chance."""
    weights = [1 / rank for rank in range(1, vocabulary + 1)]
    return random.Random(seed).choices([f"w{n}x" for n in range(vocabulary)], weights, k=length)


@pytest.mark.parametrize(
    ("written", "heard"),
    [
        ("“Straße,”", "strasse"),
        ("cafe\u0301", "café"),
        ("don’t", "don't"),
        ("well-known", "well known"),
        ("to day", "today"),
        ("1,455", "one thousand four hundred fifty five"),
        ("Mr.", "mister"),
        ("IŞIK", "ışık"),
        ("你好。", "你 好"),
    ],
)
def test_words_match_whatever_their_spelling(written, heard):
    assert matched(f"so {written} then", f"so {heard} then")[1:-1] == [(written, heard)]


def test_a_word_of_which_only_a_part_was_heard_is_no_match():
    assert matched("a well-known — man", "a well grown man") == [("a", "a"), ("man", "man")]
    assert matched("", "a") == matched("a", "") == matched("—", "...") == []


@pytest.mark.parametrize("vocabulary", [10, 3000])
def test_long_passages_may_be_missing_on_either_side(vocabulary):
    first, second, *others = (prose(seed, 400, vocabulary) for seed in range(2, 7))
    written = prose(0, 8000, vocabulary) + first + others[0] + second + others[1]
    heard = others[2] + first + second + prose(1, 2000, vocabulary)
    heard[410:1200:20] = ["misheard"] * 40
    pairs = {(ours[0], theirs[0]) for ours, theirs in match_words(written, heard)}
    true = [(8000 + n, 400 + n) for n in range(400)] + [(8800 + n, 800 + n) for n in range(400)]
    missed = [pair for pair in true if heard[pair[1]] != "misheard" and pair not in pairs]
    assert len(missed) <= 2  # a word beside a gap may as well be that at its other end


def test_a_text_that_repeats_itself_has_no_anchor_and_still_matches():
    words = prose(0, 50) * 6
    assert len(match_words(words, words[:120] + words[121:])) == len(words) - 1


WORDS = st.lists(st.sampled_from(["a", "b", "C", "a-b", "ab", "—", "日", "日本"]), max_size=30)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(WORDS, WORDS)
def test_matches_agree_and_rise_on_both_sides(written, heard):
    matches = match_words(written, heard)
    for ours, theirs in matches:
        assert letters_of([written[n] for n in ours]) == letters_of([heard[n] for n in theirs])
    for before, after in pairwise(matches):
        assert all(a.stop <= b.start for a, b in zip(before, after, strict=True))
    spoken = [word for word in written if word != "—"]
    assert len(match_words(written, spoken)) == len(spoken)
