import gc
import logging
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from asrkit.cli.main import main
from asrkit.data.public.demo import unpack
from asrkit.data.storage.paths import forget_stores
from tests.helpers import MICRO, MICRO_TRANSDUCER, read_rows, run_process, write_rows
from tests.kernels.host.build import shared_library
from tests.processes import start_server

# No test may call home.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",  # of `datasets`
    MLFLOW_DISABLE_TELEMETRY="true",
    ORT_DISABLE_TELEMETRY="1",  # Lightning imports onnxruntime, through torchmetrics
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would visit all that the imports have made


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["ASRKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def own_stores():
    """A later test's server may get the same port."""
    forget_stores()


@pytest.fixture(scope="session")
def test_data():
    """The folder of real speech and NeMo reference outputs, which is not part of the project."""
    folder = os.environ.get("ASRKIT_TEST_DATA")
    if not folder:
        pytest.skip("set ASRKIT_TEST_DATA to a folder that holds an4/, digits/ and nemo/")
    assert Path(folder).is_dir(), f"ASRKIT_TEST_DATA={folder} is not a folder"
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def compiler():
    if not shutil.which("g++"):
        pytest.skip("torch.compile, and the CUDA kernels' build for the CPU, need g++ 12 or newer")


@pytest.fixture(scope="session")
def nvrtc():
    if sys.platform != "linux":
        pytest.skip("the tests install NVRTC on Linux only")


@pytest.fixture(scope="session")
def host_library(compiler):
    if sys.platform != "linux":
        pytest.skip("the kernels' build for the CPU needs POSIX barriers and semaphores")
    return shared_library()


@pytest.fixture(scope="session")
def speech(tmp_path_factory):
    """A manifest of 30 synthetic utterances, with absolute paths."""
    folder = tmp_path_factory.mktemp("speech")
    unpack("dev", folder / "copy")  # to validate on, without the warning of shared audio
    rows = read_rows(unpack("dev", folder))
    rows = [{**row, "audio_filepath": str(folder / row["audio_filepath"])} for row in rows]
    return write_rows(folder / "dev.jsonl", rows)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The folder and the output of `asrkit demo`, whose model is the tests' trained one."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base  # it is trained once
    folder, stored = shared / "demo" / "démo (1)", shared / "demo.pickle"
    with FileLock(shared / "demo.lock"):
        if not stored.exists():
            folder.parent.mkdir(exist_ok=True)
            stored.write_bytes(pickle.dumps(run_process("demo", folder, fresh=True)))
    result = pickle.loads(stored.read_bytes())
    assert result.returncode == 0, result.stderr
    return folder, result


@pytest.fixture
def cli(monkeypatch, capfd):
    """Run a command in this process, which spares it the imports."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["asrkit", *map(str, arguments)])
        capfd.readouterr()
        forget_stores()  # as a new process has
        try:
            code = main()
        except SystemExit as stop:
            code = stop.code
        return subprocess.CompletedProcess(arguments, code, *capfd.readouterr())

    yield run
    logger = logging.getLogger("asrkit")
    logger.handlers.clear()
    logger.propagate = True
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def train_arguments(speech, tmp_path):
    """A run of a few steps in tmp_path/run. A later override replaces an earlier one."""

    val = speech.with_name("copy") / speech.name

    def arguments(*overrides):
        transducer = [] if "heads=ctc" in overrides else MICRO_TRANSDUCER
        length = [] if any("max_epochs" in o for o in overrides) else ["trainer.max_steps=4"]
        places = [f"data.train={speech}", f"data.val={val}", f"run_dir={tmp_path / 'run'}"]
        micro = [o for o in MICRO if "tokenizer" not in o or "tokenizer.kind=char" not in overrides]
        return ["train", *micro, *transducer, *length, *places, *overrides]

    return arguments


@pytest.fixture
def train(cli, train_arguments):
    return lambda *overrides: cli(*train_arguments(*overrides))


@pytest.fixture
def on_ranks(cli):
    """Run a command in this process with `trainer.devices=N`."""
    start_server()
    return lambda count, *arguments: cli(*arguments, f"trainer.devices={count}")
