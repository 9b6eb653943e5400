"""Training with the OTC loss."""

import math

import pytest
import torch

from asrkit.checkpoint.load import load_bundle
from asrkit.losses.otc.graph import BYPASS, Graphs, StarWeights
from asrkit.losses.otc.weights import StarSchedule
from asrkit.text.sentencepiece import SentencePieceTokenizer
from benchmarks.flawed_text import write_spoilt
from tests.helpers import assert_refused, metrics

OTC = "heads=ctc", "loss.otc=true", "loss.ctc_backend=torch", "trainer.log_every_n_steps=1"


def logged(run, name):
    return [float(row[name]) for row in metrics(run) if row[name]]


def test_weights_decay_over_the_run_and_null_leaves_an_arc_out():
    schedule = StarSchedule(-8.0, None, bypass_decay=0.25)
    found = [schedule.star_weights(100, progress) for progress in (0, 0.5, 1)]
    assert found == [StarWeights(weight, -math.inf) for weight in (-8, -4, -2)]


@pytest.mark.parametrize("tokens", [2, 23, 200, 16_000])
@pytest.mark.parametrize("progress", [0, 1])
def test_no_default_rewards_a_star(tokens, progress):
    bypass, self_loop, per_token = StarSchedule().star_weights(tokens, progress)
    assert per_token < 0
    assert max(bypass + per_token, self_loop) - math.log(tokens) < 0


@pytest.mark.parametrize(("kind", "lengths"), [("char", [3, 5]), ("word", [1, 1])])
def test_a_bypass_costs_by_the_tokens_that_spell_its_word(kind, lengths):
    tokenizer = SentencePieceTokenizer.train(9 * ["one three"], kind=kind, size=64)
    stars = StarWeights(bypass=0.0, per_token=-1.0)
    graphs = Graphs.of([tokenizer.pronunciations("one three")], len(tokenizer), stars)
    assert (-graphs.weights[graphs.kinds == BYPASS]).tolist() == lengths


def test_with_both_arcs_off_a_run_is_that_of_ctc(train, tmp_path):
    off = "loss.bypass_weight=null", "loss.self_loop_weight=null"
    assert train(*OTC, *off).returncode == 0
    assert train("heads=ctc", OTC[-1], f"run_dir={tmp_path / 'ctc'}").returncode == 0
    ours, theirs = (logged(tmp_path / name, "train/loss") for name in ("run", "ctc"))
    assert len(ours) == 4
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert logged(tmp_path / "run", "train/bypassed_share") == [0] * 4


def test_the_share_is_of_the_words_whatever_the_views_and_ranks(
    on_ranks, train_arguments, tmp_path
):
    more = "loss.bypass_weight=300", "loss.consistency=0.2", "loss.intermediate_ctc=0.3"
    result = on_ranks(2, *train_arguments(*OTC, *more, "trainer.max_steps=2"))
    assert result.returncode == 0, result.stderr
    assert logged(tmp_path / "run", "train/bypassed_share") == pytest.approx([1, 1], abs=1e-3)


def test_a_resumed_run_ends_as_one_that_never_stopped(train, tmp_path):
    keys = *OTC, "loss.bypass_decay=0.1", "checkpoint.every_n_steps=2"
    assert train(*keys).returncode == 0
    run, whole = tmp_path / "run", load_bundle(tmp_path / "run/last.safetensors").model
    shares = logged(run, "train/bypassed_share")
    assert shares[-1] > shares[0]
    (run / "previous.ckpt").replace(run / "last.ckpt")
    assert "Resuming from step 2" in train(*keys).stderr
    resumed = load_bundle(run / "last.safetensors").model
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_the_defaults_learn_digits_of_which_half_are_flawed(cli, test_data, tmp_path):
    digits, run = test_data / "digits", tmp_path / "run"
    write_spoilt(digits / "train", 0, flawed := tmp_path / "flawed.jsonl")
    places = f"data.train={flawed}", f"data.val={digits / 'dev'}", f"run_dir={run}"
    result = cli("train", "experiment=digits", *OTC[:2], *places, "trainer.max_steps=500")
    assert result.returncode == 0, result.stderr
    assert logged(run, "val/wer")[-1] < 0.15  # it is about 0.08, and CTC's over 0.2
    assert 0.05 < logged(run, "train/bypassed_share")[-1] < 0.4


def test_a_hybrid_is_told_that_its_other_head_learns_the_flaws(train):
    result = train(*OTC[1:], "trainer.max_steps=1")
    assert (result.returncode, "train with heads=ctc" in result.stderr) == (0, True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["loss.bypass_weight=-3"], "no effect without loss.otc=true"),
        (["heads=transducer", "loss.otc=true"], "loss.otc"),
        (["loss.otc=true", "loss.bypass_decay=2"], "loss.bypass_decay"),
        (["loss.otc=true", "loss.bypass_weight=null", "loss.bypass_decay=0.3"], "no effect beside"),
        (["loss.otc=true", "loss.self_loop_weight=high"], "loss.self_loop_weight"),
        (["loss.otc=true", "loss.bypass_weight=inf"], "loss.bypass_weight"),
    ],
)
def test_keys_that_cannot_work_are_refused(train, keys, message):
    assert_refused(train(*keys), message)
