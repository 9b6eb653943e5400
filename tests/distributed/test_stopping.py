"""Signals, kills, stalls and a full disk."""

import os
import resource
import signal
import subprocess
from functools import partial

import pytest

from asrkit.checkpoint.load import load_bundle
from tests.distributed.kills import EVERYTHING_ON, kill_repeatedly
from tests.helpers import PLAIN, command, saved_state
from tests.processes import Launched, has_reached, logged_steps, wait_until

ENDLESS = "trainer.max_steps=99999", "trainer.log_every_n_steps=1"
KILLS = int(os.environ.get("ASRKIT_TEST_KILLS", 3))


@pytest.fixture
def start(train_arguments, tmp_path):
    def launch(ranks, *keys, **options):
        return Launched(train_arguments(*keys), tmp_path / "output", ranks, **options)

    return launch


def assert_same_run(folder, unbroken):
    for name in ("last.safetensors", "best.safetensors"):
        assert (folder / name).read_bytes() == (unbroken / name).read_bytes()
    assert logged_steps(folder) == logged_steps(unbroken) == sorted(set(logged_steps(folder)))


def errors(job):
    return [line for line in job.output.splitlines() if line.startswith("error: ")]


@pytest.mark.parametrize(
    "ranks", [pytest.param(1, marks=pytest.mark.slow), 2, pytest.param(3, marks=pytest.mark.slow)]
)
def test_kills_lose_nothing(start, train_arguments, tmp_path, ranks):
    keys = *EVERYTHING_ON, f"trainer.max_epochs={3 * KILLS}"
    with start(ranks, *keys, f"run_dir={tmp_path / 'unbroken'}") as job:
        assert job.codes(seconds=900) == [0] * ranks, job.output
    met = kill_repeatedly(train_arguments(*keys), tmp_path / "run", ranks, KILLS)
    print("Killed during:", *met)
    with start(ranks, *keys) as job:
        assert job.codes(seconds=900) == [0] * ranks, job.output
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert not list((tmp_path / "run").rglob("*.partial"))


@pytest.mark.slow
def test_a_signal_to_any_rank_saves_and_stops_all(start, tmp_path):
    run, keys = (
        tmp_path / "run",
        [*EVERYTHING_ON, "checkpoint.every_n_steps=null", "trainer.max_steps=24"],
    )
    for number, ranks in (
        (signal.SIGUSR1, [0, 1]),
        (signal.SIGTERM, [0, 1]),
        (signal.SIGTERM, [1]),
    ):
        with start(2, *keys) as job:
            job.wait_until(has_reached(run, max(logged_steps(run), default=0) + 2))
            job.signal(number, ranks)
            assert job.codes() == [75, 75], job.output
        assert job.output.count("Stopped by a signal") == 1
        assert "Traceback" not in job.output
        assert saved_state(run)["step"] == logged_steps(run)[-1]
    for folder in (run, tmp_path / "unbroken"):
        with start(2, *keys, f"run_dir={folder}") as job:
            assert job.codes() == [0, 0]
    assert_same_run(run, tmp_path / "unbroken")


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_ranks_of_trainer_devices_follow_their_parent(train_arguments, tmp_path, number):
    arguments = command(*train_arguments(*ENDLESS, "trainer.devices=2", "data.num_workers=1"))
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, process_group=0) as parent:
        try:
            wait_until(has_reached(tmp_path / "run", 2))
            (os.killpg if number == signal.SIGUSR1 else os.kill)(parent.pid, number)
            output = parent.communicate(timeout=60)[1]  # which waits for every process of theirs
        finally:
            parent.kill()
    if number != signal.SIGKILL:
        assert (parent.returncode, output.count("Stopped by a signal")) == (75, 1), output
        assert saved_state(tmp_path / "run")["step"] == logged_steps(tmp_path / "run")[-1]


def test_another_world_size_resumes_the_rest_of_the_epoch(on_ranks, train_arguments, tmp_path):
    def left():
        return saved_state(tmp_path / "run")["data"]["pending_rows"].tolist()

    on_ranks(3, *train_arguments("data.batch_duration=4", "trainer.max_steps=2"))
    before = left()
    result = on_ranks(2, *train_arguments("data.batch_duration=4", "trainer.max_steps=3"))
    assert "the number of ranks was 3, is now 2" in result.stderr
    assert set() < set(left()) < set(before) < set(range(30))
    assert len(set(left())) == len(left())
    batches = len(saved_state(tmp_path / "run")["data"]["pending_bounds"]) - 1
    on_ranks(1, *train_arguments("data.batch_duration=4", "trainer.max_epochs=1"))
    assert left() == []
    assert saved_state(tmp_path / "run")["step"] in (3 + batches - 1, 3 + batches)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_ends_the_others(start, tmp_path, victim):
    with start(3, *ENDLESS, "data.num_workers=1") as job:
        job.wait_until(has_reached(tmp_path / "run", 2))
        job.ranks[victim].kill()
        assert sorted(job.codes(seconds=60)) == [-9, 70, 70]
    [message] = errors(job)
    assert f"Rank {victim} has died" in message
    # The victim's loader worker prints one if the kill comes while it hands a batch over.
    assert "Traceback" not in job.output.replace(f"[rank{victim}]: Traceback", "")


def test_a_crash_on_one_rank_shows_once(start):
    with start(
        2, "model.ctc._target_=tests.distributed.parts.Troubled", "+model.ctc.trouble=raise"
    ) as job:
        assert job.codes() == [70, 70]
    assert (errors(job), job.output.count("ZeroDivisionError: on purpose")) == (
        ["error: Rank 1 failed."],
        1,
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stall_shows_each_ranks_stack_and_step(start, tmp_path, ranks):
    keys = "model.ctc._target_=tests.distributed.parts.Troubled", "+model.ctc.trouble=hang"
    with start(ranks, *keys, PLAIN, "monitor.stall_seconds=4", "data.batch_duration=4") as job:
        assert job.codes() == [70] * ranks
    for text in (job.output, (tmp_path / "run/train.log").read_text()):
        assert text.count("The job has stalled") == text.count("time.sleep(999)") == 1
        assert all(f"Rank {rank} is at step 3, in:" in text for rank in range(ranks))


@pytest.mark.slow
def test_a_frozen_rank_is_a_stall(start, tmp_path):
    with start(2, *ENDLESS, "monitor.stall_seconds=4") as job:
        job.wait_until(has_reached(tmp_path / "run", 2))
        job.signal(signal.SIGSTOP, [1])
        assert job.codes([0], seconds=60) == [70]
    assert "Rank 1 does not answer" in job.output


def slow_down_planning():
    import time

    from asrkit.data.sampling import planner

    plan_epoch = planner.plan_epoch

    def slowly(*arguments, epoch, **options):
        time.sleep(6 * (epoch == 1 and os.environ["RANK"] == "1"))
        return plan_epoch(*arguments, epoch=epoch, **options)

    planner.plan_epoch = slowly


@pytest.mark.slow
def test_a_slow_start_and_a_slow_plan_are_no_stall(start):
    keys = "model.ctc._target_=tests.distributed.parts.SlowToBuild", "monitor.stall_seconds=4"
    with start(2, *keys, "trainer.max_steps=6", prepare=slow_down_planning) as job:
        assert job.codes() == [0, 0], job.output


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_leaves_the_last_checkpoint_whole(start, tmp_path, ranks):
    with start(ranks) as job:
        job.codes()
    before = (tmp_path / "run/last.ckpt").read_bytes()
    room = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)
    with start(ranks, "trainer.max_steps=9", "checkpoint.every_n_steps=1", prepare=room) as job:
        assert job.codes() == [2] * ranks, job.output
    [message] = errors(job)
    assert all(phrase in message for phrase in ("last.ckpt: cannot write it", "free space"))
    assert "Traceback" not in job.output
    assert (tmp_path / "run/last.ckpt").read_bytes() == before
    assert load_bundle(tmp_path / "run/last.ckpt")
    assert not list((tmp_path / "run").glob(".*.partial"))


def use_a_missing_network():
    if os.environ["RANK"] == "1":
        os.environ["GLOO_SOCKET_IFNAME"] = "absent"


def test_a_rank_that_cannot_join_ends_the_others(start):
    with start(2, prepare=use_a_missing_network) as job:
        assert job.codes(seconds=60) == [2, 2]
    [message] = errors(job)
    assert "GLOO_SOCKET_IFNAME" in message


@pytest.mark.slow
def test_waiting_for_a_rank_that_works_is_no_stall(start):
    keys = "model.ctc._target_=tests.distributed.parts.SlowToValidate", "monitor.stall_seconds=4"
    with start(2, *keys, "trainer.max_steps=1", "data.batch_duration=6") as job:
        assert job.codes() == [0, 0], job.output
