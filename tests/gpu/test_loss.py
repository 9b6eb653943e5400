import math
import warnings
from dataclasses import replace

import pytest
import torch

from asrkit.losses import transducer_loss
from asrkit.losses.transducer.backend import select_backend
from tests.losses.reference import (
    assert_agree,
    fused,
    peaked_case,
    pruned_reference,
    random_case,
    reference,
    relative_errors,
)

TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 3e-2}
only_on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("durations", [(), (0, 1, 2, 3, 4)], ids=["plain", "tdt"])
@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid"])
def test_every_type_agrees_with_the_reference(device, backend, dtype, durations, activation):
    if dtype not in select_backend(device, backend).self_test_dtypes:
        pytest.skip(f"this GPU has no {dtype}")
    case = random_case([(12, 5), (9, 7), (1, 0)], 150, 270, durations=durations)
    options = {"activation": activation, "dropout": 0.2, "fastemit": 0.01, "clamp": 0.5}
    options |= {"durations": durations, "sigma": 0.02 if durations else 0.0}
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        actual = fused(case.to(device), backend=backend, **options)
    assert_agree(actual, reference(case, **options), TOLERANCES[dtype])


@pytest.mark.parametrize("case", [random_case([(4, 1500), (2, 20)]), peaked_case()])
def test_long_and_peaked_lattices_on_this_and_the_fallback_back_end(device, backend, case):
    expected = reference(case)
    for name in (backend, "torch"):
        assert_agree(fused(case.to(device), backend=name), expected)


def test_the_pruned_loss(device, backend):
    case = random_case([(14, 9), (3, 11), (7, 1)])
    expected = pruned_reference(case, 3)
    for name in (backend, "torch"):
        assert_agree(fused(case.to(device), prune=3, backend=name), expected, 2e-5)
    with torch.autocast(device.type, torch.bfloat16):
        losses = fused(case.to(device), prune=3, backend=backend)[0]
    assert losses.tolist() == pytest.approx(expected[0].tolist(), rel=0.1)


def test_each_step_sees_the_weights_as_they_now_are(device, backend):
    case = random_case().to(device)
    for _ in range(3):
        actual = fused(case, backend=backend)
        assert_agree(actual, reference(case.to("cpu")))
        for tensor, gradient in zip(case.inputs, actual[1:], strict=True):
            tensor.sub_(gradient, alpha=0.05)


def test_nan_is_not_hidden(device, backend):
    case = peaked_case().to(device)
    case.encoded[0, 20, 3] = math.nan
    losses, _, _, weight, _ = fused(case, backend=backend)
    assert losses.isnan().tolist() == [True, False]
    assert weight.isnan().all()


def test_one_chunk_of_all_the_logits(device, backend, monkeypatch):
    """On a GPU they number more than 2^31."""
    sizes, vocabulary = [(20, 9)] * 2, 20
    if device.type == "cuda":
        if torch.cuda.mem_get_info()[0] < 10 * 2**30:
            pytest.skip("it needs 10 GiB of free GPU memory")
        sizes, vocabulary = [(400, 100)] * 14, 4000
        assert 14 * 400 * 101 * vocabulary > 2**31
    case = random_case(sizes, 64, vocabulary).to(device)
    case = replace(case, weight=case.weight.half())
    expected = fused(case, backend="torch")
    monkeypatch.setattr(select_backend(device, backend), "chunk_bytes", 2**40)
    # The backward pass then visits every cell too.
    monkeypatch.setattr("asrkit.losses.transducer.autograd.MIN_OCCUPANCY", 0)
    assert_agree(fused(case, backend=backend), expected, TOLERANCES[torch.float16])


@only_on_a_gpu
def test_a_weight_gradient_beyond_the_range_of_fp16(device, backend):
    case = random_case([(400, 10)] * 64, 8, 28).to(device)
    case = replace(case, encoded=case.encoded + 6, weight=case.weight * 0, bias=case.bias * 0)
    expected = fused(case, backend=backend)
    assert expected[3].abs().max() > 65504
    with torch.autocast("cuda", torch.float16):
        assert relative_errors(fused(case, backend=backend), expected)["weight"] < 5e-3


@only_on_a_gpu
def test_a_side_stream(device, backend):
    """A kernel on any other stream would run before the slow work that makes its input."""
    case = random_case([(40, 12), (33, 9)])
    expected, case = reference(case), case.to(device)
    inputs = [tensor.requires_grad_() for tensor in case.inputs]
    select_backend(device, backend)
    torch.cuda.synchronize()

    def late(tensor):
        busy = torch.eye(4096, device=device)
        for _ in range(30):
            busy = busy @ busy
        return tensor * busy[0, 0]

    with torch.cuda.stream(torch.cuda.Stream()):
        losses = transducer_loss(late(inputs[0]), *inputs[1:], *case.integers, backend=backend)
        actual = losses.detach(), *torch.autograd.grad(losses, inputs, late(case.grad_losses))
    torch.cuda.synchronize()
    assert_agree(actual, expected)


@only_on_a_gpu
def test_a_step_waits_for_the_gpu_once(device, backend):
    case = random_case().to(device)
    fused(case, backend=backend, dropout=0.1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            fused(case, backend=backend, dropout=0.1)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1
