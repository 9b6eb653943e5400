"""The commands that the README and the examples show must run, and the docs' links must hold."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from asrkit.checkpoint.build import build_meta_model
from asrkit.config.composition import compose, resolve
from asrkit.config.overrides import fix_override
from asrkit.data.index import open_corpus
from asrkit.training.config import RunConfig
from asrkit.training.objective import Objective
from tests.checkpoint.transformers_files import write_parakeet
from tests.helpers import ROOT, read_rows

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT = ["trainer.max_steps=2", "data.batch_duration=8", "loss.backend=torch"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


@pytest.mark.parametrize("page", PAGES[:2], ids=["readme", "examples"])
def test_every_command_runs(page, cli, speech, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    if test_data := os.environ.get("ASRKIT_TEST_DATA"):
        Path("model.nemo").symlink_to(ROOT / test_data / "nemo/fastconformer_hybrid.nemo")
    for model in re.findall(r"nvidia/parakeet[\w.-]+", page.read_text()):
        if not Path(model).exists():  # a folder of that name stands in for the hub's model
            write_parakeet(model, "TDT" if "tdt" in model else "CTC", {"num_hidden_layers": 24})
    for name in ("train", "dev", "test"):
        shutil.copy(speech, f"{name}.jsonl")
    shutil.copy(read_rows(speech)[0]["audio_filepath"], "call.wav")
    ran = 0
    for words in commands(page):
        if "model.nemo" in words and not test_data:
            continue
        if words[0] == "asrkit":
            trains = words[1] in ("train", "finetune")
            result = cli(*words[1:], *SHORT[: trains * (2 if "char_ctc" in words else 3)])
        elif words[0] == "python" or words[0].startswith("PYTHONPATH="):
            result = subprocess.run(["env", *words], capture_output=True, text=True)
        else:  # these install, or run the demo and these tests
            assert words[0] in ("scripts/quickstart", "scripts/test", "source")
            continue
        assert result.returncode == 0, (words, result.stderr)
        ran += 1
    for code in blocks(page, "python"):
        subprocess.run([sys.executable, "-c", code], check=True)
    assert ran >= 4


def test_the_way_from_recordings_to_a_model(cli, speech, test_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    recordings = sorted({row.audio for row in open_corpus(test_data / "digits/dev")})
    for folder, recording in zip(["talks", "held-out"], recordings, strict=False):
        Path(folder).mkdir()
        shutil.copy(recording, folder)
    shutil.copy(speech, "test.jsonl")
    teacher = test_data / "nemo/fastconformer_hybrid.nemo"  # which knows the digits
    for words in commands(ROOT / "docs/recordings.md"):
        arguments = [teacher if word.startswith("nvidia/") else word for word in words[1:]]
        result = cli(*arguments, *SHORT[: 2 * (words[1] == "train")])
        assert result.returncode == 0, (words, result.stderr)
    assert read_rows(tmp_path / "train.jsonl")
    assert "student.jsonl less teacher.jsonl" in result.stdout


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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
