from dataclasses import replace

import pytest
import torch

from asrkit.losses import transducer_loss
from tests.losses.reference import assert_agree, fused, random_case, reference, relative_errors

TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3}


def under_autocast(case, dtype, **options):
    """As in training: the forward pass inside the block, the backward pass outside it."""
    inputs = [x.detach().requires_grad_() for x in case.inputs]
    with torch.autocast("cpu", dtype):
        losses = transducer_loss(*inputs, *case.integers, **options)
    return losses.detach(), *torch.autograd.grad(losses, inputs, case.grad_losses)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_products_take_the_autocast_type(backend, dtype):
    case = random_case([(30, 12), (21, 9)])
    actual, expected = under_autocast(case, dtype, backend=backend), reference(case)
    assert {x.dtype for x in actual} == {torch.float32}
    assert_agree(actual, expected, TOLERANCES[dtype])
    assert relative_errors(actual, expected)["weight"] > TOLERANCES[dtype] / 100


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_backward_follows_the_forward_type_wherever_it_runs(backend, dtype, repeatable):
    case = random_case()
    with torch.autocast("cpu", dtype):
        inside = fused(case, backend=backend)
    assert all(map(torch.equal, under_autocast(case, dtype, backend=backend), inside))


def test_the_lattice_stays_exact_under_autocast(backend):
    """With logits that bf16 holds exactly, any error would come from the steps after them."""
    case = random_case([(200, 8)])
    case = replace(case, weight=torch.zeros_like(case.weight), bias=case.bias.bfloat16().float())
    losses = under_autocast(case, torch.bfloat16, backend=backend)[0]
    torch.testing.assert_close(losses, fused(case, backend=backend)[0], rtol=1e-6, atol=0)


@pytest.mark.parametrize("scale", [2.0**16, 2.0**24])
def test_fp16_survives_a_grad_scalers_factor(backend, scale):
    case = random_case([(30, 12), (21, 9)])
    case = replace(case, grad_losses=case.grad_losses * scale)
    actual = under_autocast(case, torch.float16, backend=backend, clamp=0.2)
    assert_agree(actual, reference(case, clamp=0.2), TOLERANCES[torch.float16])


@pytest.mark.parametrize(("dtype", "tolerance"), [*TOLERANCES.items(), (torch.float64, 1e-5)])
def test_gradients_have_their_inputs_type(backend, dtype, tolerance):
    case = random_case()
    names = ("encoded", "predicted", "weight", "bias")
    case = replace(case, **{name: getattr(case, name).to(dtype) for name in names})
    actual = fused(case, backend=backend)
    assert [x.dtype for x in actual] == [torch.float32, *[dtype] * 4]
    assert_agree(actual, reference(case), tolerance)
