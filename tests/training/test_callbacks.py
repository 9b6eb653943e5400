"""Lightning's own callbacks, loggers and debugging keys, in a run."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import (
    DeviceStatsMonitor,
    EarlyStopping,
    LearningRateMonitor,
    ModelCheckpoint,
)
from pytorch_lightning.loggers import CSVLogger, Logger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.utils import prune

import asrkit
from asrkit.checkpoint.load import load_bundle
from asrkit.training import lightning_compat
from tests.helpers import assert_refused, metrics, saved_state, snapshot
from tests.processes import Launched

EVERY_STEP = "trainer.log_every_n_steps=1"
# So slow that the WER never falls.
STALLED = "optim.lr=1e-9", "trainer.max_steps=99"


class Notes(Logger):
    """Each rank appends what it gets to a file of its own."""

    name, version = "notes", 0

    def __init__(self, folder):
        super().__init__()
        self.path = folder / f"notes-{os.environ.get('RANK', 0)}"

    def log_metrics(self, metrics, step=None):
        with self.path.open("a") as file:
            print(json.dumps({"step": step, **metrics}), file=file)

    def log_hyperparams(self, params):
        assert params["optim"]["lr"]


class Seen(Callback):
    """It keeps the ids of all the batches, logs their number, and may kill its process."""

    def __init__(self, die_at=None):
        self.ids, self.die_at = [], die_at

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.ids.append(batch.ids)

    def on_train_batch_end(self, trainer, module, *_):
        module.log("seen", float(len(self.ids)))
        if trainer.global_step == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def state_dict(self):
        return {"ids": self.ids}

    def load_state_dict(self, state):
        self.ids = state["ids"]


@pytest.mark.parametrize(
    ("ranks", "cadence"),
    [
        (1, ["trainer.val_check_interval=3", "trainer.accumulate_grad_batches=2"]),
        (2, ["trainer.limit_train_batches=2"]),
    ],
)
def test_early_stopping_ends_every_rank_and_leaves_a_whole_folder(keys, tmp_path, ranks, cadence):
    overrides, folder = keys(*STALLED, EVERY_STEP, *cadence), tmp_path / "run"

    def work():
        stopper = EarlyStopping("val/wer", patience=2, min_delta=0.5)
        run = asrkit.train(overrides, callbacks=[stopper], loggers=[Notes(tmp_path)])
        print(f"Ended with {run.step} steps and {stopper.wait_count >= 2}.", flush=True)

    with Launched(work, tmp_path / "output", ranks) as job:
        assert job.codes() == [0] * ranks, job.output
    step = saved_state(folder)["step"]
    assert step == {1: 5, 2: 6}[ranks]
    assert job.output.count(f"Ended with {step} steps and True.") == ranks
    assert load_bundle(folder / "last.safetensors").step == step
    assert metrics(folder)[-1]["val/wer"]
    assert (folder / "best.safetensors").exists()
    assert len({(tmp_path / f"notes-{rank}").read_text() for rank in range(ranks)}) == 1

    def again(*more):
        stopper = EarlyStopping("val/wer", patience=2, min_delta=0.5)
        return asrkit.train([*overrides, *more], callbacks=[stopper])

    if ranks == 1:
        models = {path: x for path, x in snapshot(folder).items() if path.suffix == ".safetensors"}
        assert again().step == step
        assert models.items() <= snapshot(folder).items()
        assert step < again("trainer.max_steps=98").step <= step + 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_callbacks_state_survives_a_kill(keys, tmp_path, ranks):
    def run(name, die_at=None):
        overrides = "trainer.max_steps=7", "checkpoint.every_n_steps=3", "data.batch_duration=4"
        overrides = keys(*overrides, EVERY_STEP, f"run_dir={tmp_path / name}")
        work = lambda: asrkit.train(overrides, callbacks=[Seen(die_at)])  # noqa: E731
        with Launched(work, tmp_path / "output", ranks) as job:
            assert (0 not in job.codes()) == bool(die_at), job.output
        return saved_state(tmp_path / name)["callbacks"]["Seen"]["ids"]

    whole = run("whole")
    assert run("killed", die_at=5) == whole[:3]
    assert run("killed") == whole
    logged = [(row["step"], row["seen"]) for row in metrics(tmp_path / "killed")]
    assert logged == [(f"{step}", f"{step}") for step in range(1, 8)]


def test_lightnings_callbacks_find_the_metrics_and_tensorboard_gets_text(keys, tmp_path):
    seen = []

    class Reader(Callback):
        def on_validation_end(self, trainer, module):
            seen.append({name: float(x) for name, x in trainer.callback_metrics.items()})
            assert metrics(Path(table.log_dir))[-1]["val/wer"]  # or a kill would lose it

    best, table = ModelCheckpoint(monitor="val/loss", filename="best"), CSVLogger(tmp_path)
    overrides = keys(EVERY_STEP, "trainer.val_check_interval=2")
    callbacks = [Reader(), best, LearningRateMonitor("step"), DeviceStatsMonitor()]
    run = asrkit.train(overrides, callbacks=callbacks, loggers=[table])
    assert seen[-1] == pytest.approx({k: x for k, x in run.metrics.items() if "Device" not in k})
    assert float(best.best_model_score) == pytest.approx(min(x["val/loss"] for x in seen))
    assert Path(best.best_model_path).exists()
    steps = [int(row["step"]) for row in metrics(run.run_dir)]
    assert steps == sorted(set(steps))
    board = EventAccumulator(str(run.run_dir / "tensorboard")).Reload()
    assert b"reference" in board.Tensors("val/dev/transcripts")[0].tensor_proto.string_val[0]
    assert b"optim.lr" in b"".join(board.PluginTagToContent("hparams").values())


def test_a_state_that_could_not_be_read_back_is_refused_at_once(keys, tmp_path):
    class WithNumpy(Callback):
        def state_dict(self):
            return {"best": np.float64(1)}

    with pytest.raises(asrkit.UserError, match=r"WithNumpy cannot go into last\.ckpt"):
        asrkit.train(keys(), callbacks=[WithNumpy()])
    assert not metrics(tmp_path / "run")


def test_callbacks_and_loggers_from_the_command_line(train, tmp_path):
    stopper = "_target_:pytorch_lightning.callbacks.EarlyStopping,min_delta:0.5,patience:1"
    shared = *STALLED, "trainer.val_check_interval=2"
    logger = "trainer.logger=[{_target_:pytorch_lightning.loggers.CSVLogger}]"
    result = train(*shared, f"trainer.callbacks=[{{{stopper},monitor:val/wer}}]", logger)
    assert "A callback stopped the run at step 4." in result.stderr, result.stderr
    assert metrics(tmp_path / "run/lightning_logs/version_0")[-1]["step"] == "4"
    patient = stopper.replace("patience:1", "patience:2")
    result = train(*shared, f"trainer.callbacks=[{{{patient},monitor:val/wer}}]")
    assert "A callback stopped the run at step 10." in result.stderr, result.stderr
    elsewhere = f"run_dir={tmp_path / 'other'}"
    pruner = "_target_:pytorch_lightning.callbacks.ModelPruning,pruning_fn:l1_unstructured"
    for callbacks, phrase in [
        ("[EarlyStopping]", "trainer.callbacks.0 cannot be 'EarlyStopping'"),
        ("[{_target_:pytorch_lightning.callbacks.WeightAveraging}]", "Here, set ema.decay"),
        ("[{_target_:fractions.Fraction}]", "is not a pytorch_lightning Callback"),
        (f"[{{{stopper},monitor:val/wer,mode:least}}]", "`mode` can be"),
        (f"[{{{stopper},monitor:val/wer,patiense:2}}]", "trainer.callbacks.0.patience?"),
        (f"[{{{stopper},monitor:val_wer}}]", "monitors val_wer, which was not logged"),
        ("[{_target_:pytorch_lightning.callbacks.ModelCheckpoint,monitor:wer}]", "monitors wer,"),
        (f"[{{{pruner}}}]", "the model's structure"),
    ]:
        assert_refused(train(*shared, elsewhere, f"trainer.callbacks={callbacks}"), phrase)


def test_a_structure_changed_in_setup_is_refused_before_the_first_step(keys, tmp_path):
    class Pruner(Callback):
        def setup(self, trainer, module, stage):
            prune.identity(module.model.encoder.blocks[0].attention.output, "weight")

    with pytest.raises(asrkit.UserError, match="the model's structure"):
        asrkit.train(keys(EVERY_STEP), callbacks=[Pruner()])
    assert not metrics(tmp_path / "run")


def test_fast_dev_run_keeps_nothing_and_leaves_a_run_in_its_place_alone(train, keys, tmp_path):
    result = train("trainer.fast_dev_run=true", "logger=wandb")
    assert (result.returncode, "Step 1, dev" in result.stderr) == (0, True), result.stderr
    assert not (tmp_path / "run").exists()
    train()
    before = snapshot(tmp_path)
    run = asrkit.train(keys("trainer.fast_dev_run=2", "optim.lr=0.1"))
    assert (run.step, run.best_model, snapshot(tmp_path)) == (2, None, before)


def test_overfit_batches_repeats_the_same_ones_and_the_profiler_reports(keys):
    overrides = "trainer.overfit_batches=2", "trainer.max_epochs=3", "trainer.profiler=simple"
    run = asrkit.train(keys(*overrides), callbacks=[seen := Seen()])
    assert seen.ids == seen.ids[:2] * 3
    assert seen.ids[0] != seen.ids[1]
    [report] = run.run_dir.glob("fit-profile*")
    assert "training_step" in report.read_text()


def test_any_optimiser_and_scheduler_resume_exactly(train, tmp_path):
    keys = "optim._target_=torch.optim.SGD", "optim.lr=0.08", "optim.momentum=0.9", EVERY_STEP
    keys += "schedule._target_=torch.optim.lr_scheduler.StepLR", "schedule.step_size=2"
    keys += "schedule.gamma=0.5", "model.augment=null"
    for name, steps in (("whole", 6), ("resumed", 3), ("resumed", 6)):
        result = train(*keys, f"run_dir={tmp_path / name}", f"trainer.max_steps={steps}")
        assert (result.returncode, "UserWarning" in result.stderr) == (0, False), result.stderr
    rates = [float(row["lr"]) for row in metrics(tmp_path / "resumed")]
    assert rates == [0.08, 0.08, 0.04, 0.04, 0.02, 0.02]
    whole, resumed = (tmp_path / name / "last.safetensors" for name in ("whole", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()
    assert "momentum_buffer" in saved_state(tmp_path / "whole")["optimizer"]["state"][0]


def test_a_scheduler_is_told_the_peak_and_the_length(train, tmp_path):
    scheduler = "schedule._target_=torch.optim.lr_scheduler"
    assert_refused(train(f"{scheduler}.ReduceLROnPlateau"), "depends on the step alone")
    assert_refused(train("optim._target_=torch.optim.SGD", "optim.momentun=1"), "optim.momentum?")
    train(f"{scheduler}.OneCycleLR", "trainer.max_steps=10", EVERY_STEP)
    optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    expected = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.006, total_steps=10)
    for row in metrics(tmp_path / "run"):
        assert float(row["lr"]) == pytest.approx(expected.get_last_lr()[0])
        optimizer.step()
        expected.step()
    assert expected.last_epoch == 10


def test_a_private_name_that_lightning_has_lost_is_an_error():
    with pytest.raises(ImportError, match=r"Trainer\._renamed"):
        lightning_compat.check_names({Trainer: ("_signal_connector", "_renamed")})
