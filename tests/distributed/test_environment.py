import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asrkit.data.sampling.plan import plan_epoch, shard_across_ranks
from asrkit.distributed.environment import binds_gpus, first_host, launched_world
from tests.helpers import assert_refused

STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
}


@pytest.fixture
def setenv(monkeypatch):
    return lambda **variables: [monkeypatch.setenv(*item) for item in variables.items()]


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a", "a"),
        ("a,b", "a"),
        ("g[07-09,12],c1", "g07"),
        ("r[1,3]n[2-4]", "r1n2"),
        ("a,b[1]", "a"),
    ],
)
def test_the_first_host_of_a_node_list(nodes, first):
    assert first_host(nodes) == first


def test_each_srun_has_a_port_of_its_own(setenv):
    setenv(**STEP)
    first = launched_world()
    assert (first.launcher, first.size, first.nodes, first.address) == ("srun", 4, 2, "gpu07")
    setenv(SLURM_STEP_ID="1")
    assert launched_world().port != first.port


@pytest.mark.parametrize(
    "shell",
    [
        {"SLURM_STEP_ID": "4294967290"},
        {"SLURM_PTY_PORT": "1", "SLURM_STEP_NUM_TASKS": "1"},
        {"SLURM_PTY_PORT": "1", "ENVIRONMENT": "BATCH"},  # a script that was submitted from one
    ],
)
def test_an_interactive_shell_is_no_launcher(setenv, shell):
    setenv(**STEP | shell)
    assert launched_world().launcher is None


def test_a_task_that_inherits_the_shells_port_is_a_rank(setenv):
    setenv(**STEP, SLURM_PTY_PORT="1", SLURM_TASK_PID=str(os.getpid()))
    assert launched_world().size == 4


@pytest.mark.parametrize(
    ("exported", "place"),
    [
        ({"RANK": "3", "WORLD_SIZE": "4"}, (3, 4, 1, 2)),
        ({"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "4"}, (3, 4, 1, 2)),  # before srun
        ({"RANK": "7", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "2"}, (7, 8, 1, 4)),  # two sruns
        (
            {"RANK": "2", "LOCAL_RANK": "0", "WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "a"},
            (2, 4, 0, 4),
        ),
    ],
)
def test_torchs_variables_under_srun(setenv, exported, place):
    task = {"SLURM_PROCID": "3", "SLURM_LOCALID": "1", "MASTER_ADDR": "a", "MASTER_PORT": "5"}
    setenv(**STEP | task | exported)
    world = launched_world()
    assert (world.rank, world.size, world.local_rank, world.nodes) == place
    assert (world.address, world.port) == ("a", 5)


@pytest.mark.parametrize(
    ("options", "binds"),
    [
        ({"SLURM_GPUS_PER_NODE": "2"}, False),
        ({"SLURM_GPUS_PER_TASK": "1"}, True),
        ({"SLURM_GPU_BIND": "closest"}, True),
        ({"SLURM_GPUS_PER_TASK": "1", "SLURM_TRES_BIND": "gres/gpu:none"}, False),
        ({"SLURM_GPUS_PER_TASK": "1", "SLURM_STEP_NUM_TASKS": "2"}, False),  # one on each node
    ],
)
def test_which_options_bind_gpus(setenv, options, binds):
    setenv(**STEP | options)
    assert binds_gpus(launched_world()) == binds


@pytest.mark.parametrize(
    ("keys", "lines"),
    [
        (["trainer.devices=4"], "#SBATCH --nodes=2 and #SBATCH --ntasks-per-node=4"),
        (["trainer.devices=2", "trainer.num_nodes=3"], "--nodes=3 and #SBATCH --ntasks-per-node=2"),
    ],
)
def test_tasks_that_disagree_with_the_keys_name_the_line(train, setenv, tmp_path, keys, lines):
    setenv(**STEP)
    assert_refused(train(*keys), "4 task(s) on 2 node(s)", lines)
    assert not (tmp_path / "run").exists()


def test_what_cannot_be_had_is_refused_by_name(train):
    assert_refused(train("trainer.num_nodes=2"), "srun or torchrun")
    assert_refused(train("trainer.sync_batchnorm=true"), "sync_batchnorm", "convolution_norm=layer")
    assert_refused(train("trainer.devices=0"), "trainer.devices")


@given(rows=st.integers(1, 400), ranks=st.integers(1, 9))
def test_sharding_keeps_each_row_once_and_gives_equal_steps(rows, ranks):
    durations = np.random.default_rng(rows).uniform(1, 20, rows)
    plan = plan_epoch(durations, batch_duration=40, buckets=5, seed=0, epoch=0)
    sharded = shard_across_ranks(plan, durations, ranks)
    assert sorted(map(tuple, filter(len, sharded))) == sorted(map(tuple, plan))
    assert len(sharded) == -(-len(plan) // ranks) * ranks


def test_a_steps_batches_are_alike_in_length_and_the_steps_stay_shuffled():
    durations = np.random.default_rng(1).uniform(1, 20, 20_000)
    plan = plan_epoch(durations, batch_duration=100, buckets=30, seed=0, epoch=0)
    longest = np.array(
        [durations[r].max(initial=0) for r in shard_across_ranks(plan, durations, 4)]
    )
    steps = longest.reshape(-1, 4)[:-1]
    assert np.ptp(steps, axis=1).mean() < 0.5
    assert abs(np.corrcoef(steps[:-1, 0], steps[1:, 0])[0, 1]) < 0.15


def test_an_empty_variable_is_an_unset_one(setenv):
    setenv(RANK="0", WORLD_SIZE="", MASTER_ADDR="x", MASTER_PORT="", SLURM_STEP_ID="")
    assert launched_world().size == 1
