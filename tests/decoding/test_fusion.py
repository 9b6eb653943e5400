import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asrkit.decoding.lm.arpa import read_arpa
from asrkit.decoding.lm.fusion import phrase_automaton
from asrkit.decoding.lm.kneser_ney import arpa_lines
from asrkit.errors import UserError
from tests.decoding.reference import arpa_score

PIECES = ["<unk>", "▁a", "b", "c", "▁d", "é"]
KENLM = Path(__file__).with_name("kenlm_scores.json")
sentences = st.lists(st.integers(0, 5), max_size=8)


def total(automaton, tokens):
    state, score = torch.tensor([automaton.start]), 0.0
    for token in (*tokens, -1):
        weights, targets = automaton.follow(state)
        state, score = targets[:, token], score + float(weights[0, token])
    return score


def estimated(folder, corpus, order, pieces=PIECES):
    text = "\n".join(arpa_lines(([PIECES[t] for t in s] for s in corpus), pieces, order)) + "\n"
    (folder / "lm.arpa").write_text(text)
    return text, read_arpa(str(folder / "lm.arpa"), PIECES)


@given(st.lists(sentences, min_size=1, max_size=30), st.integers(1, 5), sentences)
def test_a_model_is_normalised_and_read_as_written(tmp_path_factory, corpus, order, tokens):
    text, automaton = estimated(tmp_path_factory.getbasetemp(), corpus, order)
    weights, _ = automaton.follow(torch.arange(len(automaton.backoff_weights)))
    torch.testing.assert_close(weights.exp().sum(1), torch.ones(len(weights)), atol=1e-4, rtol=0)
    expected = arpa_score(text, [PIECES[token] for token in tokens])
    assert total(automaton, tokens) / math.log(10) == pytest.approx(expected, abs=1e-4)


def test_scores_are_kenlms(tmp_path):
    """What the kenlm package gave for a model that lacks one of the pieces, and is pruned."""
    stored = json.loads(KENLM.read_text())
    (tmp_path / "lm.arpa").write_text("\n".join(stored["arpa"]))
    automaton = read_arpa(str(tmp_path / "lm.arpa"), PIECES)
    for sentence, score in stored["scores"].items():
        tokens = [PIECES.index(piece) for piece in sentence.split()]
        assert total(automaton, tokens) / math.log(10) == pytest.approx(score, abs=1e-4)


@pytest.mark.parametrize(
    ("edit", "phrase"),
    [
        (lambda text: text[: len(text) // 2].rpartition("\n")[0], "truncated"),
        (
            lambda text: text.replace("\tb", "\thello").replace("\tc", "\tworld"),
            "not pieces.*hello",
        ),
        (lambda text: text.replace("-0.", "0.", 1), r"lm.arpa:\d+: this is not a log-probability"),
        (lambda text: text.replace("ngram 2=", "ngram 2=99999999"), "over 50,000,000"),
        (lambda text: "some words\n", "not an ARPA file"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, edit, phrase):
    text, _ = estimated(tmp_path, [[1, 2, 3], [4, 2]], 3)
    (tmp_path / "lm.arpa").write_text(edit(text))
    with pytest.raises(UserError, match=phrase):
        read_arpa(str(tmp_path / "lm.arpa"), PIECES)


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), min_size=1),
    st.lists(st.integers(0, 3)),
)
def test_only_finished_phrases_keep_a_bonus(phrases, tokens):
    bonus = total(phrase_automaton(phrases, 4), tokens)
    text = "".join(map(str, tokens))
    is_in_it = any("".join(map(str, phrase)) in text for phrase in phrases)
    assert 0 <= bonus <= len(tokens)
    assert is_in_it or bonus == 0


@pytest.mark.parametrize(
    ("tokens", "bonus"),
    [([0, 1, 2], 3), ([0, 1, 3], 1), ([0, 0, 1, 2, 3, 1], 4), ([0], 0), ([2, 2, 2, 3], 3)],
)
def test_a_phrase_earns_its_length(tokens, bonus):
    assert total(phrase_automaton([[0, 1, 2], [1], [2, 2, 3]], 4), tokens) == bonus
