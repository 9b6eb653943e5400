"""The options that make a step faster or a model better."""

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
from asrkit.training.speed import speed_up
from asrkit.types import Padded
from tests.helpers import assert_refused, metrics, micro_model, run_process, saved_state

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
        result = train(*OPEN_ENDED, *keys, f"run_dir={folder}", f"trainer.max_steps={count}")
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
        speed_up(model.encoder, SpeedConfig(compile=False, activation_checkpointing=recompute))
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.nbytes), lambda x: x
        ):
            model(Padded.stack([torch.randn(32000)] * 4))
        return sum(sizes)

    assert kept_bytes(True) < kept_bytes(False) / 4


@pytest.mark.slow
def test_compiled_blocks_share_a_graph_and_compute_the_same(compiler):
    keys = "model.encoder.layers=3", "model.encoder.dropout=0", "model.encoder.attention_dropout=0"
    plain, compiled = (micro_model(*keys).encoder.train() for _ in range(2))
    speed_up(compiled, SpeedConfig(compile=True, activation_checkpointing=True))
    torch.compiler.reset()
    (counters := torch._dynamo.utils.counters).clear()
    for lengths in ((90, 70, 33), (200, 199), (55, 50, 45, 40, 9)):
        features = Padded.stack([torch.randn(length, 16) for length in lengths])
        for encoder in (plain, compiled):
            encoder(features).values.sin().sum().backward()
        actual, expected = ([x.grad.flatten() for x in e.parameters()] for e in (compiled, plain))
        assert (torch.cat(actual) - torch.cat(expected)).norm() < 1e-4 * torch.cat(expected).norm()
    torch.testing.assert_close(compiled.state_dict(), plain.state_dict())
    assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (1, {})


@pytest.mark.slow
def test_compiling_without_a_compiler_is_one_message(train_arguments, tmp_path):
    environment = {"CXX": "/nowhere/g++", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    result = run_process(*train_arguments("speed.compile=true"), **environment)
    assert_refused(result, "needs a C++ compiler")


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
