"""Training through the encoder's and CTC's kernels, on their build for the CPU."""

import copy
import time
from dataclasses import replace

import pytest
import torch

from asrkit.checkpoint.load import load_bundle
from asrkit.errors import UserError
from asrkit.losses import ctc
from asrkit.nn.cuda import convolution
from asrkit.training.speed.paths import LSTM_BY_LAYERS, SpeedConfig, speed_up
from asrkit.types import Padded
from benchmarks.gpu.count import count
from benchmarks.step import ENCODERS
from tests.helpers import assert_refused, metrics, micro_model
from tests.kernels.host.build import (
    HostLauncher,
    build_library,
    kernels_on_the_cpu,
    serial_launcher,
)

pytestmark = pytest.mark.usefixtures("host_library")
BOTH = "Speed      the subsampling kernels, the Conformer block's kernels"
ON = "speed.kernels=true", "loss.ctc_backend=torch"


def warnings_of(result):
    assert result.returncode == 0, result.stderr
    return [line for line in result.stderr.splitlines() if "self-test failed" in line]


def test_a_run_learns_as_on_the_plain_path(train, tmp_path):
    keys = "model.encoder.dropout=0", "model.encoder.attention_dropout=0"
    keys += ("trainer.log_every_n_steps=1", "loss.intermediate_ctc=0.3")
    with kernels_on_the_cpu(serial_launcher):
        fused = train(*keys, "speed.kernels=true", "loss.ctc_backend=cuda")
    assert BOTH in fused.stderr
    assert "loss back end torch and the CTC kernels" in fused.stderr
    assert "Speed " not in train(*keys, f"run_dir={tmp_path / 'plain'}").stderr
    for name in ("train/loss", "train/grad_norm"):
        actual, expected = (
            [float(row[name]) for row in metrics(tmp_path / run) if row[name]]
            for run in ("run", "plain")
        )
        assert (len(actual), actual) == (4, pytest.approx(expected, rel=1e-3))


def test_resuming_and_activation_checkpointing_change_no_bit(train, tmp_path):
    keys = *ON, "trainer.precision=bf16-mixed", "trainer.deterministic=true"
    keys += ("schedule=noam", "schedule.warmup=2")
    with kernels_on_the_cpu(serial_launcher):
        assert BOTH in train(*keys, f"run_dir={tmp_path / 'whole'}").stderr
        train(*keys, "trainer.max_steps=2")
        assert "Resuming" in train(*keys, "speed.activation_checkpointing=true").stderr
    actual, expected = (
        load_bundle(tmp_path / run / "last.ckpt").model.state_dict() for run in ("run", "whole")
    )
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_a_wrong_kernel_is_one_warning_or_an_error_if_asked_for(train, tmp_path):
    text, right = convolution.PROGRAM.source.read_text(), "own - by_statistics"
    assert right in text
    (source := tmp_path / "wrong.cu").write_text(text.replace(right, "own"))
    wrong = build_library(
        tmp_path / "wrong.so", "-O0", programs=[replace(convolution.PROGRAM, source=source)]
    )

    def launcher(program):
        is_wrong = program is convolution.PROGRAM
        return HostLauncher(wrong, serial=True) if is_wrong else serial_launcher(program)

    with kernels_on_the_cpu(launcher):
        assert_refused(train(*ON), "speed.kernels=true", "block's kernels", "is off by")
        result = train(ON[1])
    [warning] = [line for line in warnings_of(result) if "block's kernels" in line]
    assert "is off by" in warning
    assert result.stderr.count("block's kernels") == 1


def test_slower_kernels_are_left_out_and_a_deterministic_run_times_none(
    train, tmp_path, monkeypatch
):
    monkeypatch.setattr(ctc, "SELF_TEST_SIZES", (3, 9, 7))
    launches = []

    class Slow(HostLauncher):
        def launch(self, kernel, *arguments):
            launches.append(kernel)
            time.sleep(0.05 if kernel.startswith(("first", "ctc", "shifted")) else 0)
            super().launch(kernel, *arguments)

    def launcher(program):
        (slow := serial_launcher(program)).__class__ = Slow
        return slow

    with kernels_on_the_cpu(launcher):
        deterministic = train("trainer.deterministic=true", f"run_dir={tmp_path / 'other'}")
        assert (warnings_of(deterministic), launches) == ([], [])
        result = train()
    assert ["and the plain path" in line for line in warnings_of(result)] == [True] * 3
    assert "Speed " not in result.stderr
    assert "torch's CTC" in result.stderr


def test_a_hook_a_changed_block_and_another_device_get_the_plain_path():
    model, calls = micro_model("model.encoder.layers=2").train(), []
    features = Padded.stack([torch.randn(50, 16)])
    with kernels_on_the_cpu(serial_launcher):
        speed_up(model, SpeedConfig(kernels=True), torch.float32, 1)
        model.encoder.blocks[0].attention.register_forward_hook(lambda *_: calls.append(1))
        assert "AddNorm" in model.encoder(features).values.grad_fn.name()
        assert calls == [1]
        moved = copy.deepcopy(model).to("meta").encoder(features.to(torch.device("meta")))
        assert "AddNorm" not in moved.values.grad_fn.name()

        model = micro_model("model.encoder.layers=2").train()
        layer = model.encoder.blocks[0].convolution.depthwise
        layer.dilation, layer.padding = (1, 2), (0, 2 * layer.padding[1])
        with pytest.raises(UserError, match="is off by"):
            speed_up(model, SpeedConfig(kernels=True), torch.float32, 1)


def test_a_deep_predictor_trains_by_layers_with_its_dropout():
    keys = "++model.transducer.predictor.layers=3", "model.transducer.predictor.dropout=0.5"
    lstm = (model := micro_model(*keys).train()).transducer.predictor.lstm
    model.encoder.requires_grad_(False)
    with kernels_on_the_cpu(serial_launcher):
        assert speed_up(model, SpeedConfig(kernels=True), torch.float32, 1) == [LSTM_BY_LAYERS]
    inputs = torch.randn(2, 5, 8), (*torch.randn(2, 3, 2, 8),)
    dropped, lstm.dropout = lstm(*inputs), 0.0
    torch.testing.assert_close(lstm(*inputs), exact := torch.nn.LSTM.forward(lstm, *inputs))
    assert not dropped[0].allclose(exact[0], atol=0.01)


@pytest.mark.parametrize("key", ["speed.kernels=true", "loss.ctc_backend=cuda"])
def test_a_cpu_cannot_be_asked_for_them(train, key):
    assert_refused(train(key), key, "NVIDIA GPU")


def test_the_large_encoder_keeps_to_its_operators_and_bytes():
    """A meta tensor cannot be read, so this also shows that the encoder never waits for a GPU."""
    counted = count(ENCODERS["FastConformer 17 x 512"], 50, 16, kernels=True)
    assert 1000 < counted.operators <= 2400
    assert 30e9 < counted.bytes <= 90e9
