import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from asrkit.decoding.greedy import greedy_ctc, greedy_transducer
from asrkit.decoding.search import encode
from asrkit.errors import UserError
from asrkit.heads.search import search
from asrkit.nn.heads import Joint, LstmPredictor, Transducer
from asrkit.types import Padded
from tests.decoding import reference
from tests.helpers import micro_model

seeds = st.integers(0, 2**16)
batches = st.lists(st.integers(0, 19), min_size=1, max_size=5)


@torch.no_grad()
def random_transducer(seed, durations=None, layers=1, blank_bias=1.0, vocabulary_size=4):
    torch.manual_seed(seed)
    predictor = LstmPredictor(vocabulary_size=vocabulary_size, dim=6, layers=layers)
    transducer = Transducer(
        predictor,
        Joint(
            encoder_dim=5,
            predictor_dim=6,
            vocabulary_size=vocabulary_size,
            dim=7,
            durations=durations,
        ),
    )
    for parameter in transducer.parameters():
        parameter.normal_(std=0.7)
    transducer.joint.output.bias[vocabulary_size] = blank_bias
    return transducer.eval().requires_grad_(False)


def assert_same(actual, expected):
    assert (actual.tokens, actual.frames) == (expected.tokens, expected.frames)
    assert actual.log_probs == pytest.approx(expected.log_probs, abs=1e-4)
    assert actual.score == pytest.approx(expected.score, abs=1e-3)


@given(seeds, batches)
def test_ctc_equals_the_reference(seed, lengths):
    torch.manual_seed(seed)
    log_probs = Padded(torch.randn(len(lengths), 19, 3).log_softmax(-1), torch.tensor(lengths))
    for actual, alone in zip(greedy_ctc(log_probs), log_probs.unbind(), strict=True):
        assert_same(actual, reference.greedy_ctc(alone))


@pytest.mark.parametrize("durations", [None, [0, 1], [0, 1, 2, 5]])
@settings(max_examples=20)
@given(seeds, batches, st.integers(1, 2), st.floats(-2, 4))
@example(0, [3, 0, 5], 1, -50.0)  # never blank: every frame reaches the limit
@example(0, [3, 0, 5], 1, 50.0)  # always blank
@torch.no_grad()
def test_transducer_equals_the_reference(durations, seed, lengths, layers, blank_bias):
    transducer = random_transducer(seed, durations, layers, blank_bias)
    encoded = Padded(torch.randn(len(lengths), 19, 5), torch.tensor(lengths))
    for actual, alone in zip(greedy_transducer(transducer, encoded), encoded.unbind(), strict=True):
        assert_same(actual, reference.greedy_transducer(transducer, alone))


def talkative_model():
    model = micro_model().requires_grad_(False)
    model.ctc.output.bias[-1] = model.transducer.joint.output.bias[-1] = -20.0
    return model


def test_tiny_clips_are_empty_and_leave_their_neighbour_alone():
    model, clip = talkative_model(), torch.randn(8000)
    alone = search(model, Padded.stack([clip]), model.heads)
    together = search(model, Padded.stack([clip[:0], clip[:16], clip[:640], clip]), model.heads)
    for head in model.heads:
        assert [h.tokens for h in together[head][:3]] == [[], [], []]
        assert alone[head][0].tokens
        assert_same(together[head][3], alone[head][0])


def test_a_callers_autocast_does_not_reach_the_search():
    model = talkative_model()
    audio = Padded.stack([torch.randn(8000)])
    with torch.autocast("cpu", torch.bfloat16):
        mixed = search(model, audio, model.heads)
    assert mixed == search(model, audio, model.heads)


@pytest.mark.parametrize(
    "layer", ["encoder.subsample.project", "ctc.output", "transducer.joint.output"]
)
def test_output_that_is_not_finite_is_an_error_and_not_text(layer):
    model = talkative_model()
    model.get_submodule(layer).bias[0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        search(model, Padded.stack([torch.randn(8000)]), model.heads)


def test_under_bf16_and_after_an_update_the_search_equals_the_reference():
    model, audio = talkative_model(), Padded.stack([torch.randn(8000), torch.randn(5000)])
    model.transducer.joint.output.bias[-1] = 0.0
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            found = search(model, audio, ["transducer"], torch.bfloat16)["transducer"]
        for actual, alone in zip(found, encode(model, audio, torch.bfloat16).unbind(), strict=True):
            assert_same(actual, reference.greedy_transducer(model.transducer, alone))
        for parameter in model.transducer.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.3)


def test_a_predictor_of_ones_own_may_keep_any_state():
    class Counting(torch.nn.Module):
        def forward(self, tokens, state=None):
            seen = torch.cat([state["seen"], tokens], 1) if state else tokens
            return seen.cumsum(1)[:, -tokens.shape[1] :, None].expand(-1, -1, 6).sin(), {
                "seen": seen
            }

    transducer = Transducer(Counting(), random_transducer(0).joint)
    encoded = Padded(torch.randn(2, 12, 5), torch.tensor([12, 7]))
    for actual, alone in zip(greedy_transducer(transducer, encoded), encoded.unbind(), strict=True):
        assert_same(actual, reference.greedy_transducer(transducer, alone))
