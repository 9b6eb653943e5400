"""Train the digits recipe on audio and on stored features, and tabulate the dev WER.

    python -m benchmarks.stored_features FOLDER DIGITS [--seeds N] [INPUT...]

DIGITS holds the Kaldi folders `train` and `dev`. An INPUT is one of:

  audio            the recipe as it is, with its speed perturbation and gain
  fbank            lhotse's filterbanks at its defaults (80 bins, 10 ms, lilcom), a cut an utterance
  fbank-perturbed  the same, with copies of the training set at speeds 0.9 and 1.1
  wav2vec2         the last layer of facebook/wav2vec2-base-960h (768 wide, 20 ms, numpy), a cut a
                   recording, never trimmed to its supervisions

The cuts are written without their recordings, so no run on features can reach the audio. FOLDER
keeps the features and the runs, so the same command again resumes.
"""

import argparse
import json
import sys
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soxr
import torch
from lhotse import CutSet, Fbank, FbankConfig, LilcomChunkyWriter, NumpyFilesWriter
from lhotse.features import FeatureExtractor
from lhotse.kaldi import load_kaldi_data_dir
from lhotse.utils import compute_num_frames

from benchmarks.measure import median_and_range, table
from benchmarks.processes import asrkit
from benchmarks.recipes import HEADS

INPUTS = ("audio", "fbank", "fbank-perturbed", "wav2vec2")
RATE = 8000  # of the digits


@dataclass
class Wav2Vec2Config:
    model: str = "facebook/wav2vec2-base-960h"
    chunk: int = 750  # frames that are computed at once
    context: int = 25  # frames on each side of a chunk


class Wav2Vec2(FeatureExtractor):
    name, config_type, frame_shift = "wav2vec2", Wav2Vec2Config, 0.02
    RATE, HOP, FIELD = 16000, 320, 400  # in hertz, samples and samples

    def __init__(self) -> None:
        from transformers import Wav2Vec2Model

        super().__init__()
        self.model = Wav2Vec2Model.from_pretrained(self.config.model).eval()

    def feature_dim(self, sampling_rate: int) -> int:
        return self.model.config.hidden_size

    @torch.inference_mode()
    def extract(self, samples: np.ndarray, sampling_rate: int) -> np.ndarray:
        frames = compute_num_frames(samples.size / sampling_rate, self.frame_shift, sampling_rate)
        audio = np.pad(soxr.resample(samples.ravel(), sampling_rate, self.RATE), (0, self.FIELD))
        chunk, context, parts = self.config.chunk, self.config.context, []
        for start in range(0, frames, chunk):
            first, last = max(0, start - context), start + chunk + context
            part = torch.from_numpy(audio[first * self.HOP : last * self.HOP])
            states = self.model(((part - part.mean()) / (part.std() + 1e-7))[None])
            parts.append(states.last_hidden_state[0, start - first :][:chunk])
        return torch.cat(parts)[:frames].numpy()


def stored(folder: Path, digits: Path, name: str, part: str) -> Path:
    """The DATA of one part, whose features are computed the first time."""
    if name == "audio":
        return digits / part
    if (manifest := folder / f"{name}-{part}.jsonl.gz").exists():
        return manifest
    with chdir(digits / part):  # wav.scp's paths are relative
        recordings, supervisions, _ = load_kaldi_data_dir(".", RATE)
    cuts = CutSet.from_manifests(recordings.with_path_prefix(digits / part), supervisions)
    if name == "wav2vec2":
        extractor, writer = Wav2Vec2(), NumpyFilesWriter
    else:
        extractor, writer = Fbank(FbankConfig(sampling_rate=RATE)), LilcomChunkyWriter
        cuts = cuts.trim_to_supervisions(keep_overlapping=False).to_eager()
    if name == "fbank-perturbed" and part == "train":
        cuts = cuts + cuts.perturb_speed(0.9) + cuts.perturb_speed(1.1)
    path = folder / f"{name}-{part}"
    cuts = cuts.compute_and_store_features(extractor, path, storage_type=writer)
    cuts.drop_recordings().to_file(manifest)
    return manifest


def train_and_score(folder: Path, digits: Path, name: str, seed: int) -> list[float]:
    """Each head's WER in percent, of the last model with greedy search."""
    train, dev = (stored(folder, digits, name, part) for part in ("train", "dev"))
    run = folder / f"{name}-{seed}"
    keys = [f"data.train={train}", f"data.val={dev}", f"seed={seed}", f"run_dir={run}"]
    asrkit("train", "experiment=digits", *["features=precomputed"] * (name != "audio"), *keys)
    command = "evaluate", run / "last.safetensors", dev, "--json"
    rates = [100 * json.loads(asrkit(*command, f"decoding.head={x}"))["wer"] for x in HEADS]
    print(run.name, *(f"{rate:.1f}" for rate in rates), file=sys.stderr, flush=True)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("digits", type=Path, metavar="DIGITS")
    parser.add_argument("inputs", nargs="*", metavar="INPUT", default=INPUTS)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_intermixed_args()
    if unknown := set(options.inputs) - set(INPUTS):
        parser.error(f"there is no input {min(unknown)}")
    folder, digits = options.folder.resolve(), options.digits.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    rows = [["input", *HEADS]]
    for name in options.inputs:
        results = [train_and_score(folder, digits, name, seed) for seed in range(options.seeds)]
        rows.append([name, *map(median_and_range, zip(*results, strict=True))])
    print(table(rows))


if __name__ == "__main__":
    main()
