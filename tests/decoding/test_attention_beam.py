"""The batched, cached searches of an attention decoder against plain ones."""

import random

import pytest
import torch

from asrkit.decoding import attention_beam, decoder_cache
from asrkit.decoding.attention_beam import AT_LIMIT, beam_attention
from asrkit.decoding.lm.fusion import Fusion, phrase_automaton
from asrkit.decoding.search import GREEDY, Method
from asrkit.errors import UserError
from asrkit.nn import AttentionDecoder
from asrkit.types import Hypothesis, Padded
from tests.decoding import attention_reference as reference

SIZE = 7
LAYOUTS = [{}, {"end_token": 2, "padding_token": 0, "spare_rows": 3}]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def random_case(seed, count=4, longest=9):
    """A decoder, states with NaN in their padding, prompts of unequal length, and limits."""
    torch.manual_seed(seed)
    draw = random.Random(seed)
    sizes = {"input_dim": 12, "vocabulary_size": SIZE, "dim": 16, "layers": 2, "heads": 2}
    decoder = AttentionDecoder(**sizes, **LAYOUTS[seed % 2]).eval()
    for weight in decoder.blocks.parameters():  # or the input token would mostly predict itself
        weight *= 2.5
    encoded = Padded.stack([torch.randn(draw.randint(1, 9), 12) for _ in range(count)])
    encoded.values[~encoded.mask()] = torch.nan
    prompts = [draw.choices(range(SIZE), k=draw.randint(1, 5)) for _ in range(count)]
    return decoder, encoded, prompts, [draw.randint(1, longest) for _ in range(count)]


def assert_same(found, expected):
    assert [x.tokens for x in found] == [x.tokens for x in expected]
    for hypothesis, path in zip(found, expected, strict=True):
        assert hypothesis.score == pytest.approx(path.score, abs=1e-4)
        assert hypothesis.log_probs == pytest.approx(path.log_probs, abs=1e-4)
        assert hypothesis.fault == (None if path.ended else AT_LIMIT)
        assert hypothesis.frames == []


@pytest.mark.parametrize("seed", range(6))
def test_greedy_search_equals_the_plain_one(seed):
    decoder, encoded, *own = random_case(seed, count=6, longest=18)
    expected = [reference.greedy(decoder, *x) for x in zip(encoded.unbind(), *own, strict=True)]
    assert_same(beam_attention(decoder, encoded, *own, GREEDY), expected)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("seed", "width", "count"), [(0, 1, 1), (1, 2, 2), (2, 3, 1), (3, 4, 2), (4, 4, 4), (5, 9, 9)]
)
def test_beam_search_equals_the_plain_one(seed, width, count, fused, monkeypatch):
    monkeypatch.setattr(decoder_cache, "STEPS_AHEAD", 1 + seed % 3)  # so that slots are freed
    decoder, encoded, *own = random_case(seed)
    phrases = phrase_automaton([[1, 3, 4], [3, 5], [6]], SIZE)
    fusion = Fusion([(phrases, 0.9)], token_bonus=0.3) if fused else None
    found = beam_attention(decoder, encoded, *own, Method(width, count, fusion))
    for best, *utterance in zip(found, encoded.unbind(), *own, strict=True):
        expected = reference.beam(decoder, *utterance, width, fusion)
        assert_same([best, *best.runners_up], expected[:count])


def test_a_batch_whose_caches_pass_the_bound_is_searched_in_groups(monkeypatch):
    case = random_case(0, count=7)
    together = beam_attention(*case, Method(3))
    monkeypatch.setattr(attention_beam, "CACHE_OF_A_GROUP", 5000)
    assert attention_beam.groups({0: 1000, 1: 6000, 2: 2000, 3: 900}) == [[1], [2, 0], [3]]
    assert [x.tokens for x in beam_attention(*case, Method(3))] == [x.tokens for x in together]


def test_a_beam_too_wide_for_one_utterance_is_refused():
    decoder, encoded, prompts, _ = random_case(0)
    with pytest.raises(UserError, match=r"decoding.beam=256, .* GiB.*Lower decoding.beam"):
        beam_attention(decoder, encoded, prompts, [10**6] * 4, Method(256))


def test_no_frames_give_no_text_and_a_prompt_that_fills_the_limit_is_a_fault():
    decoder, encoded, prompts, _ = random_case(1, count=3)
    encoded.lengths[0] = 0
    silent, full, other = beam_attention(decoder, encoded, prompts, [5, 0, 5], GREEDY)
    assert silent == Hypothesis([], [], [], 0.0)
    assert (full.tokens, full.fault) == ([], attention_beam.NO_ROOM)
    assert_same([other], [reference.greedy(decoder, encoded.unbind()[2], prompts[2], 5)])
