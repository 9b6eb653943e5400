"""DDP on GPUs. With only one, NCCL has a world of one, and two ranks share it through gloo."""

import signal

import pytest
import torch

from asrkit.checkpoint.load import load_bundle
from tests.distributed.test_ranks import FRAGILE, too_loud  # noqa: F401
from tests.helpers import assert_refused, saved_state
from tests.processes import Launched, has_reached, logged_steps
from tests.training.test_memory import large  # noqa: F401

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
ON_GPU = "trainer.accelerator=gpu", "loss.backend=cuda", "trainer.log_every_n_steps=1"


def test_nccl_trains_stops_and_resumes(train_arguments, tmp_path):
    count, run = torch.cuda.device_count(), tmp_path / "run"
    keys = *ON_GPU, "trainer.precision=bf16-mixed", "trainer.max_steps=40", "data.num_workers=1"
    with Launched(train_arguments(*keys), tmp_path / "output", count, as_torchrun=True) as job:
        job.wait_until(has_reached(run, 3))
        job.signal(signal.SIGUSR1)
        assert job.codes() == [75] * count, job.output
    assert f"Ranks      {count} " in job.output
    assert not any(word in job.output for word in ("gloo", "Warning", "Traceback")), job.output
    with Launched(train_arguments(*keys), tmp_path / "output", count, as_torchrun=True) as job:
        assert job.codes() == [0] * count, job.output
    assert logged_steps(run) == list(range(1, 41))


def test_two_ranks_skip_a_step_and_score(on_ranks, train_arguments, too_loud, speech, tmp_path):  # noqa: F811
    gpus = f"[0,{min(1, torch.cuda.device_count() - 1)}]"
    keys = *ON_GPU, FRAGILE, f"data.train={too_loud}", "trainer.max_epochs=3"
    result = on_ranks(gpus, *train_arguments(*keys, "monitor.train_wer_every_n_steps=2"))
    assert (result.returncode, result.stderr.count("is skipped")) == (0, 3), result.stderr
    state = saved_state(tmp_path / "run")
    assert state["optimizer"]["state"][0]["step"] == state["step"] - 3
    weights = load_bundle(tmp_path / "run", trust_code=True).model.state_dict().values()
    assert all(tensor.isfinite().all() for tensor in weights)
    arguments = "transcribe", tmp_path / "run", speech, "--trust-code", "data.batch_duration=9"
    assert on_ranks(gpus, *arguments).stdout.count("\n") == 30


def test_auto_finds_batches_that_fit_and_larger_ones_are_explained(train, large, tmp_path):  # noqa: F811
    keys = *ON_GPU, large, "model.encoder.subsampling_channels=1024", "trainer.max_steps=20"
    torch.cuda.set_per_process_memory_fraction(2**28 / torch.cuda.mem_get_info()[1])
    try:
        assert_refused(
            train(*keys, "data.batch_duration=400"), "Out of memory on cuda", "would fit"
        )
        result = train(*keys, "data.batch_duration=auto")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (result.returncode, "the largest that fits" in result.stderr) == (0, True), result.stderr
