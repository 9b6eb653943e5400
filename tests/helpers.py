"""Small models, and ways to run the command line."""

import copy
import csv
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from asrkit.checkpoint.build import build_model
from asrkit.config.composition import compose, resolve
from tests.processes import LONGEST_COMMAND, run_forked

ROOT = Path(__file__).parents[1]
# A model that takes a step in milliseconds. The torch loss spares each process a compilation.
MICRO = [
    "size=tiny",
    "model.features.mels=16",
    "model.encoder.dim=16",
    "model.encoder.layers=1",
    "model.encoder.heads=2",
    "model.encoder.subsampling_channels=4",
    "model.augment.frequency_width=3",
    "tokenizer.size=40",
    "data.batch_duration=12",
    "data.num_workers=0",
    "trainer.accelerator=cpu",
]
PLAIN = "experiment=plain"  # no default follows the corpus
MICRO_TRANSDUCER = [
    "model.transducer.predictor.dim=8",
    "model.transducer.joint.dim=16",
    "loss.backend=torch",
]


@functools.cache
def _composed_model(*overrides):
    return resolve(compose("train", list(overrides)))["model"]


def model_config(*overrides):
    """Cached, since Hydra takes longer to compose a config than torch to build a micro model."""
    return copy.deepcopy(_composed_model(*overrides))


def micro_model(*overrides, vocabulary_size=12, seed=0):
    torch.manual_seed(seed)
    config = model_config(*MICRO, *MICRO_TRANSDUCER, *overrides)
    return build_model(config, vocabulary_size, trust_code=False).eval()


def command(*arguments):
    return [sys.executable, "-m", "asrkit", *map(str, arguments)]


def run_process(*arguments, cwd=None, fresh=False, **environment):
    """Run a command in a forked process, which starts with its imports done.

    `fresh` takes a new interpreter. So does any variable, since libraries read them on import.
    """
    if not fresh and not environment:
        return run_forked(arguments, cwd)
    return subprocess.run(
        command(*arguments),
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=LONGEST_COMMAND,
        check=False,
    )


def assert_refused(result, *phrases):
    """Exit code 2, and one message that holds each of `phrases`."""
    errors = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert (result.returncode, len(errors), result.stdout) == (2, 1, ""), result.stderr
    assert "Traceback" not in result.stderr
    for phrase in phrases:
        assert str(phrase) in errors[0]


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def metrics(folder):
    """The rows of a run's metrics.csv, by column name."""
    with (folder / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def saved_state(folder):
    return torch.load(folder / "last.ckpt", weights_only=True)["training"]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def texts(corpus):
    return [utterance.text for utterance in corpus]
