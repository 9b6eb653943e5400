"""The commands that the README and the examples show must run, and the docs' links must hold."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from asrkit.checkpoint.build import build_meta_model
from asrkit.checkpoint.load import load_bundle
from asrkit.config.composition import compose, defaults, resolve
from asrkit.config.overrides import fix_override
from asrkit.data.index import open_corpus
from asrkit.settings import flatten
from asrkit.training.config import RunConfig
from asrkit.training.objective import Objective
from tests.checkpoint.transformers_files import TEXT, write_parakeet
from tests.helpers import ROOT, read_rows, write_rows
from tests.pages import blocks, commands, write_users_files

WITH_COMMANDS = ["README.md", "examples/README.md"]
WITH_COMMANDS += ["docs/tutorials/finetune.md", "docs/tutorials/scratch.md"]
PAGES = sorted([*ROOT.glob("*.md"), ROOT / "examples/README.md", *ROOT.glob("docs/**/*.md")])
SHORT = ["trainer.max_steps=2", "data.batch_duration=8"]


def shortened(arguments):
    if any(word.startswith("trainer.max_time=") for word in arguments):
        return [re.sub(r"(?<=max_time=).*", "00:00:00:01", word) for word in arguments]
    return [*arguments, *SHORT] if arguments[0] in ("train", "finetune") else arguments


@pytest.mark.parametrize("name", WITH_COMMANDS)
def test_every_command_runs(name, cli, speech, tmp_path, monkeypatch):
    page = ROOT / name
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    if test_data := os.environ.get("ASRKIT_TEST_DATA"):
        Path("model.nemo").symlink_to(ROOT / test_data / "nemo/fastconformer_hybrid.nemo")
    text = " ".join([TEXT, *(row["text"] for row in read_rows(speech))])
    for model in re.findall(r"nvidia/parakeet[\w.-]+", page.read_text()):
        if not Path(model).exists():  # a folder of that name stands in for the hub's model
            kind = "TDT" if "tdt" in model else "CTC"
            write_parakeet(model, kind, {"num_hidden_layers": 24}, text)
    write_users_files(speech, tmp_path)
    ran = 0
    for words in commands(page):
        if "model.nemo" in words and not test_data:
            continue
        if words[0] == "asrkit":
            result = cli(*shortened(words[1:]))
        else:
            assert words[0] == "python" or words[0].startswith("PYTHONPATH=")
            result = subprocess.run(["env", *words], capture_output=True, text=True)
        assert result.returncode == 0, (words, result.stdout, result.stderr)
        ran += 1
    for code in blocks(page, "python"):
        subprocess.run([sys.executable, "-c", code], check=True)
    assert ran >= 4


def test_the_way_from_recordings_to_a_model(cli, speech, test_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recordings = sorted({row.audio for row in open_corpus(test_data / "digits/dev")})
    for folder, recording in zip(["talks", "held-out"], recordings, strict=False):
        Path(folder).mkdir()
        shutil.copy(recording, folder)
    shutil.copy(speech, "test.jsonl")
    teacher = test_data / "nemo/fastconformer_hybrid.nemo"  # which knows the digits
    for words in commands(ROOT / "docs/recordings.md"):
        arguments = [teacher if word.startswith("nvidia/") else word for word in words[1:]]
        result = cli(*arguments, *(SHORT if words[1] == "train" else []))
        assert result.returncode == 0, (words, result.stderr)
    assert read_rows(tmp_path / "train.jsonl")
    assert "student.jsonl less teacher.jsonl" in result.stdout


def test_the_recipe_for_a_new_language(cli, speech, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    write_parakeet("nvidia/parakeet-ctc-0.6b", "CTC", {"num_hidden_layers": 24})
    Path("recipes").mkdir()
    shutil.copy(ROOT / "examples/finetune/new_language.yaml", "recipes")
    for folder, extra in (("new", " свет"), ("english", "")):
        Path(folder).mkdir()
        rows = [row | {"text": row["text"] + extra} for row in read_rows(speech)]
        for part in ("train", "dev"):
            write_rows(Path(folder, f"{part}.jsonl"), rows)
    [words] = [x for x in commands(ROOT / "docs/finetuning.md") if "new_language" in x]
    result = cli(*words[1:], *SHORT)
    assert result.returncode == 0, result.stderr
    assert "33% of an epoch" in result.stderr
    assert load_bundle("runs/language/last.safetensors").tokenizer.writes("свет")


def test_the_references_are_up_to_date_and_have_every_key():
    pages = runpy.run_path(ROOT / "scripts/make_references")["PAGES"]
    for name, make in pages.items():
        assert (ROOT / "docs" / name).read_text() == make(), "Run scripts/make_references."
    listed = set(re.findall(r"^\| `([\w.]+)` \|", (ROOT / "docs/keys.md").read_text(), re.M))
    names = {path.stem for path in ROOT.glob("configs/*.yaml")} - {"librispeech"}
    keys = {key for name in names for key in flatten(defaults(name))}
    assert {key for key in keys - listed if not key.endswith(("_target_", ".name"))} == set()


@pytest.mark.slow
def test_the_notebook_fine_tunes_and_plots(speech, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    write_parakeet("nvidia/parakeet-ctc-0.6b", "CTC", {"num_hidden_layers": 24})
    for name in ("train", "dev"):
        shutil.copy(speech, f"{name}.jsonl")
    shutil.copy(read_rows(speech)[0]["audio_filepath"], "call.wav")
    notebook = nbformat.read(ROOT / "examples/finetune.ipynb", as_version=4)
    notebook.cells.insert(2, nbformat.v4.new_code_cell("STEPS = 3"))
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any(" at step 3" in output.get("text", "") for output in outputs)
    assert any("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize("recipe", sorted(path.stem for path in ROOT.glob("configs/experiment/*")))
def test_every_recipe_is_a_whole_config(recipe):
    places = "data.train=a", "data.val=b", "run_dir=c"
    config = RunConfig.parse(resolve(compose("train", [f"experiment={recipe}", *places])))
    model = build_meta_model(config.model, config.tokenizer.size)
    assert sum(Objective(config.loss, model).weights.values()) == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_keys_exist(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-")
            for h in re.findall(r"^#+ (.*)", text, re.M)
        ]
        assert not anchor or anchor in headings, (target, anchor)
    for words in commands(page):
        if words[:2] == ["asrkit", "train"] and not any(w.startswith(("-", "[")) for w in words):
            compose("train", [fix_override(word) for word in words[2:] if word != "..."])
