"""W&B offline and MLflow on a local store, as their own files record a run."""

import json
import os
from collections import defaultdict

import pytest
from pytorch_lightning.loggers import MLFlowLogger, WandbLogger

import asrkit
from asrkit.training.loggers.wandb_file import last_steps_in, records_in
from tests.helpers import assert_refused, metrics, run_process
from tests.processes import Launched, run_forked
from tests.training.test_callbacks import Seen

TIMED = "train/audio_seconds_per_second", "train/data_wait_share", "train/memory_gb"


def in_wandb(folder):
    """The ids of the runs, and each metric's steps and values."""
    ids, found = set(), defaultdict(list)
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        for record in records_in(path):
            ids |= {record.run.run_id} - {""}
            row = {x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item}
            for name, value in row.items():
                found[name].append((row.get("trainer/global_step"), value))
    return ids, found


def in_mlflow(folder):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder / 'mlflow.db'}")
    runs = client.search_runs([client.get_experiment_by_name("asrkit").experiment_id])
    [run] = runs
    history = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return run, {name: sorted((x.step, x.value) for x in xs) for name, xs in history.items()}


def assert_holds_the_csv(found, folder):
    rows = metrics(folder)
    for name in rows[0].keys() - {"step"}:
        expected = [(int(row["step"]), float(row[name])) for row in rows if row[name]]
        assert [step for step, _ in found.get(name, [])] == [step for step, _ in expected], name
        if name not in TIMED:
            assert dict(found.get(name, [])) == pytest.approx(dict(expected), rel=1e-6), name


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_holds_every_metric_once_across_a_kill(keys, tmp_path, ranks):
    folder = tmp_path / "run"
    overrides = "trainer.max_steps=8", "trainer.log_every_n_steps=1", "data.batch_duration=4"
    overrides += "trainer.val_check_interval=3", "trainer.limit_val_batches=2", "logger=mlflow"
    overrides = keys(*overrides)

    def run(die_at):
        def work():
            logger = WandbLogger(project="tests", save_dir=tmp_path, offline=True)
            asrkit.train(overrides, callbacks=[Seen(die_at)], loggers=[logger])

        with Launched(work, tmp_path / "output", ranks) as job:
            assert (0 not in job.codes()) == bool(die_at), job.output

    run(die_at=5)
    # As if the kill had come between sending a step and noting that.
    stored = json.loads((folder / "loggers.json").read_text())
    stored["mlflow"]["steps"] = dict.fromkeys(stored["mlflow"]["steps"], 3)
    (folder / "loggers.json").write_text(json.dumps(stored))
    run(die_at=None)
    ids, found = in_wandb(tmp_path)
    assert_holds_the_csv(found, folder)
    assert "val/dev/transcripts" in found
    tracked, found = in_mlflow(folder)
    assert_holds_the_csv(found, folder)
    stored = json.loads((folder / "loggers.json").read_text())
    assert (ids, tracked.info.run_id) == ({stored["wandb"]["id"]}, stored["mlflow"]["id"])
    assert (tracked.info.status, tracked.data.params["optim/lr"]) == ("FINISHED", "0.006")
    assert len([*folder.glob("mlartifacts/*/artifacts/val/dev/transcripts/*.txt")]) == 3


@pytest.mark.slow
def test_a_prefix_does_not_make_a_killed_run_repeat_its_metrics(keys, tmp_path):
    overrides = "trainer.max_steps=60", "trainer.log_every_n_steps=1", "data.batch_duration=2"
    overrides = keys(*overrides, "checkpoint.every_n_steps=25", "logger=mlflow", "+logger.prefix=a")

    def work(die_at):
        logger = WandbLogger(save_dir=tmp_path, offline=True, prefix="a")
        asrkit.train(overrides, callbacks=[Seen(die_at)], loggers=[logger])

    assert run_forked(lambda: work(55)).returncode != 0
    assert in_wandb(tmp_path)[1]["a-train/loss"], "the kill should leave whole blocks of the file"
    assert run_forked(lambda: work(None)).returncode == 0
    for _, found in (in_wandb(tmp_path), in_mlflow(tmp_path / "run")):
        assert [step for step, _ in found["a-train/loss"]] == [*range(1, 61)]


def test_what_a_kill_leaves_of_a_long_wandb_file_is_read(tmp_path):
    def work():
        import wandb

        with wandb.init(dir=tmp_path, mode="offline") as run:
            for step in range(2000):
                run.log({"train/loss": 1.0, "trainer/global_step": step})

    assert run_forked(work).returncode == 0
    [path] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert [step for step, _ in in_wandb(tmp_path)[1]["train/loss"]] == [*range(2000)]
    whole, found = path.read_bytes(), []
    for size in (2 * 32768, 2 * 32768 + 500, len(whole)):
        path.write_bytes(whole[:size])
        found.append(last_steps_in(path)["train/loss"])
    assert 0 < found[0] < found[1] < found[2] == 1999


@pytest.mark.slow
def test_a_longer_run_from_the_command_line_is_the_same_wandb_run(train_arguments, tmp_path):
    for keys in (["trainer.max_steps=2"], ["trainer.max_steps=4", "logger.project=other"]):
        result = run_process(*train_arguments("logger=wandb", "trainer.devices=2", *keys))
        assert (result.returncode, result.stdout) == (0, ""), result.stderr
    ids, found = in_wandb(tmp_path / "run")
    assert len(ids) == 1
    assert_holds_the_csv(found, tmp_path / "run")


@pytest.mark.slow
def test_the_same_logger_objects_serve_two_runs_in_a_notebook(keys, tmp_path):
    def work():
        uri = f"sqlite:///{tmp_path / 'mlflow.db'}"
        loggers = [
            WandbLogger(save_dir=tmp_path, offline=True),
            MLFlowLogger("asrkit", tracking_uri=uri, artifact_location=str(tmp_path)),
        ]
        environment = dict(os.environ)
        for name, devices in (("a", 1), ("b", 1), ("c", 2)):
            overrides = f"run_dir={tmp_path / name}", f"trainer.devices={devices}"
            asrkit.train(keys(*overrides, "trainer.max_steps=1"), loggers=loggers)
        assert dict(os.environ) == environment

    result = run_forked(work)
    assert result.returncode == 0, result.stderr
    stored = [json.loads((tmp_path / name / "loggers.json").read_text()) for name in "abc"]
    assert len({runs["mlflow"]["id"] for runs in stored}) == 3
    assert {runs["wandb"]["id"] for runs in stored} == in_wandb(tmp_path)[0]
    assert len(in_wandb(tmp_path)[0]) == 3


def test_a_tracker_that_cannot_start_is_one_message(train, tmp_path, monkeypatch):
    result = train("logger=mlflow", "logger.tracking_uri=nothing://here")
    assert_refused(result, "mlflow", "nothing://here")
    monkeypatch.setattr("pytorch_lightning.loggers.wandb._WANDB_AVAILABLE", False)
    assert_refused(train("logger=wandb"), "pip install 'asrkit[wandb]'")
    assert train().returncode == 0
