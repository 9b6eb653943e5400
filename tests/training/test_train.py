import json
import shutil

import numpy as np
import pytest
import soundfile
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import asrkit
from asrkit.checkpoint.load import load_bundle
from tests.helpers import (
    PLAIN,
    assert_refused,
    metrics,
    read_rows,
    run_process,
    saved_state,
    write_rows,
)


def test_a_run_folder_and_what_the_run_prints(train_arguments, speech, tmp_path):
    dev = speech.with_name("copy") / "dev.jsonl"
    other = shutil.copy(dev, dev.with_name("other.jsonl"))
    overrides = ["trainer.max_epochs=5", f"data.val=[{dev},{other}]", "data.max_duration=2"]
    result = run_process(*train_arguments(*overrides, "data.num_workers=1"), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert "warning" not in result.stderr.lower()
    run, rows = tmp_path / "run", metrics(tmp_path / "run")
    assert {path.name for path in tmp_path.iterdir()} == {"run"}
    assert {path.name for path in run.glob("[!.]*")} == {
        *("config.yaml", "train.log", "metrics.csv", "tensorboard", "top"),
        *("last.ckpt", "previous.ckpt", "best.safetensors", "last.safetensors", "given.json"),
    }
    assert len(list((run / "top").iterdir())) == 3
    assert (run / "best.safetensors").read_bytes() in [
        p.read_bytes() for p in (run / "top").iterdir()
    ]
    assert bytes(tmp_path.parent) not in (run / "best.safetensors").read_bytes()
    assert yaml.safe_load((run / "config.yaml").read_text())["data"]["max_duration"] == 2

    dropped = sum(row["duration"] > 2 for row in read_rows(speech))
    for text in (result.stderr, (run / "train.log").read_text()):
        assert f"dropped: {dropped} over 2 s" in text
        assert f"Steps      {rows[-1]['step']}, " in text  # the announced length is the true one
        assert all(
            word in text for word in ("parameters", "back end torch", "warm-up", "reference")
        )
    steps = [int(row["step"]) for row in rows]
    assert steps == sorted(set(steps))
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    for column in ("val/dev/transducer_wer", "val/other/ctc_cer"):
        logged = [float(row[column]) for row in rows if row[column]]
        assert len(logged) == 5
        assert [event.value for event in board.Scalars(column)] == pytest.approx(logged)


@pytest.mark.parametrize(
    "overrides",
    [
        ["heads=ctc", "optim=novograd", "schedule=noam", "tokenizer.kind=char"],
        ["heads=transducer", "schedule=wsd", "tokenizer.kind=unigram", "tokenizer.size=5000"],
        ["heads=tdt", "trainer.precision=bf16-mixed"],
        ["heads=tdt_ctc"],
        ["encoder=conformer", "trainer.accumulate_grad_batches=2", "model.augment=null"],
        ["trainer.precision=bf16-mixed", "loss.fastemit=0.01", "loss.clamp=1"],
        ["trainer.precision=16-mixed", "trainer.num_sanity_val_steps=1"],
    ],
    ids=" ".join,
)
def test_the_loss_falls_and_the_peak_is_optim_lr(train, tmp_path, overrides):
    shared = [
        "trainer.max_steps=24",
        "trainer.log_every_n_steps=1",
        "trainer.val_check_interval=99",
    ]
    result = train(*overrides, *shared, PLAIN, "optim.lr=0.02", "data.batch_duration=8")
    assert result.returncode == 0, result.stderr
    rows = metrics(tmp_path / "run")
    losses = [float(row["train/loss"]) for row in rows]
    assert len(rows) == 24
    assert np.mean(losses[-5:]) < 0.95 * np.mean(losses[:5])
    assert max(float(row["lr"]) for row in rows) == 0.02
    alone = {"heads=ctc": ["ctc"], "heads=transducer": ["transducer"], "heads=tdt": ["transducer"]}
    assert load_bundle(tmp_path / "run").model.heads == alone.get(
        overrides[0], ["transducer", "ctc"]
    )


def test_sigma_changes_a_tdt_and_omega_leaves_its_durations_untrained(train, tmp_path):
    def duration_biases(name, *overrides):
        train("heads=tdt_ctc", f"run_dir={tmp_path / name}", *overrides)
        return load_bundle(tmp_path / name).model.transducer.joint.output.bias[-5:]

    untrained, trained = duration_biases("a", "trainer.max_steps=0"), duration_biases("b")
    assert not trained.equal(untrained)
    assert not duration_biases("c", "loss.sigma=1").equal(trained)
    assert duration_biases("d", "loss.omega=1").equal(untrained)


def test_an_override_changes_the_weights(train, tmp_path):
    def weights(name, *overrides):
        train(PLAIN, "trainer.max_steps=2", f"run_dir={tmp_path / name}", *overrides)
        return load_bundle(tmp_path / name).model.ctc.output.weight

    baseline = weights("baseline")
    assert weights("again").equal(baseline)
    for number, override in enumerate(
        [
            "seed=1",
            "trainer.gradient_clip_val=1e-9",
            "trainer.gradient_clip_algorithm=value",
            "trainer.precision=bf16",
            "model.transducer.joint.dropout=0",
            "model.augment.time_masks=0",
            "optim.weight_decay=0.5",
            "data.augment.speeds=[0.9,1.1]",
            "loss.ctc_weight=0.9",
        ]
    ):
        assert not weights(f"{number}", override).equal(baseline), override


def test_a_run_of_no_steps_still_gives_a_model(train, speech, tmp_path):
    assert train("trainer.max_steps=0").returncode == 0
    for name in ("last.safetensors", "best.safetensors", "last.ckpt"):
        assert len(asrkit.load(tmp_path / "run" / name).transcribe([speech])) == 30


def test_a_run_with_no_validation_stands_for_its_last_model(train, cli, speech, tmp_path):
    assert train("trainer.limit_val_batches=0").returncode == 0
    assert not (tmp_path / "run" / "best.safetensors").exists()
    assert cli("evaluate", tmp_path / "run", speech).returncode == 0


def test_odd_rows_are_named_and_counted_and_training_goes_on(train, speech, tmp_path):
    rows = read_rows(speech)
    rows[3]["text"] = " ".join(row["text"] for row in rows)
    rows[4]["text"] = ""
    (tmp_path / "broken.wav").write_text("not audio")
    rows[5].update(audio_filepath="broken.wav", duration=11.0)  # long enough to be a whole batch
    for samples in (0, 16, 640):
        soundfile.write(tmp_path / f"{samples}.wav", np.full(samples, 0.1), 16000)
        rows.append({"audio_filepath": f"{samples}.wav", "text": "on"})
    manifest = write_rows(tmp_path / "odd.jsonl", rows)
    result = train(
        f"data.train={manifest}",
        f"data.val={manifest}",
        "trainer.max_epochs=2",
        "tokenizer.size=99",
        "trainer.log_every_n_steps=1",
    )
    assert result.returncode == 0, result.stderr
    for phrase in (
        "3 under 0.1 s (data.min_duration), 1 with no text",
        "odd.jsonl:4 has more tokens than its audio has frames",
        "left out of the CTC loss: 1 of 29",
        f"Skipped {manifest}:6",
        f"Not scored: {manifest}:6",
    ):
        assert result.stderr.count(phrase) == 1, result.stderr
    # A loss that is not finite never reaches metrics.csv, so look for the skipped step.
    assert "not finite" not in result.stderr
    logged = metrics(tmp_path / "run")
    steps = saved_state(tmp_path / "run")["step"]
    assert sum(bool(row["train/grad_norm"]) for row in logged) == steps - 2  # but the broken file's
    assert all(0 < float(row["val/loss"]) < 99 for row in logged if row["val/wer"])


def test_a_run_that_stays_blank_says_so_once(train):
    result = train("trainer.max_steps=60", "optim.lr=1e-9")
    assert result.stderr.count("still all blank") == 1
    assert "Then try tokenizer.kind=char" in result.stderr


def test_a_run_that_diverges_stops_and_keeps_its_checkpoint(train, tmp_path):
    assert_refused(train("optim.lr=1e30", "checkpoint.every_n_steps=1"), "diverged", "optim.lr")
    weights = load_bundle(tmp_path / "run" / "last.ckpt").model.state_dict()
    assert all(tensor.isfinite().all() for tensor in weights.values())


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_validation_and_evaluate_agree(train, cli, speech, tmp_path, precision):
    train(
        PLAIN,
        "trainer.max_steps=40",
        "optim.lr=0.03",
        "loss.fastemit=20",  # so that it says something this early
        "trainer.val_check_interval=40",
        f"trainer.precision={precision}",
    )
    last = metrics(tmp_path / "run")[-1]
    for head in ("transducer", "ctc"):
        output = cli("evaluate", tmp_path / "run", speech, "--json", f"decoding.head={head}").stdout
        for rate in ("wer", "cer"):
            assert json.loads(output)[rate] == pytest.approx(float(last[f"val/dev/{head}_{rate}"]))
    assert float(last["val/dev/transducer_cer"]) != 1  # or agreeing would mean nothing
