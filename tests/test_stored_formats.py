"""Files that earlier releases wrote must open whole. Add a folder for each new format version."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from asrkit.checkpoint.load import load_bundle
from asrkit.types import Padded
from tests.training.test_train import metrics

FOLDERS = sorted(Path(__file__).with_name("stored").iterdir())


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


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_run_continues_under_the_settings_that_started_it(folder, train, speech, tmp_path):
    run = shutil.copytree(folder, tmp_path / "run")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("/corpus", str(speech.parent)))
    result = train("optim=adamw", "model.augment.time_masks=10", "trainer.max_steps=6")
    assert "Continuing from step 3." in result.stderr, result.stderr
    assert [row["step"] for row in metrics(run)] == ["1", "3", "4", "6"]
