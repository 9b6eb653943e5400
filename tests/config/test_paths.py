"""Which `${...}` in a path is an interpolation."""

import shutil

import pytest
import yaml

from asrkit.config.composition import split_overrides
from asrkit.config.run import run_config
from asrkit.errors import UserError
from tests.config.test_own_files import ALIASES

OPTIONAL = ["data.train", "data.val"]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *((path, path) for path in ("x${y}", "x${", "x${a b}", "a${b:c}", "${seed}/${y}", "[1]")),
        ("runs/${seed}/${optim.name}", "runs/0/muon"),
        ("${oc.env:NAME}/r", "name/r"),
        ("x\\${seed}", "x${seed}"),
    ],
)
def test_only_a_key_or_a_resolver_is_interpolated(written, meant, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NAME", "name")
    for overrides in ([f"run_dir={written}"], {"run_dir": written}):
        config = run_config("train", overrides, optional=OPTIONAL)
        assert config["run_dir"] == str(tmp_path / meant)


def test_lists_whole_configs_and_inference_follow_the_same_rule():
    config = run_config("train", ["data.train=[/${a},/${seed}]", "data.val=/b", "run_dir=/${y}"])
    assert config["data"]["train"] == ["/${a}", "/0"]
    assert run_config("train", config) == config
    assert split_overrides(["decoding.lm=${y}"], "inference")[1]["decoding"]["lm"] == "${y}"


def test_a_misspelt_key_of_a_section_is_still_an_error():
    with pytest.raises(UserError, match=r"optim\.lrr"):
        run_config("train", ["run_dir=${optim.lrr}"], optional=OPTIONAL)


def test_such_paths_survive_a_sweep_a_resume_and_config_yaml(train, cli, speech, tmp_path):
    data, sweep = shutil.copy(speech, tmp_path / "${seed}.jsonl"), tmp_path / "x${y}"
    arguments = "-m", f"data.train={data}", f"run_dir={sweep}", "heads=ctc"
    assert train(*arguments, "trainer.max_steps=0").returncode == 0
    assert "Resuming from step 0" in train(*arguments, "trainer.max_steps=1").stderr
    [stored] = sweep.glob("*/config.yaml")
    config = yaml.safe_load(stored.read_text())
    assert (config["run_dir"], config["data"]["train"]) == (str(stored.parent), str(data))
    again = cli("train", "-cd", stored.parent, "-cn", "config", "trainer.max_steps=2")
    assert (again.returncode, "Resuming from step 1" in again.stderr) == (0, True), again.stderr


def test_a_run_dir_may_be_undecodable_and_its_config_cannot_expand(train, tmp_path):
    folder = tmp_path / "caf\udce9${"
    assert train(f"run_dir={folder}", "trainer.max_steps=0").returncode == 0
    assert "damaged" not in train(f"run_dir={folder}", "trainer.max_steps=0").stderr
    with (folder / "config.yaml").open("a") as file:
        file.write(ALIASES)
    assert "damaged" in train(f"run_dir={folder}", "trainer.max_steps=0").stderr
