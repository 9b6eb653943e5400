import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asrkit.training.optim.optimizers import NovoGrad, parameter_groups
from asrkit.training.optim.schedules import Cosine, Noam, WarmupStableDecay
from tests.helpers import micro_model


@given(st.integers(2, 400), st.floats(0, 0.99))
def test_every_schedule_rises_to_exactly_the_peak_and_then_never_rises(total, warmup):
    shared = {"total_steps": total, "warmup": warmup}
    for schedule in (
        Cosine(**shared, floor=0.0),
        Noam(**shared),
        WarmupStableDecay(**shared, decay_share=0.3, floor=0.0),
    ):
        rates, peak = [schedule(step) for step in range(1, total + 1)], schedule.warmup_steps
        assert rates[peak - 1] == max(rates) == 1
        assert rates[:peak] == sorted(rates[:peak])
        assert rates[peak - 1 :] == sorted(rates[peak - 1 :], reverse=True)
        assert min(rates) > 0


def test_the_shapes_of_the_decays():
    shared = {"total_steps": 999, "warmup": 100}
    assert Noam(**shared)(400) == 0.5
    assert Cosine(**shared, floor=0.2)(550) == pytest.approx(0.6)
    stable = WarmupStableDecay(**shared, decay_share=0.2, floor=0.0)
    assert (stable(799), stable(999)) == (1, pytest.approx(1 / 201))


def test_novograd_follows_its_formula():
    parameter = torch.nn.Parameter(torch.tensor([1.0, -2.0], dtype=torch.float64))
    optimizer = NovoGrad(
        [parameter], {"lr": 0.1, "betas": (0.9, 0.25), "eps": 0, "weight_decay": 0.1}
    )
    weights, momentum, squared_norm = [1.0, -2.0], [0.0, 0.0], 25.0
    for gradient in ([3.0, 4.0], [1.0, 0.0], [-2.0, 0.5]):
        parameter.grad = torch.tensor(gradient, dtype=torch.float64)
        optimizer.step()
        squared_norm = 0.25 * squared_norm + 0.75 * sum(g * g for g in gradient)
        for i in range(2):
            momentum[i] = (
                0.9 * momentum[i] + gradient[i] / math.sqrt(squared_norm) + 0.1 * weights[i]
            )
            weights[i] -= 0.1 * momentum[i]
        assert parameter.tolist() == pytest.approx(weights)


def test_biases_and_norms_are_not_decayed():
    model = micro_model()
    decayed, _ = parameter_groups(model, 1.0)
    names = {n for n, p in model.named_parameters() if any(p is q for q in decayed["params"])}
    assert "ctc.output.weight" in names
    assert not [name for name in names if "norm" in name or "bias" in name]
