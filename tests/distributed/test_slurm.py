"""The shipped scripts on real Slurm: two nodes on loopback, which `scripts/local-slurm` starts."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.distributed.kills import EVERYTHING_ON
from tests.helpers import ROOT, saved_state
from tests.pages import blocks, commands, write_users_files
from tests.processes import Launched, has_reached, logged_steps, wait_until

EXAMPLES = ROOT / "examples/slurm"


@pytest.fixture(scope="module")
def slurm():
    """Run a command against the cluster."""
    if not os.environ.get("ASRKIT_TEST_SLURM"):
        pytest.skip("install slurmctld, slurmd, slurm-client and munge, and set ASRKIT_TEST_SLURM")
    folder = tempfile.mkdtemp(prefix="slurm-")  # a socket's path must be short
    script = ROOT / "scripts/local-slurm"
    exports = subprocess.run([script, "up", folder], stdout=subprocess.PIPE, text=True, check=True)
    environment = os.environ | dict(word.split("=") for word in exports.stdout.split()[1:])
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    environment["OMP_NUM_THREADS"] = "1"  # as in `Launched`, since rounding depends on it

    def run(*command, terminal=None):
        options = {"stdin": terminal, "stdout": terminal or subprocess.PIPE, "timeout": 400}
        options |= {"stderr": subprocess.PIPE, "text": True, "cwd": folder}
        return subprocess.run([*map(str, command)], env=environment, check=False, **options)

    yield run
    subprocess.run([script, "down", folder], check=True)
    shutil.rmtree(folder)


def test_the_script_survives_three_preemptions(slurm, train_arguments, tmp_path):
    run, log = tmp_path / "run", tmp_path / "slurm.out"
    arguments = train_arguments(*EVERYTHING_ON, "trainer.max_steps=30")
    script = EXAMPLES / "train.sbatch"
    with Launched([*arguments, f"run_dir={tmp_path / 'unbroken'}"], tmp_path / "out", 2) as job:
        assert job.codes() == [0, 0], job.output
    job = slurm("sbatch", "--parsable", f"--output={log}", script, *arguments[1:]).stdout.strip()
    # The warning before the time limit, the start of a grace time, and a requeue by Slurm itself.
    stops = [["scancel", "--signal=USR1"], ["scancel", "--signal=TERM"], ["scontrol", "requeue"]]
    for count, stop in enumerate(stops, start=1):
        wait_until(has_reached(run, max(logged_steps(run), default=0) + 1))
        slurm(*stop, job)
        wait_until(lambda n=count: log.read_text().count("Stopped by a signal") == n)
        assert saved_state(run)["step"] == logged_steps(run)[-1] < 30
    wait_until((run / "last.safetensors").exists)
    assert log.read_text().count("Ranks      2 on 2 nodes, started by srun") == 4
    assert "Traceback" not in log.read_text()
    ends = [(folder / "last.safetensors").read_bytes() for folder in (run, tmp_path / "unbroken")]
    assert ends[0] == ends[1]


def test_the_tutorial(slurm, speech, tmp_path):
    page = ROOT / "docs/tutorials/slurm.md"
    write_users_files(speech, tmp_path)
    [script] = blocks(page, "bash")
    (tmp_path / "train.sbatch").write_text(script)
    for program, *words in commands(page):
        if program == "sbatch":
            words = ["--wait", *words, "trainer.max_steps=2", "data.num_workers=0"]
        result = slurm("env", f"--chdir={tmp_path}", program, *words)
        assert result.returncode == 0, (words, result.stdout, result.stderr)
    assert "Ranks      4 on 2 nodes" in (tmp_path / "runs/big/train.log").read_text()
    assert "dev.csv: WER" in result.stdout


@pytest.mark.slow
def test_sruns_in_a_row_keep_their_exit_codes(slurm, train_arguments, speech, tmp_path):
    script = tmp_path / "script"
    script.write_text(
        f"""#!/bin/bash
        srun asrkit "$@" data.num_workers=1; echo "exit $?"
        srun asrkit "$@" optim.lr=0.5; echo "exit $?"
        srun asrkit "$@" trainer.devices=4; echo "exit $?"
        srun asrkit transcribe {tmp_path / "run"} {speech} --format jsonl data.batch_duration=9
        """
    )
    log = tmp_path / "slurm.out"
    slurm("sbatch", "--wait", "--nodes=2", f"--output={log}", script, *train_arguments())
    lines = log.read_text().splitlines()
    assert [line[5:] for line in lines if line.startswith("exit ")] == ["0", "2", "2"], lines
    different, tasks = (line for line in lines if line.startswith("error: "))
    assert "different run" in different
    assert "#SBATCH --ntasks-per-node=4" in tasks
    assert sum(line.startswith('{"id"') for line in lines) == 30


PRINT_WORLD = """
from asrkit.distributed.environment import binds_gpus, launched_world
w = launched_world()
print(f"{w.launcher} {w.rank} {w.size} {w.local_rank} {binds_gpus(w)}\\n", end="")  # in one write
"""


@pytest.fixture
def world(tmp_path):
    """A command that prints its place in the job."""
    (tmp_path / "world.py").write_text(PRINT_WORLD)
    return f"python {tmp_path}/world.py"


@pytest.mark.slow
def test_what_is_typed_in_an_interactive_shell(slurm, world, train_arguments, tmp_path):
    alone, pair = ["None 0 1 0 False"], ["srun 0 2 0 False", "srun 1 2 1 False"]
    exported = "RANK=$SLURM_PROCID WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=1"
    typed = {
        world: alone,
        f"setsid --wait {world} </dev/null": alone,
        f"srun --overlap {world}": pair,
        f"srun --overlap --unbuffered {world}": pair,
        f"srun --overlap bash -c '{exported} {world}'": pair,
        f"sbatch -Q --wait -n2 -o batch --wrap '{world}'; cat batch": alone,
        f"sbatch -Q --wait -n2 -o batch --wrap 'srun {world}'; cat batch": pair,
    }
    train = f"srun --overlap asrkit {shlex.join(train_arguments())} 2>&1"
    lines = [f"({line}) >{n}.out" for n, line in enumerate([*typed, train])]
    (tmp_path / "typed").write_text("\n".join(lines))
    keyboard, terminal = os.openpty()
    os.write(keyboard, f"cd {tmp_path}; . ./typed; exit\n".encode())
    result = slurm("srun", "-N1", "-n2", "--pty", "bash", "--norc", terminal=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert result.returncode == 0, result
    *outputs, log = ((tmp_path / f"{n}.out").read_text() for n in range(len(lines)))
    assert dict(zip(typed, (sorted(x.splitlines()) for x in outputs), strict=True)) == typed
    assert "Ranks      2 on 1 node, started by srun" in log, log


@pytest.mark.slow
def test_training_warns_of_options_that_bind_gpus(slurm, world, train_arguments):
    for options, binds in {
        "--gpus-per-node=2": False,
        "--gpus-per-node=2 --gpu-bind=single:1": True,
        "--ntasks-per-gpu=1": True,
        "--gpus-per-task=1 --gpu-bind=none": False,
    }.items():
        printed = slurm("srun", "-N1", "-n2", *options.split(), *world.split()).stdout
        assert printed.count(str(binds)) == 2, options
    result = slurm("srun", "-N1", "-n2", "--gpus-per-task=1", "asrkit", *train_arguments())
    assert (result.returncode, result.stderr.count("--gpus-per-node=N")) == (0, 1), result.stderr


@pytest.mark.slow
def test_the_submitit_sweep(slurm, train_arguments, tmp_path):
    keys = "hydra.launcher.nodes=2", f"run_dir={tmp_path}/x${{y}}"
    result = slurm(EXAMPLES / "sweep.sh", *train_arguments(*keys)[1:])
    assert result.returncode == 0, result.stderr
    runs = sorted(tmp_path.glob("x${y}/*/last.ckpt"))
    assert [saved_state(file.parent)["data"]["ranks"] for file in runs] == [2, 2]
