"""Cutting, on made-up speech whose words' true times are known."""

import random
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asrkit.config.composition import defaults
from asrkit.errors import UserError
from asrkit.inference.transcript import Transcript, Word
from asrkit.segmentation import segments
from asrkit.segmentation.loose_text import Written
from asrkit.segmentation.options import SegmentOptions
from asrkit.segmentation.phrases import Phrase
from asrkit.segmentation.tally import Reason

WORD, SHORT, LONG = 0.4, 0.4, 2.0  # seconds: of a word, and of the pauses | and ||


def options(**keys):
    return SegmentOptions(**defaults("segment")["segment"] | keys)


def speak(script, background=-60.0):
    """A word is timed by one early frame, as by CTC. `?word` is unsure, and `~word` is missed."""
    words, spans, levels = [], [], [background] * 50
    for word in script.split():
        start = len(levels) / 100
        if word[0] == "|":
            levels += [background] * round(100 * (SHORT if word == "|" else LONG))
            continue
        levels += [-20.0] * round(100 * WORD)
        spans.append((start, start + WORD))
        if word[0] != "~":
            confidence = 0.2 if word[0] == "?" else 1.0
            words.append(Word(word.lstrip("?"), start + 0.08, start + 0.16, confidence))
    heard = Transcript("", " ".join(word.word for word in words), words)
    return heard, np.array(levels + [background] * 100), spans


def cut(script, written=None, background=-60.0, **keys):
    heard, levels, spans = speak(script, background)
    source, duration = written and Written("a.txt", written), len(levels) / 100
    found, tally = segments.find_segments(heard, source, levels, duration, options(**keys))
    for edge, (start, end) in product([t for x in found for t in (x.start, x.end)], spans):
        assert not start < edge < end, "a word is clipped"
    assert all(a.end <= b.start for a, b in pairwise(found))
    assert tally.kept + sum(tally.dropped.values()) == pytest.approx(duration, abs=0.01)
    return found, tally


def texts(*arguments, **keys):
    return [segment.text for segment in cut(*arguments, **keys)[0]]


FIRST, LAST = "the ship left port at dawn", "nobody saw her again"


def between(spoken, written, **keys):
    """What is kept of a stretch between two sentences that agree."""
    found = texts(f"{FIRST} || {spoken} || {LAST}", f"{FIRST}.\n{written}\n{LAST}.", **keys)
    assert (found[0], found[-1]) == (f"{FIRST}.", f"{LAST}.")
    return found[1:-1]


@pytest.mark.parametrize(
    ("spoken", "written"),
    [
        ("mister grey paid twenty | one dollars", "“Mr. Gray paid $21!”"),
        ("it was well known to day", "It was well-known, today."),
        ("we sailed past ?mines in the morning", "We sailed past Maintz in the morning."),
    ],
)
def test_the_text_is_the_transcripts_own(spoken, written):
    assert between(spoken, written) == [written]


@pytest.mark.parametrize(
    ("spoken", "written"),
    [
        ("we had seven good men on board", "We had ninety good men on board."),
        ("we had ?16 good men on board", "We had 15 good men on board."),
        ("we had good men on board", "We had very good men on board."),
        ("we had very good men on board", "We had good men on board."),
        ("~oh we had good men on board", "Oh, we had good men on board."),
        ("~oh we had good men on board", "This was never said.\nOh, we had good men on board."),
        ("we had good men on board ~too", "We had good men on board,\ntoo. This was never said."),
        (
            "we had good men on board ?uh they worked hard",
            "We had good men on board.\nII\nThey worked hard.",
        ),
        ("?whee ?hat ?goad ?man", "We had good men."),
    ],
)
def test_a_phrase_that_may_differ_is_dropped(spoken, written):
    assert between(spoken, written) == []


def test_no_segment_spans_a_heading_or_what_only_one_side_has():
    spoken = "we had good men | this is not written down | they worked hard | all day long"
    written = "We had good men.\nThey worked hard.\nChapter Two\nAll day long. This was not said."
    assert between(spoken, written) == ["We had good men.", "They worked hard.", "All day long."]


@pytest.mark.parametrize("dash", ["—", "--", "..."])
def test_a_cut_may_follow_a_dash_that_has_no_spaces(dash):
    found = between("we had good men || they worked", f"We had good men{dash}they worked.")
    assert found == [f"We had good men{dash}", "they worked."]


def test_a_word_that_both_a_heading_and_the_speech_start_with_costs_nothing():
    spoken = f"{FIRST} | the crew slept below | {LAST}"
    written = f"{FIRST}.\nThe Crew\nThe crew slept below. {LAST}."
    assert texts(spoken, written) == [f"{FIRST}.", f"The crew slept below. {LAST}."]
    spoken = f"{FIRST} | nobody wrote this down | {LAST}"
    assert texts(spoken, f"{FIRST}. {LAST}.") == [f"{FIRST}.", f"{LAST}."]


def test_the_tally_says_why_speech_was_dropped():
    long = " ".join(f"word{letter}" for letter in "abcdefghijklmnop")
    spoken = f"{FIRST} || not written down || we had ninety men || {long} || yes || {LAST}"
    written = f"{FIRST}. We had seven men. {long} too. Yes. {LAST}."
    found, tally = cut(spoken, written, min_duration=1.2, max_duration=5)
    assert (len(found), tally.words_kept, tally.words) == (2, 10, 32)
    words = {Reason.UNWRITTEN: 3, Reason.DIFFERS: 4, Reason.TOO_LONG: 16, Reason.TOO_SHORT: 1}
    for reason, count in words.items():
        assert tally.dropped[reason] == pytest.approx(count * WORD + 0.5, abs=0.15)


def test_pseudo_labels_are_cut_at_the_ends_of_sentences():
    spoken = "One two | three four five. | Six seven | eight nine ten."
    found, tally = cut(spoken, max_duration=5)
    assert [x.text for x in found] == ["One two three four five.", "Six seven eight nine ten."]
    assert all(x.pred_text == x.text for x in found)
    assert tally.pseudo_labelled == 1
    assert cut("||")[0] == []


def test_a_cut_needs_a_quiet_pause_or_under_music_a_long_one():
    heard, levels, _ = speak("one two three four five six")
    levels[166:176] = -60  # as long as the closure of a stop
    found, tally = segments.find_segments(heard, None, levels, 3.9, options(max_duration=2.5))
    assert (found, tally.dropped[Reason.TOO_LONG] > 2.4) == ([], True)
    assert texts("one two || three four", background=-20.0) == ["one two", "three four"]


@pytest.mark.parametrize(
    "times", [[(0.5, 1.0), (1.0, 1.78), (1.78, 2.1)], [(0.5, 0.9), (0.9, 1.25), (1.25, 2.1)]]
)
def test_timestamps_may_span_the_pause_after_a_word_or_before_it(times):
    heard, levels, _ = speak("one two | three")
    words = [Word(x.word, *own, 1.0) for x, own in zip(heard.words, times, strict=True)]
    heard = Transcript("", heard.text, words)
    found, _ = segments.find_segments(heard, None, levels, 3.1, options(max_duration=2))
    assert [x.text for x in found] == ["one two", "three"]
    assert 1.3 < found[0].end <= found[1].start < 1.7


@pytest.mark.parametrize(("word", "end"), [("21", 1.78), ("twenty-one", 1.78), ("absolutely", 2.1)])
def test_no_cut_is_made_in_a_word_that_holds_a_pause(word, end):
    heard = Transcript("", f"{word} men", [Word(word, 0.5, end, 1.0), Word("men", end, 2.5, 1.0)])
    levels = speak("a b | c men")[1]
    assert segments.find_segments(heard, None, levels, 3.5, options(max_duration=2))[0] == []


def test_a_script_without_spaces_keeps_its_form():
    assert texts("今 日 は 晴 れ || 明 日 は 雨", "今日は、晴れ。明日は雨。") == [
        "今日は、晴れ。",
        "明日は雨。",
    ]


def prose(rng, count, vocabulary):
    weights = [1 / rank for rank in range(1, vocabulary + 1)]
    words = [f"w{n}x" for n in range(vocabulary)]
    return [" ".join(rng.choices(words, weights, k=rng.randint(4, 14))) for _ in range(count)]


@pytest.mark.parametrize("vocabulary", [10, 3000])
def test_a_transcript_of_other_speech_is_refused(vocabulary):
    spoken, written = (prose(random.Random(seed), 100, vocabulary) for seed in (0, 1))
    with pytest.raises(UserError, match=r"a\.txt: this transcript does not match"):
        cut(" | ".join(spoken), ". ".join(written))


@pytest.mark.parametrize("seed", range(5))
def test_a_spoilt_text_gives_exact_segments_of_nearly_all_the_rest(seed):
    rng = random.Random(seed)
    spoken, unspoken = prose(rng, 100, 3000), prose(rng, 10, 3000)
    written = [x for n, x in enumerate(spoken) if n % 10 != seed]
    count = len(" ".join(written).split())
    for sentence in unspoken:
        written.insert(rng.randrange(len(written)), sentence)
    script = " | ".join(spoken)
    found, tally = cut(script, ". ".join(written))
    words = speak(script)[0].words
    for segment in found:
        inside = [x.word for x in words if segment.start < x.start < segment.end]
        assert segment.text.replace(".", "").split() == inside
        assert segment.end - segment.start <= 20
    assert tally.words_kept >= 0.97 * count


@given(st.lists(st.tuples(st.floats(0.1, 12), st.floats(0, 2), st.booleans()), max_size=6))
def test_the_best_cuts_are_those_of_an_exhaustive_search(shapes):
    phrases, start, keys = [], 0.0, options()
    for length, pause, is_faulty in shapes:
        fault = Reason.DIFFERS if is_faulty else None
        phrases.append(Phrase(start, start + length, pause, range(0), fault=fault))
        start += length + pause / 4

    def cost(groups):
        kept = {n for group in groups for n in group}
        seconds = sum(x.end - x.start for n, x in enumerate(phrases) if n not in kept)
        total = segments.PER_SECOND_DROPPED * seconds
        for group in groups:
            length = phrases[group[-1]].end - phrases[group[0]].start
            if any(phrases[n].fault for n in group) or not 0.5 <= length <= 20:
                return np.inf
            ending = segments.cost_of_cut(phrases[group[-1]], "a")
            total += (length / 20) ** 2 + segments.PER_SEGMENT + ending
        return total

    def choices(first):
        if first == len(phrases):
            return [[]]
        stops = range(first + 1, len(phrases) + 1)
        kept = [[range(first, stop), *rest] for stop in stops for rest in choices(stop)]
        return kept + choices(first + 1)

    best = segments.best_groups(phrases, ["a"] * len(phrases), keys)
    assert cost(best) == pytest.approx(min(map(cost, choices(0))))
