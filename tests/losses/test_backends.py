"""Start-up and fallback. Each fault is real, in a process with its own copy of the package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import asrkit
from asrkit.errors import UserError
from asrkit.losses.transducer.backend import select_backend
from tests.losses.reference import random_case, reference

CPU = torch.device("cpu")

SCRIPT = """
import json, torch
from asrkit.errors import UserError
from asrkit.losses import transducer_loss
from asrkit.losses.transducer.backend import select_backend

cpu, random_state = torch.device("cpu"), torch.get_rng_state()
with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
    backend = select_backend(cpu)
assert torch.equal(torch.get_rng_state(), random_state)

arguments = torch.load("arguments.pt")
arguments[0].requires_grad_()
for _ in range(2):
    losses = transducer_loss(*arguments)
    losses.sum().backward()

report = {"name": backend.name, "reason": backend.fallback_reason, "losses": losses.tolist()}
assert select_backend(cpu, "torch").fallback_reason is None
try:
    select_backend(cpu, "numba")
except UserError as error:
    report["refusal"] = str(error)
print(json.dumps(report))
"""


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(Path(asrkit.__file__).parent, tmp_path / "asrkit")


def start(package, **environment):
    """Compute two losses in a fresh process. Return its report and its lines of warnings."""
    case = random_case()
    torch.save([*case.inputs, *case.integers], package.parent / "arguments.pt")
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=package.parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    assert report["losses"] == pytest.approx(reference(case)[0].tolist(), rel=1e-5)
    return report, process.stderr.splitlines()


def assert_falls_back(package, cause, **environment):
    report, warnings = start(package, **environment)
    assert report["name"] == "torch"
    [warning] = warnings
    assert cause in warning
    assert cause in report["reason"]
    assert cause in report["refusal"]


def edit_kernels(package, old, new):
    path = package / "losses/transducer/cpu/kernels.py"
    source = path.read_text()
    assert old in source
    path.write_text(source.replace(old, new))


@pytest.mark.slow
def test_numba_starts_silently_under_autocast_and_inference_mode(package):
    report, warnings = start(package)
    assert (report["name"], report["reason"], warnings) == ("numba", None, [])
    assert "refusal" not in report


def test_missing_numba_falls_back(package):
    (package.parent / "numba.py").write_text(
        "raise ModuleNotFoundError(\"No module named 'numba'\")"
    )
    assert_falls_back(package, "No module named 'numba'")


def test_numba_without_its_compiler_falls_back(package):
    assert_falls_back(package, "NUMBA_DISABLE_JIT", NUMBA_DISABLE_JIT="1")


def test_a_kernel_that_does_not_compile_falls_back(package):
    edit_kernels(package, "hidden.shape[1]", "hidden.no_such_attribute")
    assert_falls_back(package, "TypingError")


@pytest.mark.slow
def test_a_kernel_with_wrong_numbers_falls_back(package):
    edit_kernels(package, "grad_predicted[state, h] +=", "grad_predicted[state, h] =")
    assert_falls_back(package, "predicted gradient differs")


def test_the_choice_is_made_once():
    assert select_backend(CPU) is select_backend(CPU, "auto") is select_backend(CPU, "numba")


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(UserError, match="Did you mean numba"):
        select_backend(CPU, "nunba")


def test_numba_is_refused_off_the_cpu():
    with pytest.raises(UserError, match="CPU only"):
        select_backend(torch.device("meta"), "numba")
