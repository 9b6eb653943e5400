"""A full or closed output, and a lack of memory."""

import resource
import subprocess
import sys

import psutil
import pytest

from asrkit.distributed.watchdog import describe_error
from tests.helpers import assert_refused, command
from tests.processes import fork

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full and RLIMIT_AS")


def forked(arguments, tmp_path, stdout=None, prepare=None):
    stdout, stderr = stdout or tmp_path / "stdout", tmp_path / "stderr"
    (process := fork(arguments, [stdout, stderr], prepare=prepare)).join()
    return subprocess.CompletedProcess(arguments, process.exitcode, "", stderr.read_text())


@pytest.mark.parametrize("arguments", ["--help", "evaluate --help", "train --cfg job", "check {}"])
def test_a_full_output_is_one_message(arguments, speech, tmp_path):
    result = forked(arguments.format(speech).split(), tmp_path, "/dev/full")
    assert_refused(result, "standard output (No space left on device)")


def test_transcripts_that_cannot_be_written_are_one_message(train, speech, tmp_path):
    assert train("trainer.max_steps=0").returncode == 0
    result = forked(["transcribe", tmp_path / "run", speech], tmp_path, "/dev/full")
    assert_refused(result, "standard output")


def test_closed_streams_keep_the_exit_code_and_do_not_mix():
    def run(argument, redirection):
        shell = ["sh", "-c", f'"$@" {redirection}', "sh", *command(argument)]
        return subprocess.run(shell, capture_output=True, text=True, check=False)

    assert_refused(run("--help", ">&-"), "standard output")
    for result in (run("--help", ">/dev/full 2>&1"), run("misspelt", "2>&-")):
        assert (result.returncode, result.stdout) == (2, "")


def limit_memory(free=10**9):
    limit = psutil.Process().memory_info().vms + free
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["model.encoder.dim=2048", "model.encoder.layers=50"], "its weights take"),
        (["model.transducer.joint.dim=1000000000"], "joint does not fit in memory"),
        (["model.encoder.dim=4000000000000"], "encoder does not fit in memory"),
    ],
)
def test_a_model_too_large_is_refused_before_it_is_built(train_arguments, tmp_path, keys, cause):
    assert_refused(forked(train_arguments(*keys), tmp_path, prepare=limit_memory), cause)


def test_any_other_lack_of_memory_is_one_message(train_arguments, tmp_path):
    callback = "trainer.callbacks=[{_target_:tests.cli.test_last_resorts.greedy_callback}]"
    assert_refused(forked(train_arguments(callback), tmp_path), "Out of memory", "ulimit -v")
    assert describe_error(MemoryError(), rank=1)[0] == 2


def greedy_callback():
    import torch
    from pytorch_lightning.callbacks import LambdaCallback

    return LambdaCallback(on_train_start=lambda *_: torch.empty(2**60, dtype=torch.uint8))


def test_a_model_whose_gradients_cannot_fit_is_refused(train_arguments, tmp_path):
    head = "model.ctc._target_=tests.cli.test_last_resorts.head_then_limit"
    arguments = train_arguments(head, "model.encoder.dim=512", "model.encoder.layers=6")
    assert_refused(forked(arguments, tmp_path), "too large to train in memory")


def head_then_limit(**sizes):
    from asrkit.nn import CtcHead

    limit_memory(2 * 10**8)  # this is the last part to be built
    return CtcHead(**sizes)
