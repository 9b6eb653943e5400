"""The objective and its keys, against the heads and with no run."""

import math

import pytest
import torch

from asrkit import UserError
from asrkit.losses.ctc import ctc_loss
from asrkit.training.memory.probe import Shape, made_up
from asrkit.training.objective import Objective
from asrkit.types import Batch, Padded
from tests.helpers import micro_model

TORCH = {"backend": "torch"}


def gradient(section, *overrides):
    model = micro_model("model.encoder.layers=2", *overrides).train()
    Objective(TORCH | section, model)(made_up(Shape(2, 1.0, 4), 16000), 1).total.backward()
    return model.encoder.subsample.project.weight.grad


@pytest.mark.parametrize(
    ("key", "value", "overrides"),
    [
        ("ctc_weight", 0.9, []),
        ("fastemit", 0.5, []),
        ("clamp", 0.01, []),
        ("prune", 2, []),
        ("intermediate_ctc", 0.3, []),
        ("consistency", 0.2, []),
        ("sigma", 1.0, ["heads=tdt_ctc"]),
        ("omega", 1.0, ["heads=tdt_ctc"]),
    ],
)
def test_each_key_changes_the_gradient(key, value, overrides):
    plain = gradient({}, *overrides)
    assert gradient({}, *overrides).equal(plain)
    assert not gradient({key: value}, *overrides).allclose(plain)


@pytest.mark.parametrize(
    ("section", "overrides", "phrase"),
    [
        ({"prune": 3}, ["heads=tdt"], "not offered for a TDT"),
        ({"prune": 1}, [], "2 or more"),
        ({"sigma": 0.1}, [], "loss.sigma has no effect without a tdt head"),
        ({"consistency": 0.2}, ["heads=transducer"], "no effect without a ctc head"),
        ({"fastemit": 0.2}, ["model.transducer=null"], "no effect without a transducer head"),
        ({"ctc_weight": 0.5}, ["model.transducer=null"], "no effect without a second head"),
        ({"fastemitt": 0.2}, [], "Did you mean loss.fastemit"),
    ],
)
def test_a_key_that_cannot_work_is_refused(section, overrides, phrase):
    with pytest.raises(UserError, match=phrase):
        Objective(section, micro_model(*overrides))


def test_interctc_and_cr_ctc_follow_their_formula():
    model = micro_model("model.encoder.layers=4", "model.transducer=null")
    batch, halfway = made_up(Shape(2, 1.0, 3), 16000), []
    model.encoder.blocks[1].register_forward_hook(lambda *call: halfway.append(call[2]))
    encoded = model(batch.audio)
    last, middle = (
        ctc_loss(model.ctc(encoded.with_values(x)), batch.tokens).sum()
        for x in (encoded.values, halfway[0])
    )
    # With no masks the two views are alike, and so cost nothing.
    losses = Objective({"intermediate_ctc": 0.25, "consistency": 1.0}, model)(batch, 1)
    torch.testing.assert_close(losses.total, 0.75 * last + 0.25 * middle)
    expected = {"ctc": last, "inter_ctc": middle, "cr_ctc": torch.tensor(0.0)}
    torch.testing.assert_close(losses.terms, expected)


def test_an_utterance_too_short_for_ctc_still_teaches_the_transducer():
    model = micro_model()
    objective = Objective(TORCH | {"ctc_weight": 0.25}, model)
    audio, tokens = [torch.randn(16000), torch.randn(2000)], [torch.arange(4), torch.arange(9)]

    def losses(count):
        names = ["utterance"] * count
        padded = Padded.stack(audio[:count]), Padded.stack(tokens[:count])
        return objective(Batch(*padded, names, names, list(range(count))), 1)

    first, both = losses(1), losses(2)
    assert both.too_short.tolist() == [False, True]
    torch.testing.assert_close(both.terms["ctc"], first.terms["ctc"])
    assert first.terms["transducer"] < both.terms["transducer"] < math.inf
    torch.testing.assert_close(
        both.total, 0.75 * both.terms["transducer"] + 0.25 * both.terms["ctc"]
    )


@pytest.mark.parametrize("section", [{}, {"consistency": 0.2}], ids=["one view", "two views"])
def test_a_users_term_sees_the_forward_pass_and_is_added_with_its_weight(section):
    model, batch = micro_model("model.encoder.layers=3"), made_up(Shape(2, 1.0, 3), 16000)

    def frames(forward, seen, step):
        assert (len(forward.states), step) == (3, 7)
        assert forward.outputs.keys() == {"transducer", "ctc"}
        assert len(forward.features) == len(forward.encoded) == len(seen) == len(seen.tokens)
        return forward.encoded.lengths.sum().float()

    plain = Objective(TORCH | section, model)(batch, 7)
    losses = Objective(TORCH | section, model, {"frames": (0.5, frames)})(batch, 7)
    assert losses.terms["frames"] == model(batch.audio).lengths.sum()
    torch.testing.assert_close(losses.total, plain.total + 0.5 * losses.terms["frames"])


@pytest.mark.parametrize(
    ("terms", "phrase"),
    [
        ([print], "loss_terms cannot be"),
        ({"mine": print}, "mine cannot be"),
        ({"mine": (print, 1.0)}, "mine cannot be"),
        ({"mine": (math.nan, print)}, "mine cannot be"),
        ({"ctc": (1.0, print)}, "has a term called ctc"),
        ({"a,b": (1.0, print)}, "no metric name"),
        ({"mine": (1.0, lambda *_: torch.ones(2))}, r"mine returned shape \[2\]"),
        ({"mine": (1.0, lambda *_: 1.0)}, "mine returned 1.0"),
    ],
)
def test_a_malformed_term_is_refused(terms, phrase):
    model = micro_model()
    with pytest.raises(UserError, match=phrase):
        Objective(TORCH, model, terms)(made_up(Shape(2, 1.0, 3), 16000), 1)
