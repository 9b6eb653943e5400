import math
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from asrkit.decoding.alignment import NODES_AT_ONCE, align_ctc, align_transducer
from asrkit.decoding.ctc_beam import beam_ctc
from asrkit.decoding.greedy import greedy_transducer
from asrkit.decoding.lm.fusion import Automaton, Fusion, phrase_automaton
from asrkit.decoding.transducer_beam import beam_transducer
from asrkit.types import Padded
from tests.decoding import reference
from tests.decoding.test_fusion import total
from tests.decoding.test_greedy import assert_same, batches, random_transducer, seeds

KINDS = pytest.mark.parametrize("durations", [None, [0, 1, 2]], ids=["plain", "tdt"])
PHRASES = phrase_automaton([[0, 1], [1, 1, 0]], 2)
texts = st.lists(st.integers(0, 1), max_size=3)


def at_most(tokens):
    """Forbids longer texts, of which a transducer has no end."""
    arcs = [(n, symbol, 0.0, n + 1) for n in range(tokens) for symbol in range(3)]
    arcs += [(tokens, symbol, 0.0 if symbol == 2 else -math.inf, tokens) for symbol in range(3)]
    return Automaton.of(
        tuple(zip(*arcs, strict=True)), ([0.0] * (tokens + 1), [0] * (tokens + 1)), range(3)
    )


def scores_of(best):
    found = [best, *best.runners_up]
    assert [h.score for h in found] == sorted((h.score for h in found), reverse=True)
    assert len({tuple(h.tokens) for h in found}) == len(found)
    return {tuple(h.tokens): h.score for h in found}


@given(seeds, st.integers(1, 5), st.sampled_from([0.0, 0.7]))
def test_an_unbounded_ctc_beam_is_exhaustive(seed, frames, weight):
    torch.manual_seed(seed)
    log_probs, paths = torch.randn(frames, 3).log_softmax(-1), defaultdict(list)
    for tokens, _, score in reference.ctc_paths(log_probs):
        paths[tokens].append(score)
    expected = {
        t: np.logaddexp.reduce(own) + weight * total(PHRASES, t) for t, own in paths.items()
    }
    [best] = beam_ctc(
        Padded.stack([log_probs]), 64, 64, Fusion([(PHRASES, weight)]) if weight else None
    )
    assert scores_of(best) == pytest.approx(expected, abs=1e-4)


@KINDS
@settings(max_examples=15)
@given(seeds, st.integers(1, 3), st.sampled_from([0.0, 0.7]))
def test_an_unbounded_transducer_beam_is_exhaustive(durations, seed, frames, weight):
    transducer, encoded = (
        random_transducer(seed, durations, vocabulary_size=2),
        torch.randn(frames, 5),
    )
    expected = {}
    for tokens in reference.every_text(2, 3):
        paths = reference.transducer_paths(transducer, encoded, tokens, as_in_search=True)
        expected[tokens] = np.logaddexp.reduce([s for _, s in paths]) + weight * total(
            PHRASES, tokens
        )
    fusion = Fusion([(at_most(3), 1.0), (PHRASES, weight)])
    [best] = beam_transducer(transducer, Padded.stack([encoded]), 300, 300, fusion)
    assert scores_of(best) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["ctc", None, [0, 1, 2]], ids=["ctc", "plain", "tdt"])
@settings(max_examples=20)
@given(seeds, batches, st.integers(1, 5))
def test_batched_equals_alone_and_weight_zero_changes_nothing(kind, seed, lengths, width):
    transducer = random_transducer(seed, None if kind == "ctc" else kind, 2, 2.0, vocabulary_size=2)
    encoded = Padded(torch.randn(len(lengths), 19, 5), torch.tensor(lengths))

    def beam(batch, fusion):
        if kind == "ctc":
            return beam_ctc(
                batch.with_values(batch.values[..., :3].log_softmax(-1)), width, width, fusion
            )
        return beam_transducer(transducer, batch, width, width, fusion)

    fusion = Fusion([(PHRASES, 0.4)], token_bonus=-0.1)
    for row, together in enumerate(beam(encoded, fusion)):
        own = encoded.values[row : row + 1, : max(1, lengths[row])]
        [alone] = beam(Padded(own, encoded.lengths[row : row + 1]), fusion)
        assert_same(together, alone)
        assert scores_of(together) == pytest.approx(scores_of(alone), abs=1e-3)
        assert together.frames == sorted(together.frames)
        assert all(frame < lengths[row] for frame in together.frames)
    assert beam(encoded, Fusion([(PHRASES, 0.0)])) == beam(encoded, None)


@KINDS
@given(seeds, batches, st.floats(-2, 4))
def test_a_transducer_beam_of_one_is_greedy(durations, seed, lengths, blank_bias):
    transducer = random_transducer(seed, durations, 1, blank_bias)
    encoded = Padded(torch.randn(len(lengths), 19, 5), torch.tensor(lengths))
    searches = beam_transducer(transducer, encoded, 1), greedy_transducer(transducer, encoded)
    for beam, greedy in zip(*searches, strict=True):
        assert_same(beam, greedy)


def test_a_ctc_beam_times_a_token_where_it_is_likely_and_not_where_it_is_first_possible():
    probabilities = torch.tensor([[0.01, 0.99]] * 4 + [[0.99, 0.01]] + [[0.01, 0.99]])
    [best] = beam_ctc(Padded.stack([probabilities.log()]), 4)
    assert (best.tokens, best.frames) == ([0], [4])


@given(seeds, st.integers(0, 5), texts)
def test_ctc_alignment_is_the_best_path(seed, frames, tokens):
    torch.manual_seed(seed)
    log_probs = torch.randn(frames, 3).log_softmax(-1)
    paths = [(s, f) for found, f, s in reference.ctc_paths(log_probs) if found == tuple(tokens)]
    actual = align_ctc(log_probs, tokens)
    assert (actual is None) == (not paths)
    if paths:
        assert (actual.score, actual.frames) == (
            pytest.approx(max(paths)[0], abs=1e-4),
            max(paths)[1],
        )


@KINDS
@given(seeds, st.integers(1, 4), texts)
def test_transducer_alignment_is_the_best_path(durations, seed, frames, tokens):
    transducer, encoded = (
        random_transducer(seed, durations, vocabulary_size=2),
        torch.randn(frames, 5),
    )
    paths = reference.transducer_paths(transducer, encoded, tokens, as_in_search=False)
    best_frames, score = max(paths, key=lambda path: path[1])
    actual = align_transducer(transducer, encoded, tokens)
    assert (actual.score, actual.frames) == (pytest.approx(score, abs=1e-4), best_frames)


@pytest.mark.parametrize("durations", [None, [0, 1, 2, 4]], ids=["plain", "tdt"])
@torch.no_grad()
def test_a_long_alignment_is_that_of_the_whole_lattice(durations):
    transducer = random_transducer(0, durations, vocabulary_size=2)
    encoded, tokens = torch.randn(150, 5), torch.randint(2, (40,)).tolist()
    assert len(encoded) * len(tokens) > NODES_AT_ONCE
    expected = reference.viterbi(transducer, encoded, tokens)
    actual = align_transducer(transducer, encoded, tokens)
    assert (actual.frames, actual.score) == (expected.frames, pytest.approx(expected.score))
    assert actual.log_probs == pytest.approx(expected.log_probs, abs=1e-5)


@torch.no_grad()
def test_a_beams_confidences_are_its_tokens_probabilities_without_blank():
    transducer, encoded = random_transducer(1), Padded.stack([torch.randn(9, 5)])
    log_probs = Padded.stack([torch.randn(9, 5).log_softmax(-1)])
    [by_ctc], [by_transducer] = beam_ctc(log_probs, 3), beam_transducer(transducer, encoded, 3)
    states, prefixes = transducer(encoded.values, torch.tensor([by_transducer.tokens]))
    logits = transducer.joint(states[0, by_transducer.frames], prefixes[0, :-1])
    for found, rows in ((by_ctc, log_probs.values[0, by_ctc.frames]), (by_transducer, logits)):
        expected = rows[:, :-1].log_softmax(1)[range(len(rows)), found.tokens].tolist()
        assert found.tokens
        assert found.log_probs == pytest.approx(expected, abs=1e-5)
