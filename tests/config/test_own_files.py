"""Configs of the user's own, and the limits on any YAML."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from asrkit.config.run import run_config
from asrkit.errors import UserError
from asrkit.plain_yaml import load_yaml
from tests.helpers import assert_refused

START = "defaults: [train, _self_]\n"


def levels(first, other):
    """Twelve levels, each of which holds the one before nine times."""
    lines = [f"a{n + 1}: &a{n + 1} {other.replace('N', str(n))}" for n in range(12)]
    return "\n".join([f"a0: &a0 {first}", *lines])


ALIASES = levels("[1]", f"[{'*aN,' * 9}]")


@pytest.fixture
def show(cli, tmp_path):
    def run(files, name="own", *arguments):
        for file, content in files.items():
            (tmp_path / file).parent.mkdir(exist_ok=True)
            (tmp_path / file).write_bytes(content if type(content) is bytes else content.encode())
        return cli("train", "-cd", tmp_path, "-cn", name, *arguments, "--cfg", "job", "--resolve")

    return run


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"{START}# café".encode("latin-1"), "own.yaml:2: the config is not in UTF-8"),
        (START.encode("utf-16"), "not in UTF-8"),
        ("defaults: [own]", "own includes itself"),
        ("defaults: [train, other]", "includes itself"),
        ("seed: 1", "has no defaults list"),
        ("defaults: [_self_]", "heads= chooses from a group that the config's defaults list lacks"),
        ("defaults: train", "defaults must be a list"),
        ("3", "holds no keys"),
        (f"{START}a: [1\nb: 2", "at line 2"),
        (START + ALIASES, "its aliases expand it"),
        (START + levels("{a: 1}", f"{{<<: [{'*aN,' * 9}]}}"), "its aliases expand it"),
        (f"{START}a: &a [*a]", "its aliases expand it"),
        (START + levels("x", f"x{'${aN}' * 9}"), "its interpolations expand it"),
        (START + levels("x", str(["${..aN}"] * 9)), "its interpolations expand it"),
        (f"{START}a: {'[' * 60}{']' * 60}", "nests over 50 deep"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_a_bad_config_is_refused_with_its_cause(show, content, cause):
    files = {"own.yaml": content, "other.yaml": "defaults: [own]"}
    assert_refused(show(files, "own", "heads=ctc"), cause)


def test_a_file_of_a_group_is_checked_too(show):
    assert_refused(
        show({"size/own.yaml": ALIASES}, "train", "size=own"), "size/own.yaml", "aliases"
    )


@pytest.mark.parametrize("name", ["own", "own.yml"])
def test_a_yml_file_with_ordinary_aliases_and_interpolations_works(show, name):
    files = {
        "own.yml": f"\ufeff{START}rate: 0.5\ndata: {{train: &both [a, b], val: *both}}",
        "optim/own.yml": "rate: ${rate}",
    }
    config = yaml.safe_load(show(files, name, "optim=own", "run_dir=r").stdout)
    assert (config["data"]["val"], config["optim"]) == (["a", "b"], {"rate": 0.5})


def test_a_config_that_ours_hides_is_named(show):
    assert "train.yaml is not read" in show({"train.yaml": "seed: 5"}, "train").stderr


def test_overrides_cannot_expand_without_end():
    overrides = ["+a0=x", *(f"+a{n + 1}={f'${{a{n}}}' * 9}" for n in range(12))]
    with pytest.raises(UserError, match="interpolations expand"):
        run_config("train", overrides)


def test_a_large_vocabulary_may_be_aliased_as_nemo_does():
    pieces = [f"piece{n}" for n in range(4000)]
    config = {"labels": pieces, "joint": {"vocabulary": pieces}, "ctc": {"vocabulary": pieces}}
    config |= dict.fromkeys(map(str, range(100)), [70, 13])  # noqa: RUF024
    assert (text := yaml.safe_dump(config)).count("*id") == 101
    assert load_yaml(text) == config


@given(st.text("ab1 \n:-[]{},&*!<'\"", max_size=30))
def test_any_text_is_loaded_or_is_a_yaml_error(text):
    try:
        loaded = load_yaml(text)
    except yaml.YAMLError:
        return
    assert loaded == yaml.safe_load(text)
