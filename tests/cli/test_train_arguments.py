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
        ("lr=1", "Did you mean optim.lr?"),
        ("trainer.batch_duration=9", "Did you mean data.batch_duration?"),
        ("+trainer.max_step=1", "Did you mean trainer.max_steps?"),
        ("+model.encoder.layer=1", "Did you mean model.encoder.layers?"),
        ("+model.encodr.dim=1", "Did you mean model.encoder?"),
        ("+sed=1", "Did you mean seed?"),
        ("experiment=digit", "Did you mean digits?"),
        ("experment=digits", "Did you mean experiment?"),
        ("optim.lr=fast", "optim.lr cannot be 'fast'"),
        ("optim.lr=1,2", "--multirun"),
        ("optim.lr=${nothing}", "nothing"),
        ("optim.betas=[0.9]", "two numbers"),
        ("seed=-1", "seed cannot be -1"),
        ("data.batch_duration=0", "above 0"),
        ("data.max_duration=0.2", "no usable utterance"),
        ("data.train=absent.jsonl", "absent.jsonl"),
        ("data.val=[]", "at least one"),
        ("model.encoder.heads=3", "multiple of heads"),
        ("model.encoder.kernel=8", "odd"),
        ("model.ctc._target_=absent.Head", "cannot import"),
        ("tokenizer.path=given.model", "tokenizer.size has no effect"),
        ("loss.backend=nunba", "Did you mean numba?"),
        ("loss.sigma=0.1", "no effect"),
        ("+loss.omega=0.1", "without a tdt head"),
        ("model.transducer.joint.durations=[1,2]", "include 0 and 1"),
        ("loss.backend=cuda", "NVIDIA GPUs only"),
        ("schedule.warmup=-1", "0 or more"),
        ("trainer.precision=8", "bf16-mixed"),
        ("trainer.max_steps=-1", "max_epochs or max_steps"),
        ("stray", "stray"),
    ],
)
def test_a_refused_start_says_why_and_leaves_no_run(train, tmp_path, override, phrase):
    assert_refused(train(override), phrase)
    assert not list(tmp_path.iterdir())


def test_a_key_that_would_do_nothing_is_refused(train):
    assert_refused(train("heads=ctc", "loss.ctc_weight=0.5"), "no effect")
    assert_refused(train("heads=ctc", "+loss.fastemit=0.5"), "no effect")
    assert_refused(train("tokenizer.kind=char", "tokenizer.size=9"), "no effect")
    every = ["trainer.val_check_interval=5", "trainer.check_val_every_n_epoch=2"]
    assert_refused(train(*every), "no effect")
    assert_refused(train("data.train=clean", "data.train=other"), "data.train=[a,b]")
    assert_refused(train("schedule=noam", "schedule.floor=0.5"), "no effect")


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


@pytest.mark.parametrize("experiment", ["an4", "digits"])
@pytest.mark.parametrize("choice", ["heads=ctc", "heads=tdt", "schedule=noam", "optim=novograd"])
def test_a_recipe_takes_any_other_group(cli, speech, tmp_path, experiment, choice):
    places = [f"data.train={speech}", f"data.val={speech}", f"run_dir={tmp_path}"]
    result = cli("train", f"experiment={experiment}", choice, *places, "trainer.max_steps=1")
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
    assert cli(*sweep, "trainer.max_steps=1").stderr.count("Continuing from step 0") == 2
