import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from asrkit.config.run import run_config
from asrkit.errors import UserError

PLACES = {"data.train": "/a", "data.val": "/b", "run_dir": "/c"}


def config_of(*overrides, command="train", **keywords):
    places = [f"{key}={path}" for key, path in PLACES.items()]
    return run_config(command, [*places, *overrides], **keywords)


def test_a_list_a_dict_and_a_dictconfig_mean_the_same():
    listed = config_of("experiment=an4", "heads=ctc", "optim.lr=0.1", "model.augment=null")
    groups = {"experiment": "an4", "heads": "ctc"}
    dotted = {**PLACES, **groups, "optim.lr": np.float64(0.1), "model.augment": None}
    nested = {"data": {"train": "/a", "val": "/b"}, "run_dir": "/c", **groups}
    nested |= {"optim": {"lr": 0.1}, "model": {"augment": None}}
    assert (listed["optim"]["lr"], listed["model"]["transducer"]) == (0.1, None)
    for same in (dotted, nested, OmegaConf.create(nested), listed, OmegaConf.create(listed)):
        assert run_config("train", same) == listed


def test_a_dict_holds_python_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/user")
    values = {
        "data.train": [Path("${x} (1).jsonl"), "~/b"],
        "run_dir": Path("run"),
        "trainer.max_time": timedelta(days=1, minutes=62, seconds=3),
        "trainer.max_steps": 5,
        "experiment": None,
    }
    config = run_config("train", values, optional=["data.val"])
    assert config["data"]["train"] == [str(tmp_path / "${x} (1).jsonl"), "/home/user/b"]
    assert (config["run_dir"], config["data"]["val"]) == (str(tmp_path / "run"), None)
    lengths = [config["trainer"][key] for key in ("max_time", "max_steps", "max_epochs")]
    assert lengths == ["01:01:02:03", 5, None]


def test_the_model_to_finetune_is_a_path_or_a_hub_id():
    for model in ("owner/name", Path("/models/a.nemo")):
        assert config_of(command="finetune", model=model)["finetune"]["model"] == str(model)
    with pytest.raises(UserError, match="needs MODEL"):
        config_of(command="finetune")


@pytest.mark.parametrize("plus", ["", "+"])
def test_a_target_takes_its_own_keys_and_the_defaults_that_it_names(plus):
    optim = config_of(f"{plus}optim._target_=torch.optim.SGD", f"{plus}optim.momentum=0.9")["optim"]
    assert optim == {
        "_target_": "torch.optim.SGD",
        "lr": 0.002,
        "momentum": 0.9,
        "weight_decay": 0.1,
    }
    assert config_of(f"{plus}trainer.profiler._target_=a.B")["trainer"]["profiler"]
    assert "eps" not in config_of("optim._target_=torch.optim.Adafactor")["optim"]  # a pair there
    values = {"optim": {"_target_": torch.optim.SGD, "eps": 1e-8}}
    assert run_config("train", PLACES | values)["optim"]["eps"] == 1e-8  # for SGD to refuse


def test_a_recipes_schedule_keys_do_not_reach_a_target():
    target = "torch.optim.lr_scheduler.StepLR"
    recipe = "experiment=librispeech_fastconformer_small"
    config = config_of(recipe, f"schedule._target_={target}", "schedule.step_size=9")
    assert config["schedule"] == {"_target_": target, "step_size": 9}


@pytest.mark.parametrize(
    ("heads", "absent", "loss"),
    [("ctc", "transducer", {"consistency": 0.2}), ("tdt", "ctc", {"consistency": None})],
)
def test_a_recipe_does_not_bring_back_an_absent_head(heads, absent, loss):
    config = config_of("experiment=an4", f"heads={heads}")
    assert config["model"][absent] is None
    assert {key: config["loss"].get(key) for key in loss} == loss


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["heads=ctc", "predictor=lstm"], "predictor has no effect beside heads=ctc"),
        (["heads=ctc", "loss.ctc_weight=0.5"], "loss.ctc_weight has no effect"),
        (["loss.sigma=0.1"], "loss.sigma has no effect"),
        (["schedule=noam", "schedule.floor=0.5"], "schedule.floor has no effect"),
        (["tokenizer.kind=char", "tokenizer.size=9"], "beside tokenizer.kind=char"),
        (["tokenizer.path=a.model", "tokenizer.size=9"], "beside tokenizer.path"),
        (["optim._target_=torch.optim.SGD", "optim.name=adamw"], "beside optim._target_"),
        (["optim._target_=torch.optim.Absent"], "optim: cannot import torch.optim.Absent"),
        (["data.train=clean", "data.train=other"], r"data.train=\[a,b\]"),
        (["logger=[wandb,mlflow]"], "list them in trainer.logger"),
        (["experiment=digit"], "Did you mean digits"),
        (["optim.lr=${nothing}"], "nothing"),
        ({"optim.lrr": 1}, "Did you mean optim.lr"),
        ({"heads": "ctc", "model.transducer.joint.dim": 8}, "no effect"),
        ({"trainer.callbacks": [object()]}, "go in the arguments callbacks="),
        ({"logger": object()}, "and loggers="),
        ({"run_dir": __file__}, "is a file"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(UserError, match=message):
        run_config("train", overrides, optional=PLACES)


def test_one_string_is_not_a_list_of_overrides():
    with pytest.raises(UserError, match="Give a list"):
        run_config("train", "seed=1")


def test_the_callers_hydra_is_left_as_it_was(tmp_path):
    (tmp_path / "own.yaml").write_text("rate: 0.5\nasr:\n  optim:\n    lr: ${rate}\n")
    config_of()
    assert not GlobalHydra.instance().is_initialized()
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.2"):
        section = hydra.compose("own").asr
        assert run_config("train", section, optional=PLACES)["optim"]["lr"] == 0.5
        assert hydra.compose("own").rate == 0.5
        assert str(hydra.version.getbase()) == "1.2"


def test_it_works_inside_a_hydra_app_and_without_torch(tmp_path):
    (tmp_path / "app.py").write_text(
        """import sys, hydra
from asrkit.config.run import run_config

@hydra.main(None, version_base="1.3")
def main(config):
    seed = run_config("train", config, optional=["run_dir", "data.train", "data.val"])["seed"]
    print("seed", seed, "torch" in sys.modules)

main()
"""
    )
    command = [sys.executable, "app.py", "-m", "+seed=1,2"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    lines = [line for line in output.stdout.splitlines() if line.startswith("seed")]
    assert lines == ["seed 1 False", "seed 2 False"]
