import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asrkit.training.optim import muon
from asrkit.training.optim.muon import Muon, orthogonalized
from asrkit.training.optim.optimizers import build_optimizer
from tests.helpers import micro_model

SETTINGS = {"lr": 0.01, "betas": (0.9, 0.98), "eps": 1e-8, "weight_decay": 0.1}
SHAPES = [(6, 9), (9, 6), (6, 9), (6, 9), (7,), (4, 5)]
MATRICES = 4  # the first so many are Muon's


def parameters():
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape)) for shape in SHAPES]


def optimizer_of(own, fused=True):
    return Muon([{"params": own}], SETTINGS | {"fused": fused}, own[:MATRICES])


def step(optimizers, own, seed):
    torch.manual_seed(seed)
    for parameter in own:
        parameter.grad = torch.randn_like(parameter)
    for optimizer in optimizers:
        optimizer.step()


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 99), st.sampled_from([1e-3, 1, 1e6]))
def test_only_the_singular_values_change_and_they_end_near_one(rows, columns, seed, scale):
    matrices = scale * torch.randn(3, rows, columns, generator=torch.manual_seed(seed)).double()
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    values = before = values / values.norm(dim=1, keepdim=True)
    for _ in range(muon.ITERATIONS):
        values = sum(c * values**n for c, n in zip(muon.POLYNOMIAL, (1, 3, 5), strict=True))
    torch.testing.assert_close(orthogonalized(matrices), left * values[:, None] @ right)
    assert ((values[before > 0.01] - 1).abs() < 0.35).all()


def test_a_gradient_of_zero_moves_nothing():
    assert not orthogonalized(torch.zeros(1, 3, 4)).any()


@pytest.mark.parametrize("fused", [True, False])
def test_it_agrees_with_torchs_muon_and_adamw(fused, monkeypatch):
    monkeypatch.setattr(muon, "NUMBERS_AT_ONCE", 2 * 6 * 9)
    start, ours, theirs = parameters(), parameters(), parameters()
    torchs_muon = torch.optim.Muon(
        theirs[:MATRICES], 0.01, 0.1, 0.9, ns_steps=muon.ITERATIONS, adjust_lr_fn="match_rms_adamw"
    )
    references = torchs_muon, torch.optim.AdamW(theirs[MATRICES:], **SETTINGS)
    optimizer = optimizer_of(ours, fused)
    for seed in range(5):
        step([optimizer], ours, seed)
        step(references, theirs, seed)
    torch.testing.assert_close(ours[MATRICES:], theirs[MATRICES:])
    for first, own, other in zip(start[:MATRICES], ours, theirs, strict=False):
        assert (own - other).norm() < 0.05 * (other - first).norm()  # theirs rounds to bfloat16


def test_a_skipped_step_and_a_saved_state_leave_no_trace():
    unbroken, broken = parameters(), parameters()
    optimizer = optimizer_of(unbroken)
    for seed in range(2):
        step([optimizer], unbroken, seed)

    step([first := optimizer_of(broken)], broken, 0)
    for parameter in broken:
        parameter.grad.fill_(torch.nan)
    first.found_inf = torch.ones(())
    first.step()
    second = optimizer_of(broken)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    second.found_inf = torch.zeros(())
    step([second], broken, 1)
    torch.testing.assert_close(broken, unbroken)


def test_muon_takes_the_encoders_matrices_and_nothing_else():
    model = micro_model()
    section = SETTINGS | {"name": "muon", "betas": [0.9, 0.98]}
    matrices = build_optimizer(section, model, fused=True).matrices
    layers = [x for x in model.encoder.modules() if isinstance(x, torch.nn.Linear)]
    assert matrices == {layer.weight for layer in layers}
