"""`trainer.precision=auto`, TF32, and what keeps 16 bits safe."""

from contextlib import nullcontext

import pytest
import torch
from pytorch_lightning import Callback
from torch.overrides import TorchFunctionMode

import asrkit
from asrkit.distributed.device import autocast_type
from asrkit.kernels.tf32 import allow_tf32
from asrkit.nn import ConformerEncoder, LogMel, Padded
from asrkit.nn.attention import Frames, RelativeAttention
from tests.helpers import read_rows, saved_state


class Calls(TorchFunctionMode):
    """Notes `probe` of the arguments at each call of a function with one of the `names`."""

    def __init__(self, names, probe):
        super().__init__()
        self.names, self.probe, self.seen = names, probe, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.names:
            self.seen.append(self.probe(*args))
        return function(*args, **kwargs or {})


def has_tf32(*_):
    return torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(("major", "dtype"), [(7, torch.float16), (8, torch.bfloat16)])
def test_auto_follows_the_gpu(monkeypatch, major, dtype):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(
        torch.cuda,
        "is_bf16_supported",
        lambda including_emulation: major >= 8 or including_emulation,
    )
    assert autocast_type("auto", torch.device("cuda")) == dtype
    assert autocast_type("auto", torch.device("cpu")) == torch.float32
    assert autocast_type(32, torch.device("cuda")) == torch.float32


@pytest.mark.parametrize("allowed", [True, False])
def test_tf32_holds_for_the_model_and_only_while_it_runs(train_arguments, speech, allowed):
    with Calls(["linear"], has_tf32) as training:
        run = asrkit.train(train_arguments(f"trainer.tf32={allowed}")[1:])
    with Calls(["linear"], has_tf32) as inference:
        asrkit.load(run.best_model, tf32=allowed).transcribe(read_rows(speech)[0]["audio_filepath"])
    assert {*training.seen} == {*inference.seen} == {allowed}
    assert (has_tf32(), torch.backends.cudnn.allow_tf32) == (False, True)


@pytest.mark.parametrize("level", ["highest", "high", "medium"])
def test_a_users_own_matmul_precision_stays_readable_and_comes_back(level):
    with allow_tf32(False):
        torch.set_float32_matmul_precision(level)
        for allowed in (True, False):
            with allow_tf32(allowed):
                assert (torch.get_float32_matmul_precision() != "highest") == allowed
            assert torch.get_float32_matmul_precision() == level
    assert torch.get_float32_matmul_precision() == "highest"


def test_off_the_cpu_the_mel_product_is_in_float64_which_tf32_cannot_touch():
    with Calls(["matmul"], lambda left, right: (left.dtype, right.dtype)) as calls:
        levels = LogMel().to("meta").levels(torch.empty(1, 1600, device="meta"))
    assert (calls.seen, levels.dtype) == ([(torch.float64, torch.float64)], torch.float32)


def test_inference_off_the_cpu_never_takes_cudnns_attention():
    attention = RelativeAttention(8, heads=1, dropout=0.0, bias=True).eval()
    with Calls(
        ["scaled_dot_product_attention"], lambda *_: torch.backends.cuda.cudnn_sdp_enabled()
    ) as calls:
        attention.attend(*torch.empty(4, 1, 1, 8, 8, device="meta"))
    assert calls.seen == [False]
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_huge_scores_neither_overflow_nor_outweigh_the_mask(dtype, training):
    """The padded key scores 10^5 above the others, and they are beyond fp16's range themselves."""
    attention = RelativeAttention(4, heads=1, dropout=0.0, bias=True).train(training)
    query, value = torch.full((3, 4), 200.0), torch.arange(3.0)[:, None].expand(3, 4)
    key = torch.tensor([200.0, 300, 600])[:, None].expand(3, 4)
    valid = torch.tensor([[True, True, False]])
    frames = Frames(valid, ~valid[:, None, None], None)
    projected = torch.cat([query, key, value], 1)[None].to(dtype)
    with torch.no_grad(), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        mixed = attention.mix(projected, torch.zeros(6, 4, dtype=dtype), frames)
    assert mixed.equal(torch.ones(1, 3, 4, dtype=dtype))


def test_scaled_subsampling_does_not_overflow_fp16():
    """Parakeet CTC's reaches 3,000 on speech, and is then multiplied by 32."""
    encoder = ConformerEncoder(input_dim=8, dim=64, layers=1, heads=1).eval()
    features = Padded.stack([torch.randn(20, 8)])
    with torch.no_grad():
        encoder.subsample.project.bias[0] = 12_000
        expected = encoder(features).values
        with torch.autocast("cpu", torch.float16):
            torch.testing.assert_close(encoder(features).values, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("optim", ["muon", "adamw", "novograd"])
def test_an_optimiser_step_in_fp16_reads_no_number(train_arguments, optim):
    calls, steps = Calls(["item", "__bool__", "__float__"], lambda *_: True), []

    class Watch(Callback):
        def on_after_backward(self, trainer, _):
            if trainer.global_step == 1:  # which is not logged
                steps.append(calls.__enter__())

        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 2:
                calls.__exit__(None, None, None)

    keys = "trainer.precision=16-mixed", f"optim={optim}"
    asrkit.train(train_arguments(*keys)[1:], callbacks=[Watch()])
    assert (len(steps), calls.seen) == (1, [])


@pytest.mark.parametrize("scaler", ["kept", "none"])
def test_an_fp16_run_resumes_from_an_unfused_optimiser_or_from_bf16(train, tmp_path, scaler):
    """The first is how the release stored it, and the second what `auto` leaves on a newer GPU."""
    train(key := "trainer.precision=16-mixed", "trainer.max_steps=2")
    saved = torch.load(path := tmp_path / "run/last.ckpt")
    for group in saved["training"]["optimizer"]["param_groups"]:
        group["fused"] = False
    if scaler == "none":
        saved["training"]["precision"] = {}
    torch.save(saved, path)
    assert "Resuming from step 2" in train(key).stderr
    assert saved_state(tmp_path / "run")["step"] == 4
