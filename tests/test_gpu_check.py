"""`scripts/gpu_check`, rehearsed on the CPU."""

import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT

OPTIONAL = ("hydra", "hypothesis", "jiwer", "lhotse", "numba", "omegaconf", "pytorch_lightning")


def gpu_check(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, ROOT / "scripts/gpu_check", *arguments],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment,
        capture_output=True,
        text=True,
    )
    rows = [line.split("|") for line in result.stdout.splitlines() if line.startswith("|")]
    return result, {row[1].strip(): row[2].strip() for row in rows[2:]}


def with_sanitizer(folder, script):
    (program := folder / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads Linux's /proc")
@pytest.mark.slow
def test_its_core_needs_only_torch_numpy_and_pytest(tmp_path):
    hidden = (*OPTIONAL, "safetensors", "sentencepiece", "soundfile", "soxr", "torchaudio", "yaml")
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({hidden}))"
    )
    environment = {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    path = with_sanitizer(tmp_path, "echo 'Error: Device not supported'; exit 1")
    result, rows = gpu_check("--rehearse", PATH=path, **environment)
    assert result.returncode == 0, result.stderr
    assert rows == {
        "agreement": "passed",
        **dict.fromkeys(["memcheck", "synccheck", "ranks", "demo in bf16"], "skipped"),
        **dict.fromkeys(["tiny random", "tiny peaked", "tiny, float32"], "measured"),
        **dict.fromkeys(["OTC, tiny, random", "OTC, tiny, peaked"], "measured"),
    }


@pytest.mark.slow
def test_a_failed_check_fails_the_run_and_the_others_go_on(tmp_path):
    path = with_sanitizer(tmp_path, 'test "$1" != --tool=memcheck')
    result, rows = gpu_check("--rehearse", "--only", "sanitizer", "demo", PATH=path)
    assert rows == {"memcheck": "FAILED", "synccheck": "passed", "demo in bf16": "passed"}
    assert result.returncode == 1


def test_with_no_gpu_it_checks_nothing():
    result, rows = gpu_check()
    assert (result.returncode, rows) == (2, {})
    assert "finds no GPU" in result.stderr
