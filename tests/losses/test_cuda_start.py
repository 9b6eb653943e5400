"""The CUDA back end's start-up and fallback, through NVIDIA's bindings and a stand-in driver."""

import contextlib
import io
import json
import os
import shutil
import sys
from dataclasses import replace

import pytest

from asrkit.cli.main import main
from asrkit.kernels.nvrtc import HEADER
from asrkit.losses.transducer.cuda.source import PROGRAM
from tests.kernels.host.build import AS_DRIVER, build_library
from tests.kernels.host.pretend_gpu import pretend_gpu
from tests.processes import run_forked


def run_command(arguments):
    sys.argv = ["asrkit", *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        return main(), output.getvalue()


@pytest.fixture
def start(train_arguments, tmp_path):
    """The exit code and output of training with back end auto, then with cuda, and of doctor."""
    commands = [
        train_arguments("loss.backend=auto"),
        train_arguments("loss.backend=cuda", f"run_dir={tmp_path / 'named'}"),
        ["doctor"],
    ]

    def run(driver, preamble="", **environment):
        def work():  # one process runs all three, so that NVRTC compiles only once
            os.environ.update(environment)
            pretend_gpu(driver)
            exec(preamble, {})
            print(json.dumps([*map(run_command, commands)]))

        result = run_forked(work)
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)

    return run


def assert_falls_back(results, cause):
    assert [code for code, _ in results] == [0, 2, 1], results
    auto, named, doctor = (output for _, output in results)
    [warning] = [line for line in auto.splitlines() if "slower torch back end" in line]
    assert cause in warning
    assert "loss back end torch" in auto
    assert "Ended at step 4" in auto
    assert named.startswith("error: ") or "\nerror: " in named
    assert cause in named
    assert cause in doctor


@pytest.mark.slow
def test_training_and_doctor_use_the_kernels(start, stand_in_driver):
    auto, named, doctor = start(stand_in_driver)
    for code, output in (auto, named):
        assert (code, "loss back end cuda" in output) == (0, True), output
    assert doctor[1].count("cuda back end, passed its self-test") == 2


@pytest.mark.slow
def test_nvrtc_is_missing(start, stand_in_driver):
    hide_the_library = (
        "import cuda.pathfinder as finder\n"
        "def find_nothing(name): raise finder.DynamicLibNotFoundError(f'no lib{name}.so')\n"
        "finder.load_nvidia_dynamic_lib = find_nothing"
    )
    assert_falls_back(start(stand_in_driver, hide_the_library), "libnvrtc")


def test_a_compile_error(start, stand_in_driver):
    lose_a_constant = (
        "from asrkit.losses.transducer.cuda.source import CONSTANTS; del CONSTANTS['BLANK']"
    )
    assert_falls_back(start(stand_in_driver, lose_a_constant), '"BLANK" is undefined')


@pytest.mark.slow
def test_a_launch_error(start, stand_in_driver):
    results = start(stand_in_driver, STAND_IN_REFUSES_LAUNCHES="1")
    assert_falls_back(results, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")


@pytest.mark.slow
def test_a_kernel_with_wrong_numbers_in_one_type(start, stand_in_driver, tmp_path):
    old, new = "(unsigned)bits << 16", "(unsigned)(bits & 0xFFC0) << 16"
    (tmp_path / HEADER.name).write_text(HEADER.read_text().replace(old, new))
    program = replace(PROGRAM, source=shutil.copy(PROGRAM.source, tmp_path))
    driver = build_library(tmp_path / "libcuda.so.1", *AS_DRIVER, programs=[program])
    assert_falls_back(start(driver), "differs from torch's")
