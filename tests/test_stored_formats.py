"""Files that earlier releases wrote must open whole. Add a folder for each new format version."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from asrkit.checkpoint.load import load_bundle
from asrkit.types import Padded
from tests.helpers import metrics, read_rows, write_rows

STORED = Path(__file__).with_name("stored")
# Each was stopped at step 3 of 6. `resumed` in its outputs is of the same run, unbroken.
LORA_RUNS = sorted(STORED.glob("*-lora"))
FOLDERS = sorted(set(STORED.glob("version-*")) - set(LORA_RUNS))


def outputs(path):
    bundle = load_bundle(path)
    model, tokens = bundle.model.requires_grad_(False), bundle.tokenizer.encode("turn on the fan")
    noise = (torch.arange(4000) ** 2 % 1009) / 1009 - 0.5
    encoded = model(Padded.stack([noise]))
    frames, prefixes = model.transducer(encoded.values, torch.tensor([tokens]))
    logits = model.transducer.joint(frames[0, -1], prefixes[0, -1])
    return [*tokens, *model.ctc(encoded).values[0, 0].tolist(), *logits.tolist()]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", ["best.safetensors", "last.ckpt"])
def test_a_model_computes_what_it_did(folder, name):
    expected = json.loads((folder / "outputs.json").read_text())
    assert outputs(folder / name) == pytest.approx(expected, abs=1e-3)


def decoder_outputs(path):
    bundle = load_bundle(path)
    prompt = bundle.prompter().prompt({"target_lang": "de"}).tokens
    tokens = [*prompt, *bundle.tokenizer.encode("TURN ON", "de")]
    encoded = bundle.model(Padded.stack([(torch.arange(4000) ** 2 % 1009) / 1009 - 0.5]))
    return [*tokens, *bundle.model.attention(encoded, torch.tensor([tokens]))[0, -1].tolist()]


def test_a_model_file_of_version_2_computes_what_it_did():
    expected = json.loads((STORED / "model-version-2/outputs.json").read_text())
    found = decoder_outputs(STORED / "model-version-2/best.safetensors")
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_run_resumes_under_the_settings_that_started_it(folder, train, speech, tmp_path):
    run = shutil.copytree(folder, tmp_path / "run")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("/corpus", str(speech.parent)))
    result = train("trainer.max_steps=6")
    assert "Resuming from step 3." in result.stderr, result.stderr
    assert "optim.name=adamw (default: muon)" in result.stderr
    assert [row["step"] for row in metrics(run)] == ["1", "3", "4", "6"]


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_run_resumes_without_the_marked_rows_that_it_once_read(
    train, speech, tmp_path, is_edited
):
    run = shutil.copytree(STORED / "version-1", tmp_path / "run")
    first, *others = read_rows(speech)
    marked = write_rows(tmp_path / "marked.jsonl", [first | {"_skipme": True}, *others[is_edited:]])
    config = (run / "config.yaml").read_text().replace("/corpus/dev.jsonl", str(marked))
    (run / "config.yaml").write_text(config.replace("/corpus", str(speech.parent)))
    result = train("trainer.max_steps=6", f"data.train={marked}")
    assert result.returncode == (2 if is_edited else 0), result.stderr
    assert ("accept_changed_data" if is_edited else "From here on it does not") in result.stderr


@pytest.mark.parametrize("folder", LORA_RUNS, ids=lambda folder: folder.name)
def test_a_lora_run_opens_and_resumes_to_the_same_end(folder, cli, speech, tmp_path):
    expected = json.loads((folder / "outputs.json").read_text())
    for name in ("best.safetensors", "last.ckpt"):
        assert outputs(folder / name) == pytest.approx(expected[name], abs=1e-3)
    run, base = shutil.copytree(folder, tmp_path / "run"), tmp_path / "base.safetensors"
    config = (run / "config.yaml").read_text().replace("/tmp/stored/corpus", str(speech.parent))
    (run / "config.yaml").write_text(config.replace("/tmp/stored/base.safetensors", str(base)))
    result = cli(
        *("finetune", base, f"data.train={speech}", f"data.val={speech.parent / 'copy/dev.jsonl'}"),
        *(f"run_dir={run}", "data.batch_duration=12", "data.num_workers=0", "loss.backend=torch"),
        *("trainer.accelerator=cpu", "trainer.max_steps=6", "trainer.val_check_interval=3"),
        *("trainer.log_every_n_steps=1", "finetune.lora_rank=2", "ema.decay=0.5"),
    )
    assert "Resuming from step 3." in result.stderr, result.stderr
    assert outputs(run / "last.safetensors") == pytest.approx(expected["resumed"], abs=1e-3)
