"""`launch` as the Python API uses it: it returns or raises, and leaves the process as it was."""

import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import pytest
import torch

from asrkit.distributed.launch import Job, launch
from asrkit.errors import JobFailed, Preempted, UserError
from tests.processes import start_server


def run(work, devices):
    start_server()
    return launch(Job(work, lambda: None, "torch", resumable=True), {"devices": devices})


def on_last_rank(action):
    def work(ranks):
        if ranks.world.rank == len(ranks) - 1:
            action()
        ranks.barrier()

    return work


def throw(error):
    raise error


@pytest.fixture(autouse=True)
def process_is_left_as_found():
    def state():
        environment = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
        return (
            environment,
            list(warnings.filters),
            [signal.getsignal(number) for number in signal.valid_signals()],
            signal.pthread_sigmask(signal.SIG_BLOCK, []),
            torch.get_num_threads(),
            torch.distributed.is_initialized(),
            threading.enumerate(),
        )

    start_server()
    before = state()
    yield
    assert state() == before


@pytest.mark.parametrize("devices", [1, 2])
def test_a_closure_runs_on_each_rank_and_rank_zero_returns(devices, capsys):
    def work(ranks):
        os.environ["SET_BY_THE_JOB"] = "1"
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        warnings.simplefilter("ignore")
        print(ranks.world.rank, end="")
        return ranks.world.rank, ranks.sum(addend)

    for addend in (3, 4):
        assert run(work, devices) == (0, [addend * devices])
        assert sorted(capsys.readouterr().out) == ["0", "1"][:devices]


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("error", [UserError("fix it"), KeyboardInterrupt("stop")], ids=repr)
def test_an_error_on_one_rank_is_raised(devices, error):
    with pytest.raises(type(error), match=f"^{error}$"):
        run(on_last_rank(lambda: throw(error)), devices)


def test_a_crash_is_raised_with_its_traceback():
    with pytest.raises(ZeroDivisionError):
        run(on_last_rank(lambda: 1 / 0), 1)
    with pytest.raises(JobFailed, match=r"(?s)^Rank 1 failed.*in work.*ZeroDivisionError"):
        run(on_last_rank(lambda: 1 / 0), 2)


def test_a_killed_rank_is_raised():
    with pytest.raises(JobFailed, match="Rank 1 has died"):
        run(on_last_rank(lambda: signal.raise_signal(signal.SIGKILL)), 2)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_stall_is_raised(devices):
    def work(ranks):
        with ranks.watchdog.timeout(0.5):
            ranks.progress("the sleep")
            time.sleep(999)

    with pytest.raises(JobFailed, match=r"(?s)stalled.*Rank 0 is at the sleep.*in work"):
        run(work, devices)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("deferred", [False, True])
def test_a_signal_to_the_caller_preempts_the_job(devices, deferred, tmp_path):
    caller = os.getpid()

    def work(ranks):
        if deferred:
            ranks.stop.defer()
        ranks.barrier()
        if ranks.is_rank_zero:
            os.kill(caller, signal.SIGUSR1)
        while not all(ranks.gather(bool(ranks.stop.received))):
            time.sleep(0.01)
        (tmp_path / f"saved {ranks.world.rank}").touch()
        raise Preempted

    with pytest.raises(Preempted, match="Stopped by a signal"):
        run(work, devices)
    assert len(list(tmp_path.iterdir())) == devices * deferred


def test_what_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with pytest.raises(UserError, match=r"cannot be pickled .*lock"):
        run(lambda ranks: lock, 2)


UNGUARDED = """
import os, socket
from torch import distributed
from asrkit.distributed.launch import Job, launch

class Total:
    def __init__(self, ranks):
        self.value = ranks.sum(1)[0]

job = Job(Total, lambda: None, "torch")
print("start")
total = launch(job, {"devices": 2})
print(type(total) is Total, total.value)

with socket.create_server(("127.0.0.1", 0)) as probe:  # as one rank of a launcher
    port = str(probe.getsockname()[1])
os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
listener = socket.create_server(("127.0.0.1", int(port))).detach()
store = distributed.TCPStore("127.0.0.1", int(port), is_master=True, master_listen_fd=listener)
distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
print(launch(job, {}).value, launch(job, {}).value, distributed.is_initialized())
"""


def test_a_script_needs_no_main_guard_and_keeps_its_process_group(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=environment
    )
    assert result.stdout.splitlines() == ["start", "True 2.0", "1 1 True"], result.stderr
