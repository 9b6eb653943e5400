import re
import subprocess
import sys

import pytest

from asrkit.cli.main import COMMANDS
from asrkit.config.composition import compose, defaults, resolve
from asrkit.heads.ctc import CtcOptions
from asrkit.heads.transducer import USUAL_FOR_TDT, RnntOptions
from asrkit.inference.options import Decoding
from asrkit.inference.recognizer import Recognizer
from tests.helpers import assert_refused, run_process


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, check=True, text=True
    )
    return {name.partition(".")[0] for name in result.stdout.split()}


def test_importing_asrkit_or_its_command_line_loads_nothing_heavy():
    assert not modules_after("import asrkit.cli.main") & {"torch", "numpy", "hydra"}


def test_the_numerical_parts_need_only_torch_and_numpy():
    ours = modules_after("import asrkit.nn, asrkit.losses, asrkit.decoding.search")
    assert ours - modules_after("import torch, numpy") - sys.stdlib_module_names == {"asrkit"}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_with_an_example(cli, command):
    result = cli(command, "--help")
    assert result.returncode == 0
    assert re.search(f"examples?:\n  asrkit {command}", result.stdout)


@pytest.mark.parametrize("command", ["train", "finetune"])
def test_the_help_of_training_is_short_and_names_real_keys(cli, command):
    text = cli(command, "--help").stdout
    assert len(text.splitlines()) <= 45
    named = set(re.findall(r"^  (\w+\.\w+)[ ,]", text, re.MULTILINE))
    assert named >= {"data.batch_duration", "trainer.callbacks", "optim._target_"}
    for key in named - {"optim._target_", "schedule._target_"}:
        section, name = key.split(".")
        assert name in defaults(command)[section]


def test_an_unknown_command(cli):
    assert_refused(cli("trian"), "Did you mean train?")


@pytest.mark.slow
def test_doctor_tries_the_loss_and_names_a_broken_package(tmp_path):
    healthy = run_process("doctor", CUDA_VISIBLE_DEVICES="")
    assert healthy.stdout.count("numba back end, passed its self-test") == 2
    (tmp_path / "numba.py").write_text("raise ImportError('built for another numpy')")
    result = run_process("doctor", PYTHONPATH=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert result.stdout.count("built for another numpy") == 3
    assert "torch back end" in result.stdout
    assert "pip install --force-reinstall numba" in result.stdout


def test_pythons_defaults_are_the_configs():
    keys = resolve(compose("inference", []))
    assert keys["decoding"] == vars(Decoding())
    assert keys["data"]["batch_duration"] == Recognizer.batch_duration
    for heads in ("tdt", "tdt_ctc"):
        loss = resolve(compose("train", [f"heads={heads}"]))["loss"]
        assert loss.items() <= (vars(CtcOptions()) | vars(RnntOptions()) | USUAL_FOR_TDT).items()
