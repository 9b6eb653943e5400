"""A loader worker that is killed, as for lack of memory."""

import os
import signal

import psutil
import pytest
from torch.utils.data import get_worker_info

from asrkit.data import dataset
from asrkit.data.workers import WorkerDied, map_on_cores
from tests.distributed.test_stopping import assert_same_run, errors
from tests.helpers import saved_state
from tests.processes import Launched, has_reached, logged_steps

KEYS = "data.num_workers=1", "trainer.log_every_n_steps=1", "checkpoint.every_n_steps=null"
KEYS += "data.batch_duration=4", "trainer.limit_val_batches=6", "trainer.val_check_interval=6"


def dying(flag, victim):
    """Kill the first worker of the last rank that loads a third batch of that kind."""

    def prepare():
        load, loaded = dataset.SpeechDataset.__getitem__, []

        def load_or_die(self, rows):
            if get_worker_info() and victim == ("training" if self.tokenize else "validation"):
                loaded.append(rows)
                if len(loaded) == 3 and os.environ["RANK"] == "1" and not flag.exists():
                    flag.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
            return load(self, rows)

        dataset.SpeechDataset.__getitem__ = load_or_die

    return prepare


def test_a_death_while_accumulating_or_validating_loses_nothing(train_arguments, tmp_path):
    run, output = tmp_path / "run", tmp_path / "output"
    arguments = train_arguments(*KEYS, "trainer.accumulate_grad_batches=3", "trainer.max_steps=3")
    for victim in ("training", "validation"):
        with Launched(arguments, output, 2, dying(tmp_path / victim, victim)) as job:
            assert job.codes() == [2, 2], job.output
        [message] = errors(job)
        step = max(logged_steps(run), default=0)
        assert saved_state(run)["step"] == step
        assert all(x in message for x in ("has died (Killed)", f"saved at step {step},"))
        assert "Traceback" not in job.output
    for folder in (run, tmp_path / "unbroken"):
        with Launched([*arguments, f"run_dir={folder}"], output, 2) as job:
            assert job.codes() == [0, 0], job.output
    assert_same_run(run, tmp_path / "unbroken")


def test_a_kill_from_outside_saves_the_last_step(train_arguments, tmp_path):
    keys = *KEYS, "trainer.max_steps=9999", "trainer.limit_val_batches=0"
    with Launched(train_arguments(*keys), tmp_path / "output") as job:
        job.wait_until(has_reached(tmp_path / "run", 2))
        [worker] = psutil.Process(job.ranks[0].pid).children()
        worker.kill()
        assert job.codes() == [2], job.output
    assert len(errors(job)) == 1
    assert "Traceback" not in job.output
    assert saved_state(tmp_path / "run")["step"] == logged_steps(tmp_path / "run")[-1]


def test_a_batch_that_kills_every_worker_still_lets_the_run_save(train_arguments, tmp_path):
    def prepare():
        load = dataset.SpeechDataset.__getitem__

        def load_or_die(self, rows):
            if 7 in rows:
                os.kill(os.getpid(), signal.SIGKILL)
            return load(self, rows)

        dataset.SpeechDataset.__getitem__ = load_or_die

    keys = *KEYS, "trainer.max_steps=99", "trainer.limit_val_batches=0"
    with Launched(train_arguments(*keys), tmp_path / "output", prepare=prepare) as job:
        assert job.codes() == [2], job.output
    assert f"saved at step {saved_state(tmp_path / 'run')['step']}," in errors(job)[0]


def die_at_three(task):
    if task == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return bytes(1_000_000)


def test_outside_a_run_a_death_is_one_error():
    with pytest.raises(WorkerDied, match="lack of memory"):
        list(map_on_cores(die_at_three, range(9), workers=2))
