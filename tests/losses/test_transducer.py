import doctest
import math
from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asrkit.losses import transducer_loss
from asrkit.losses.transducer import loss as transducer
from asrkit.losses.transducer.backend import select_backend
from asrkit.losses.transducer.primitives import ACTIVATIONS
from tests.losses.reference import (
    assert_agree,
    dropout_mask,
    fused,
    peaked_case,
    random_case,
    reference,
    relative_errors,
)

CPU = torch.device("cpu")
EDGES = {
    "U=0": [(6, 0), (3, 0)],
    "T=1": [(1, 4), (1, 0)],
    "one cell": [(1, 0)],
    "U>T": [(3, 17), (2, 9)],
    "U=1500": [(4, 1500), (2, 20)],
    "T=1500": [(1500, 3)],
}


@cache
def edge_case(name):
    case = random_case(EDGES[name])
    return case, reference(case)


@given(
    sizes=st.lists(st.tuples(st.integers(1, 9), st.integers(0, 7)), min_size=1, max_size=4),
    width=st.sampled_from([8, 33, 130]),
    vocabulary=st.sampled_from([1, 5, 30, 129]),
    seed=st.integers(0, 1000),
    options=st.fixed_dictionaries(
        {
            "activation": st.sampled_from(ACTIVATIONS),
            "dropout": st.sampled_from([0.0, 0.3]),
            "fastemit": st.sampled_from([0.0, 0.05]),
            "clamp": st.sampled_from([None, 0.1]),
        }
    ),
)
def test_generated_cases_agree_with_the_reference(backend, sizes, width, vocabulary, seed, options):
    case = random_case(sizes, width, vocabulary, seed)
    assert_agree(fused(case, backend=backend, **options), reference(case, **options))


@pytest.mark.parametrize("name", EDGES)
def test_extreme_lengths_agree_with_the_reference(backend, name):
    case, expected = edge_case(name)
    assert_agree(fused(case, backend=backend), expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("scale", [1e-3, 1, 50])
def test_activations_hold_near_zero_and_in_saturation(backend, activation, scale):
    case = random_case()
    case = replace(
        case,
        encoded=case.encoded * scale,
        predicted=case.predicted * scale,
        weight=case.weight / max(scale, 1),
    )
    options = {"activation": activation, "dropout": 0.2}
    assert_agree(fused(case, backend=backend, **options), reference(case, **options))


@pytest.mark.parametrize("option", [{"fastemit": 0.5}, {"clamp": 0.05}])
def test_fastemit_and_clamp_change_only_the_gradient(backend, option):
    case = replace(random_case(), grad_losses=torch.tensor([30.0, 0.01, -2.0]))
    plain, changed = fused(case, backend=backend), fused(case, backend=backend, **option)
    assert torch.equal(changed[0], plain[0])
    assert relative_errors(changed, plain)["weight"] > 0.05
    assert_agree(changed, reference(case, **option))


@pytest.mark.parametrize("margin", [6.0, 12.0])
def test_peaked_posteriors_agree_with_the_reference(backend, margin):
    case = peaked_case(margin)
    assert_agree(fused(case, backend=backend), reference(case))


def test_peaked_posteriors_skip_most_cells(backend):
    case = peaked_case().select([0])
    inputs = [x.requires_grad_() for x in case.inputs]
    losses = transducer_loss(*inputs, *case.integers, backend=backend)
    _, frames, labels = case.integers
    assert 0.05 < len(losses.grad_fn.saved_tensors[-1]) / int(frames * (labels + 1)) < 0.3


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("chunk_bytes", [1, 5000])
def test_chunk_size_does_not_matter(backend, chunk_bytes, dropout, monkeypatch):
    case = random_case()
    whole = fused(case, backend=backend, dropout=dropout)
    monkeypatch.setattr(select_backend(CPU, backend), "chunk_bytes", chunk_bytes)
    assert_agree(fused(case, backend=backend, dropout=dropout), whole, 1e-6)


def test_batch_order_does_not_matter(backend):
    case, order = random_case(), [2, 0, 1]
    losses, encoded, predicted, weight, bias = fused(case, backend=backend)
    expected = losses[order], encoded[order], predicted[order], weight, bias
    assert_agree(fused(case.select(order), backend=backend), expected, 1e-6)


def test_padding_may_hold_anything(backend, repeatable):
    clean, dirty = random_case(), random_case()
    dirty.encoded[1, 5:] = dirty.predicted[0, 5:] = math.nan
    dirty.targets[0, 4:], dirty.targets[2] = -1, 2**40
    assert all(map(torch.equal, fused(dirty, backend=backend), fused(clean, backend=backend)))


def test_strided_inputs_and_int32_give_the_same(backend, repeatable):
    case = random_case()
    strided = {name: torch.stack([x, x], dim=-1)[..., 0] for name, x in vars(case).items()}
    for name in ("targets", "frame_lengths", "target_lengths"):
        strided[name] = strided[name].int()
    strided["weight"] = case.weight.T.contiguous().T
    actual = fused(replace(case, **strided), backend=backend)
    assert all(map(torch.equal, actual, fused(case, backend=backend)))


def test_an_utterance_with_no_frames_adds_nothing(backend):
    case = random_case([(0, 2), (5, 3), (0, 0)])
    losses, encoded, predicted, weight, bias = fused(case, backend=backend)
    assert not any(x[[0, 2]].any() for x in (losses, encoded, predicted))
    assert_agree((losses[[1]], encoded[[1]], predicted[[1]], weight, bias), fused(case.select([1])))
    assert not any(x.any() for x in fused(random_case([(0, 2)]), backend=backend))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("nan", [math.nan, -math.nan])
@pytest.mark.parametrize(
    ("name", "place"),
    [("encoded", (0, 0, 3)), ("encoded", (0, 49, 3)), ("predicted", (0, 12, 0))],
)
def test_nan_reaches_the_loss_and_every_gradient(backend, name, place, nan, activation):
    case = peaked_case()
    getattr(case, name)[place] = nan
    losses, encoded, predicted, weight, bias = fused(
        case, backend=backend, activation=activation, dropout=0.5, clamp=1.0
    )
    assert all(x.isnan().all() for x in (losses[0], encoded[0], predicted[0], weight, bias))
    assert all(x[1].isfinite().all() for x in (losses, encoded, predicted))


@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf])
def test_a_broken_class_that_no_path_uses_still_gives_nan(backend, value):
    case = random_case([(4, 0)])
    case.bias[2] = value
    assert all(x.isnan().all() for x in fused(case, backend=backend))


def test_classes_can_be_masked_with_minus_infinity(backend):
    case = random_case()
    case.targets.clamp_(min=2)
    case.bias[:2] = -math.inf
    assert_agree(fused(case, backend=backend), reference(case))


def test_dropout_follows_torchs_seed():
    case = random_case()

    def loss(**options):
        return transducer_loss(*case.inputs, *case.integers, **options)

    torch.manual_seed(1)
    first, second = loss(dropout=0.5), loss(dropout=0.5)
    torch.manual_seed(1)
    loss()  # draws nothing
    assert torch.equal(loss(dropout=0.5), first)
    assert not torch.equal(first, second)


def test_dropout_has_its_rate_and_no_pattern():
    dropped = 1 - dropout_mask((4, 30, 20, 128), 0.25).float()
    assert dropped.mean() == pytest.approx(0.25, abs=0.005)
    for axis in range(4):
        assert (dropped * dropped.roll(1, axis)).mean() == pytest.approx(0.25**2, abs=0.003)


def test_backward_can_run_twice(backend, repeatable):
    case = random_case()
    weight = case.weight.requires_grad_()
    loss = transducer_loss(*case.inputs, *case.integers, fastemit=0.1, backend=backend).sum()
    [first] = torch.autograd.grad(loss, weight, retain_graph=True)
    assert torch.equal(*torch.autograd.grad(loss, weight), first)


def test_what_backward_keeps_is_a_few_bytes_a_cell(backend):
    case = random_case([(60, 40), (50, 30)])
    inputs = [x.requires_grad_() for x in case.inputs]
    saved = transducer_loss(*inputs, *case.integers, backend=backend)
    extra = sum(x.untyped_storage().nbytes() for x in saved.grad_fn.saved_tensors[len(inputs) :])
    assert extra <= 32 * (60 * 41 + 50 * 31)


def test_the_docstring_example_runs():
    results = doctest.testmod(transducer)
    assert results.attempted
    assert not results.failed
