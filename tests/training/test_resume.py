import shutil
import subprocess

import pytest

from tests.helpers import (
    assert_refused,
    command,
    metrics,
    read_rows,
    saved_state,
    snapshot,
    write_rows,
)
from tests.processes import Launched


def test_sigterm_waits_for_a_whole_step_and_ends_a_sweep(train_arguments, tmp_path):
    keys = ["trainer.max_steps=9999", "trainer.accumulate_grad_batches=99", "seed=1,2", "-m"]
    process = subprocess.Popen(command(*train_arguments(*keys)), stderr=subprocess.PIPE, text=True)
    next(line for line in process.stderr if "audio s/s" in line)
    process.terminate()
    process.communicate(timeout=60)
    [job] = (tmp_path / "run").glob("*/last.ckpt")
    assert (process.returncode, saved_state(job.parent)["step"] >= 1) == (75, True)


def test_two_live_runs_cannot_share_a_folder(train, train_arguments, tmp_path):
    with Launched(train_arguments("trainer.max_steps=9999"), tmp_path / "output") as job:
        job.wait_until((tmp_path / "run/last.ckpt").exists)
        assert_refused(train("trainer.max_steps=9999"), "another process")


def test_a_longer_run_with_other_batches_finishes_the_epoch_and_says_what_changed(train, tmp_path):
    train("trainer.max_steps=2")
    left = set(saved_state(tmp_path / "run")["data"]["pending_rows"].tolist())
    result = train("trainer.max_steps=3", "data.batch_duration=6")
    assert "Resuming from step 2." in result.stderr
    assert "data.batch_duration was 12, is now 6; " in result.stderr
    assert "trainer.max_steps was 2, is now 3" in result.stderr
    state = saved_state(tmp_path / "run")
    assert state["step"] == 3
    assert set() < set(state["data"]["pending_rows"].tolist()) < left


@pytest.mark.parametrize("steps", [4, 2])
def test_a_finished_run_stays_as_it_is_even_if_moved(train, tmp_path, steps):
    train()
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    kept = {name: (moved / name).read_bytes() for name in ("last.safetensors", "metrics.csv")}
    assert train(f"run_dir={moved}", f"trainer.max_steps={steps}").returncode == 0
    assert kept == {name: (moved / name).read_bytes() for name in kept}


def test_a_different_run_is_refused_by_name_and_changes_nothing(train, speech, tmp_path):
    manifest = shutil.copy(speech, tmp_path / "train.jsonl")
    same = f"data.train={manifest}"
    train(same)
    before = snapshot(tmp_path / "run")
    assert_refused(train(same, "optim.lr=0.5"), "different run", "optim.lr was 0.006, is now 0.5")
    assert_refused(train(), "data.train")
    assert_refused(train(same, "heads=ctc"), "model.transducer")
    write_rows(manifest, read_rows(speech)[1:])
    assert_refused(train(same), "rows of data.train have changed")
    assert snapshot(tmp_path / "run") == before
    accepted = train(same, "checkpoint.accept_changed_data=true", "trainer.max_steps=5")
    assert "epoch starts again" in accepted.stderr
    assert saved_state(tmp_path / "run")["step"] == 5


def test_models_are_kept_when_their_run_cannot_resume(train, tmp_path):
    train()
    for lost, remedy in (("last.ckpt", "previous.ckpt"), ("previous.ckpt", "another run_dir")):
        (tmp_path / "run" / lost).unlink()
        before = snapshot(tmp_path / "run")
        assert_refused(train(), "would be overwritten", "last.ckpt", remedy)
        assert snapshot(tmp_path / "run") == before


def test_other_files_in_the_folder_are_left_alone(train, tmp_path):
    (tmp_path / "run").mkdir()
    (other := tmp_path / "run" / "config.yaml").write_text("some: thing")
    assert_refused(train(), "not the config of an asrkit run")
    other = other.rename(other.with_name("slurm-1.out"))
    assert train().returncode == 0
    assert other.read_text() == "some: thing"


def test_a_fraction_of_an_epoch_is_of_the_whole_epoch_after_a_resume(train, tmp_path):
    keys = "data.batch_duration=4", "trainer.val_check_interval=0.5"
    train(*keys, "trainer.max_steps=11")
    train(*keys, "trainer.max_epochs=1")
    validated = [int(row["step"]) for row in metrics(tmp_path / "run") if row["val/dev/ctc_wer"]]
    half = validated[-1] // 2
    assert set(validated) == {half, 11, 2 * half, validated[-1]}


def test_max_time_waits_for_a_whole_step(train, tmp_path):
    keys = "trainer.max_steps=9999", "trainer.accumulate_grad_batches=99", "data.batch_duration=2"
    train(*keys, "trainer.max_time=00:00:00:02")
    assert len(saved_state(tmp_path / "run")["data"]["pending_rows"]) == 0
