"""Training and decoding on several ranks, when nothing stops them."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch

from asrkit.checkpoint.load import load_bundle
from asrkit.data.index import open_corpus
from tests.helpers import PLAIN, assert_refused, metrics, read_rows, saved_state, write_rows

FRAGILE = "model.features._target_=tests.distributed.parts.FragileFeatures"
NOTHING_RANDOM = [
    PLAIN,
    "model.augment=null",
    "model.features.dither=0",
    "model.encoder.convolution_norm=layer",
    "model.encoder.dropout=0",
    "model.encoder.attention_dropout=0",
    "model.transducer.predictor.dropout=0",
    "model.transducer.joint.dropout=0",
]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_uneven_data_a_lost_batch_and_a_tiny_validation_set(
    on_ranks, train_arguments, speech, tmp_path, ranks
):
    rows = read_rows(speech)
    (tmp_path / "broken.wav").write_text("not audio")
    rows[5].update(audio_filepath="broken.wav", duration=11.0)  # long enough to be a whole batch
    data = write_rows(tmp_path / "odd.jsonl", rows), write_rows(tmp_path / "one.jsonl", rows[:1])
    keys = ["trainer.max_epochs=2", "data.num_workers=1", "monitor.train_wer_every_n_steps=1"]
    arguments = train_arguments(f"data.train={data[0]}", f"data.val={data[1]}", *keys)
    result = on_ranks(ranks, *arguments)
    assert result.returncode == 0, result.stderr
    for once in (f"Skipped {data[0]}:6", "Steps   ", "Ended at"):
        assert result.stderr.count(once) == 1, result.stderr
    assert "Warning" not in result.stderr
    logged = metrics(tmp_path / "run")
    assert f"Steps      {logged[-1]['step']}, " in result.stderr
    assert sum(bool(row["val/one/ctc_wer"]) for row in logged) == 2
    assert any(row["train/wer"] for row in logged)


def test_ranks_divide_the_cores(on_ranks, train_arguments, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    result = on_ranks(
        2, *train_arguments("model.ctc._target_=tests.distributed.parts.TellsThreads")
    )
    (announced,) = re.findall(r"\(threads: (\d+)\)", result.stderr)
    assert set(re.findall(r"\(threads: (\d+)\)", result.stdout)) == {announced}


def test_several_ranks_equal_one_on_the_joined_batch(on_ranks, train_arguments, speech, tmp_path):
    rows = [{**row, "offset": 0, "duration": 1.0} for row in read_rows(speech)[:8]]
    data = write_rows(tmp_path / "eight.jsonl", rows)
    # A large eps keeps Adam from hiding a wrong scale of the gradient.
    keys = [*NOTHING_RANDOM, f"data.train={data}", "trainer.max_epochs=3", "optim=adamw"]
    keys += [
        "optim.eps=1",
        "optim.lr=0.5",
        "trainer.gradient_clip_val=null",
        "data.batch_tokens=9999",
    ]

    def weights(ranks, seconds, *more):
        folder = tmp_path / f"{ranks}-{seconds}"
        own = f"run_dir={folder}", f"data.batch_duration={seconds}", *more
        assert on_ranks(ranks, *train_arguments(*keys, *own)).returncode == 0
        model = load_bundle(folder / "last.safetensors").model
        return torch.cat([x.flatten() for x in model.parameters()])

    start, one = weights(1, 9, "trainer.max_steps=0"), weights(1, 8)
    for ranks, seconds in ((2, 5), (3, 3), (3, 6)):  # the last leaves one rank with no batch
        assert (weights(ranks, seconds) - one).norm() < 1e-4 * (one - start).norm()


def test_results_are_the_same_at_every_world_size(on_ranks, test_data, tmp_path):
    rows = [
        {"audio_filepath": u.audio, "offset": u.offset, "duration": u.duration, "text": u.text}
        for u in [*open_corpus(test_data / "digits/dev")][::3]
    ]
    model = test_data / "nemo/conformer_transducer.nemo"
    (tmp_path / "broken.wav").write_text("not audio")
    rows[7].update(audio_filepath="broken.wav")
    data = write_rows(tmp_path / "all.jsonl", rows), write_rows(tmp_path / "one.jsonl", rows[:1])
    seen = []
    for ranks in (1, 2, 3):
        shared = model, *data, "data.batch_duration=10", "trainer.accelerator=cpu"
        scored, written = (
            on_ranks(ranks, *c, *shared) for c in (["evaluate", "--json"], ["transcribe"])
        )
        for result in (scored, written):
            assert (result.returncode, result.stderr.count("error: ")) == (1, 1), result.stderr
        counts = [json.loads(line) | {"rtfx": 0} for line in scored.stdout.splitlines()]
        seen.append((counts, written.stdout.split("\n")))
    assert seen[0] == seen[1] == seen[2]
    counts, lines = seen[0]
    assert [count["utterances"] for count in counts] == [len(rows) - 1, 1]
    assert 0 < counts[0]["wer"] < 0.8
    assert (lines[7], len(lines)) == ("", len(rows) + 2)


def test_validation_on_ranks_scores_the_model_that_is_saved(
    on_ranks, train_arguments, speech, tmp_path
):
    keys = (
        "trainer.max_steps=30",
        "optim.lr=0.03",
        "loss.fastemit=20",
        "trainer.val_check_interval=30",
    )
    assert on_ranks(3, *train_arguments(*keys)).returncode == 0
    arguments = "evaluate", tmp_path / "run", speech, "--json", "trainer.accelerator=cpu"
    alone = json.loads(on_ranks(1, *arguments, "decoding.head=transducer").stdout)["cer"]
    assert float(metrics(tmp_path / "run")[-1]["val/dev/transducer_cer"]) == pytest.approx(alone)
    assert alone != 1  # or agreeing would mean nothing


@pytest.fixture
def too_loud(speech, tmp_path):
    """Line 4 can be read, and `FRAGILE` features overflow on it."""
    rows = read_rows(speech)
    samples, rate = soundfile.read(rows[3]["audio_filepath"])
    soundfile.write(tmp_path / "loud.wav", np.float32(samples * 20), rate, subtype="FLOAT")
    rows[3]["audio_filepath"] = "loud.wav"
    return write_rows(tmp_path / "loud.jsonl", rows)


@pytest.mark.parametrize(
    ("ranks", "key"),
    [
        (1, "optim=adamw"),
        (2, "trainer.accumulate_grad_batches=2"),
        (2, "optim=novograd"),
        (2, "trainer.precision=16-mixed"),
    ],
)
def test_a_step_that_is_not_finite_is_skipped_and_named(
    on_ranks, train_arguments, too_loud, tmp_path, ranks, key
):
    keys = FRAGILE, f"data.train={too_loud}", "trainer.max_epochs=3", "data.batch_duration=6", key
    result = on_ranks(ranks, *train_arguments(*keys, "trainer.log_every_n_steps=1"))
    assert result.returncode == 0, result.stderr
    skips = [line for line in result.stderr.splitlines() if "is skipped" in line]
    assert len(skips) == 3
    assert all(f"{too_loud}:4" in line and line.count(too_loud.name) < 6 for line in skips)
    state = saved_state(tmp_path / "run")
    moments = [x for own in state["optimizer"]["state"].values() for x in own.values()]
    weights = (
        load_bundle(tmp_path / "run/last.safetensors", trust_code=True).model.state_dict().values()
    )
    assert all(tensor.isfinite().all() for tensor in (*moments, *weights))
    # The log leaves out a loss that is not finite, so it is a gap that would show one.
    logged = {int(r["step"]): r["train/loss"] for r in metrics(tmp_path / "run") if r["train/loss"]}
    skipped = {int(re.search(r"Step (\d+)", line)[1]) for line in skips}
    assert logged.keys() | skipped == set(range(1, state["step"] + 1))
    assert all(0 < float(loss) < np.inf for loss in logged.values())
    if key == "optim=adamw":
        assert state["optimizer"]["state"][0]["step"] == state["step"] - 3


def test_too_many_in_a_row_stop_the_run(on_ranks, train_arguments, too_loud):
    keys = FRAGILE, f"data.train={too_loud}", "data.batch_duration=99", "monitor.max_bad_steps=2"
    assert_refused(on_ranks(2, *train_arguments(*keys)), "3 steps in a row", "max_bad_steps=2")


def test_a_scalers_ordinary_overflows_do_not_count(train, tmp_path):
    keys = "trainer.precision=16-mixed", "monitor.max_bad_steps=0"
    train(*keys, "trainer.max_steps=0")
    saved = torch.load(tmp_path / "run/last.ckpt")
    saved["training"]["precision"]["scale"] = 2.0**40
    torch.save(saved, tmp_path / "run/last.ckpt")
    result = train(*keys)
    assert (result.returncode, "skipped" in result.stderr) == (0, False)
    assert saved_state(tmp_path / "run")["precision"]["scale"] == 2.0**36


def test_frozen_and_unused_parameters_need_no_flag(on_ranks, train_arguments):
    result = on_ranks(
        2,
        *train_arguments(
            "model.ctc._target_=tests.distributed.parts.IdleHead", "data.batch_duration=99"
        ),
    )
    assert result.returncode == 0, result.stderr


def test_an_error_is_shown_once(on_ranks, train_arguments, tmp_path):
    assert_refused(on_ranks(3, *train_arguments("data.val=absent.jsonl")), "absent.jsonl")
    assert_refused(on_ranks(2, *train_arguments("optim.lr=-1")), "optim.lr")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_torchrun_needs_no_flag_and_runs_a_sweep(train_arguments, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, "-m", "asrkit", *train_arguments("seed=1,2", "--multirun")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Ranks      2 on 1 node, started by torchrun") == 2
    assert len(list(tmp_path.glob("run/*/last.safetensors"))) == 2
