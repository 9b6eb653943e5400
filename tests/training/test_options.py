"""The options that make a step faster or a model better."""

import copy
import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from asrkit.checkpoint.load import load_bundle
from asrkit.data.augment import Augmentation
from asrkit.data.dataset import SpeechDataset
from asrkit.data.index import open_corpus
from asrkit.losses.ctc import consistency_loss
from asrkit.training.config import SpeedConfig
from asrkit.training.speed.paths import speed_up
from asrkit.training.speed.self_test import SelfTest
from asrkit.types import Padded
from tests.helpers import PLAIN, metrics, micro_model, run_process, saved_state

# The keys of `loss` have a test of their own, which needs no run.
LOSS_OPTIONS = ["loss.prune=2", "loss.intermediate_ctc=0.3", "loss.consistency=0.2"]
OPTIONS = [
    "ema.decay=0.9",
    "model.encoder.stochastic_depth=0.5",
    "predictor=stateless",
    "optim=adamw",
    "data.augment.join_share=0.5",
    "model.augment.time_stretch=0.3",
    "model.augment.frequency_warp=0.1",
    "model.augment.frequency_gain=0.3",
    "trainer.precision=bf16-mixed",
]
# Its rate does not depend on the run's length, so a short run is the start of a longer one.
OPEN_ENDED = ["schedule=noam", "schedule.warmup=2", "model.encoder.layers=2"]


def last_model(train, folder, *keys, steps=(5,)):
    for count in steps:
        result = train(PLAIN, *OPEN_ENDED, *keys, f"run_dir={folder}", f"trainer.max_steps={count}")
        assert result.returncode == 0, result.stderr
    return load_bundle(folder / "last.safetensors").model.state_dict()


def are_equal(first, second):
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)


def test_each_option_takes_effect(train, tmp_path):
    plain = last_model(train, tmp_path / "plain", steps=[2])
    for number, key in enumerate(OPTIONS):
        assert not are_equal(last_model(train, tmp_path / f"{number}", key, steps=[2]), plain), key


@pytest.mark.parametrize(
    "keys",
    [
        OPTIONS + LOSS_OPTIONS,
        *(pytest.param([x], id=x, marks=pytest.mark.slow) for x in OPTIONS + LOSS_OPTIONS),
    ],
)
def test_options_resume_exactly(train, tmp_path, keys):
    whole = last_model(train, tmp_path / "whole", *keys)
    assert are_equal(whole, last_model(train, tmp_path / "resumed", *keys, steps=(3, 5)))


def test_activation_checkpointing_changes_no_bit(train, tmp_path):
    key = "speed.activation_checkpointing=true"
    recomputed = last_model(train, tmp_path / "recomputed", key, steps=(3, 5))
    assert are_equal(recomputed, last_model(train, tmp_path / "plain"))


def test_activation_checkpointing_keeps_far_less():
    def kept_bytes(recompute):
        model, sizes = micro_model("model.encoder.layers=8").train(), []
        speed_up(model, SpeedConfig(activation_checkpointing=recompute), torch.float32, 1)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.nbytes), lambda x: x
        ):
            model(Padded.stack([torch.randn(32000)] * 4))
        return sum(sizes)

    assert kept_bytes(True) < kept_bytes(False) / 4


@pytest.mark.parametrize(
    ("backend", "precision", "encoder"),
    [
        ("aot_eager", torch.bfloat16, "fastconformer"),
        pytest.param("inductor", torch.float32, "fastconformer", marks=pytest.mark.slow),
        pytest.param("inductor", torch.bfloat16, "conformer", marks=pytest.mark.slow),
    ],
)
def test_the_encoder_compiles_to_two_graphs_for_all_batches(
    compiler, monkeypatch, backend, precision, encoder
):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    keys = "layers=2", "dropout=0", "attention_dropout=0", "kernel=3"
    keys = f"encoder={encoder}", *(f"model.encoder.{key}" for key in keys)
    plain, compiled = (micro_model(*keys).train() for _ in range(2))
    torch.compiler.reset()
    (counters := torch._dynamo.utils.counters).clear()
    assert "torch.compile" in speed_up(compiled, SpeedConfig(True, True), precision, 5)

    def gradient(model, features, dtype):
        with torch.autocast("cpu", dtype, dtype != torch.float32):
            encoded = model.encoder(features)
        is_compiled = model is compiled and min(encoded.values.shape[:2]) > 1
        assert ("Compiled" in encoded.values.grad_fn.name()) == is_compiled
        total = torch.cat(encoded.unbind()).sin().sum()
        gradients = torch.autograd.grad(total, [*model.encoder.parameters()])
        return torch.cat([x.flatten() for x in gradients])

    for lengths in ((90, 70, 33), (200, 199), (70,), (3, 2), (16,) * 16, (3001, 50, 45, 40, 9)):
        features = Padded.stack([torch.randn(length, 16) for length in lengths])
        exact = gradient(copy.deepcopy(plain), features, torch.float32)
        error, usual = (
            (gradient(x, features, precision) - exact).norm() for x in (compiled, plain)
        )
        assert error < 3 * usual + 1e-4 * exact.norm()
    torch.testing.assert_close(compiled.state_dict(), plain.state_dict(), atol=0.01, rtol=0)
    assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (2, {})


@pytest.mark.parametrize("is_right", [True, False])
def test_the_self_test_of_a_graph_sees_through_dropout(is_right):
    model = micro_model("model.encoder.dropout=0.3", "model.encoder.kernel=1").train()
    test, part = SelfTest(model, torch.float32, 1), model.encoder.blocks[0].first_feed_forward
    graph = torch.compile(lambda part, x, _: part(x) * (1 if is_right else 1.02), backend="eager")
    x, frames = test.block_inputs()
    with nullcontext() if is_right else pytest.raises(ArithmeticError, match="output is off"):
        test.graph(graph, lambda part, x, _: part(x), part, x, frames)
    assert not graph(part, x, frames).allclose(graph(part, x, frames))


@pytest.mark.slow
def test_without_a_compiler_there_is_one_warning(train_arguments, tmp_path):
    environment = {"CXX": "/nowhere/g++", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    result = run_process(*train_arguments("speed.compile=true"), **environment)
    assert result.returncode == 0, result.stderr
    [warning] = [line for line in result.stderr.splitlines() if "torch.compile" in line]
    assert "C++ compiler" in warning


COMPILED_SUM = """
import torch
from asrkit.training.speed.graphs import compiled
x = torch.randn(50, 24)
total = compiled(lambda part, x: part(x).sum(0))(torch.nn.Tanh(), x)
torch.testing.assert_close(total, x.tanh().sum(0))
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512")
def test_cpus_with_other_vector_widths_can_share_the_compilers_cache(compiler, tmp_path):
    for capability in ("avx2", "avx512"):
        variables = {"ATEN_CPU_CAPABILITY": capability, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        subprocess.run([sys.executable, "-c", COMPILED_SUM], env=os.environ | variables, check=True)


def test_the_ema_is_what_is_validated_and_saved(train, tmp_path):
    name, expected = "ctc.output.weight", None
    for step in range(4):
        average = last_model(train, tmp_path, "ema.decay=0.1", steps=[step])[name]
        trained = saved_state(tmp_path)["unaveraged"][name]
        expected = expected.lerp(trained, 0.9) if step else trained
        torch.testing.assert_close(average, expected)
        assert (
            load_bundle(tmp_path / f"top/step-{step:07}.safetensors")
            .model.state_dict()[name]
            .equal(average)
        )
    assert not average.equal(trained)


def test_consistency_is_each_views_divergence_from_the_other_held_still():
    logits = torch.randn(4, 5, 3, requires_grad=True)
    views = Padded(logits.log_softmax(2), torch.tensor([5, 2, 5, 2]))
    own, other = views.unbind()[1], views.unbind()[3]
    torch.testing.assert_close(
        loss := consistency_loss(views)[1], (other.exp() * (other - own)).sum()
    )
    [gradient] = torch.autograd.grad(loss, logits)
    assert gradient.abs().sum((1, 2)).gt(0).tolist() == [False, True, False, False]


def test_joined_utterances_are_as_long_as_planned_and_keep_both_texts(speech):
    dataset = SpeechDataset([open_corpus(str(speech))], sample_rate=16000)
    augmentation = Augmentation(seed=0, speeds=[0.9, 1.1], join_share=0.7)
    augmented = dataset.augmented(augmentation, 0, [np.arange(20)], longest=4.0)
    alone, joined = dataset.augmented(augmentation, 0)[range(30)], augmented[range(30)]
    assert joined.audio.lengths.numpy() / 16000 == pytest.approx(augmented.durations, abs=0.01)
    rows = [row for row in range(30) if joined.texts[row] != alone.texts[row]]
    assert len(rows) > 3 and max(rows) < 20 and augmented.durations[rows].max() <= 4  # noqa: PT018
    clips = alone.audio.unbind()
    for row in rows:
        assert any(
            joined.texts[row] == f"{alone.texts[row]} {alone.texts[other]}"
            and joined.audio.unbind()[row].equal(torch.cat([clips[row], clips[other]]))
            for other in range(20)
        )


def test_a_slow_loader_is_measured_and_named(train, monkeypatch, tmp_path, speech):
    monkeypatch.setattr("asrkit.training.reports.steps.SECONDS_TO_JUDGE", 0.5)
    (kaldi := tmp_path / "kaldi").mkdir()
    audio = open_corpus(str(speech))[0]
    for name, line in {
        "wav.scp": f"sleep 0.2{{n}}; cat {audio.source} |",
        "text": audio.text,
        "utt2dur": str(audio.duration),
    }.items():
        (kaldi / name).write_text("".join(f"u{n} {line.format(n=n)}\n" for n in range(6)))
    result = train(f"data.train={kaldi}", "data.allow_commands=true", "trainer.max_steps=3")
    assert "Training waits for data" in result.stderr
    assert float(metrics(tmp_path / "run")[-1]["train/data_wait_share"]) > 0.3


def test_recomputing_the_feed_forward_activations_changes_only_what_is_kept(monkeypatch):
    def run(threshold):
        monkeypatch.setattr("asrkit.nn.conformer.WORTH_RECOMPUTING", threshold)
        layer, kept = micro_model().train().encoder.blocks[0].first_feed_forward, []
        x = torch.randn(2, 50, layer.expand.in_features)
        with (
            torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x),
            FlopCounterMode(display=False) as counter,
        ):
            layer(x).square().sum().backward()
        return [x.grad for x in layer.parameters()], counter.get_total_flops(), len(kept)

    (*plain, more), (*recomputed, fewer) = run(10**9), run(0)
    torch.testing.assert_close(recomputed, plain, atol=0, rtol=0)
    assert fewer < more
