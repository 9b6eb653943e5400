import shutil

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from asrkit.config.overrides import fix_override
from tests.helpers import ROOT, assert_refused, run_process


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("optim.lrr=1", "Did you mean optim.lr?"),
        ("optim.lr=fast", "optim.lr cannot be 'fast'"),
        ("optim.lr=1,2", "--multirun"),
        ("optim.betas=[0.9]", "two numbers"),
        ("data.max_duration=0.2", "no usable utterance"),
        ("data.train=absent.jsonl", "absent.jsonl"),
        ("model.encoder.kernel=8", "odd"),
        ("tokenizer.path=given.model", "tokenizer.size has no effect"),
        ("loss.backend=cuda", "NVIDIA GPUs only"),
        ("schedule.warmup=-1", "0 or more"),
        ("heads=ctc +loss.fastemit=0.5", "no effect"),
        ("stray", "stray"),
    ],
)
def test_a_refused_start_says_why_and_leaves_no_run(train, tmp_path, override, phrase):
    """One case for each stage of a start. `tests/config` goes through the keys."""
    assert_refused(train(*override.split()), phrase)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_malformed_row_in_a_real_process(train_arguments, speech, tmp_path):
    (manifest := tmp_path / "bad.jsonl").write_text(speech.read_text() + "{oops\n")
    result = run_process(*train_arguments(f"data.train={manifest}"))
    assert_refused(result, f"{manifest}:31")
    assert len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "run").exists()


def test_a_missing_tokenizer(cli, speech, tmp_path):
    places = [f"data.train={speech}", f"data.val={speech}", f"run_dir={tmp_path / 'run'}"]
    assert_refused(cli("train", *places, "tokenizer.path=absent.model"), "absent.model")


def test_missing_keys_are_all_named(cli):
    assert_refused(cli("train", "data.val=x"), "data.train=DATA run_dir=DIR")


@given(st.text("aé /\\~=(){},:;'\"[]#*", min_size=1).filter(lambda p: p[0] not in "['\"~"))
def test_any_path_gets_through_hydras_grammar(path):
    assert OverridesParser.create().parse_override(fix_override(f"run_dir={path}")).value() == path


def test_ordinary_paths_work_as_the_shell_passed_them(train, speech, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    names = ["données=1 (a).jsonl", "a_{0,3}.jsonl", "x,${y}.jsonl"]
    for name in names:
        shutil.copy(speech, name)
    paths = [f"data.train=[~/{names[0]}, {names[1]}]", f"data.val={names[2]}", "run_dir=~/set(1)/é"]
    result = train(*paths)
    assert result.returncode == 0, result.stderr
    data = yaml.safe_load((tmp_path / "set(1)/é/config.yaml").read_text())["data"]
    assert [*data["train"], data["val"]] == [str(tmp_path / name) for name in names]


def test_a_runs_own_config_runs_again_and_leaves_nothing_else(train, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert train("tokenizer.pieces=[<noise>,on]", "trainer.limit_val_batches=0.01").returncode == 0
    assert cli("train", "-cd", tmp_path / "run", "-cn", "config", "run_dir=again").returncode == 0
    first, second = (path.read_bytes() for path in tmp_path.glob("*/best.safetensors"))
    assert (first == second, len(list(tmp_path.iterdir()))) == (True, 2)


def test_cfg_job_prints_the_config_and_one_length_replaces_the_other(cli):
    result = cli("train", "experiment=digits", "--cfg", "job", "trainer.max_epochs=7")
    trainer = yaml.safe_load(result.stdout)["trainer"]
    assert (trainer["max_epochs"], trainer["max_steps"]) == (7, None)


def test_a_recipe_takes_other_groups(cli, speech, tmp_path):
    places = [f"data.train={speech}", f"data.val={speech}", f"run_dir={tmp_path}"]
    groups = ["experiment=digits", "heads=ctc", "schedule=noam", "optim=novograd"]
    result = cli("train", *groups, *places, "trainer.max_steps=1")
    assert result.returncode == 0, result.stderr


def test_the_example_config_trains(cli, speech, tmp_path):
    own = ["--config-dir", ROOT / "examples/own_config", "--config-name", "char_ctc"]
    places = [f"data.train={speech}", f"data.val={speech}", f"run_dir={tmp_path}"]
    result = cli("train", *own, *places, "trainer.max_steps=1")
    assert result.returncode == 0, result.stderr
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert (config["tokenizer"]["kind"], config["model"]["transducer"]) == ("char", None)


@pytest.mark.slow
def test_each_job_of_a_sweep_has_a_folder_and_finds_it_again(cli, speech, tmp_path):
    places = [f"data.train={speech}", f"data.val={speech}", f"run_dir={tmp_path}"]
    sweep = ["train", "-m", "size=tiny", "heads=ctc", *places, "seed=1,2"]
    assert cli(*sweep, "trainer.max_steps=0").returncode == 0
    jobs = sorted(path.parent.name for path in tmp_path.glob("*/last.safetensors"))
    assert jobs == ["heads=ctc,seed=1,size=tiny", "heads=ctc,seed=2,size=tiny"]
    assert cli(*sweep, "trainer.max_steps=1").stderr.count("Resuming from step 0") == 2
