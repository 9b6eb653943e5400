"""A corpus joined into one recording, with every other utterance quieter, beside its clips alone.

    python -m benchmarks.quiet_speaker MODEL DATA [--down 0 30] [KEY=VALUE...]

Each WER is that of `asrkit evaluate`, without case and punctuation.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from asrkit.data.audio.loading import load_audio, native_rate
from asrkit.data.corpus import Corpus
from asrkit.data.index import open_corpus
from benchmarks.measure import table


def write_joined(corpus: Corpus, down: float, folder: Path) -> Path:
    """A manifest of one row, whose 16-bit audio has each second utterance `down` dB lower."""
    rate, manifest = native_rate(corpus[0]), folder / f"{down}.jsonl"
    clips = [load_audio(x, rate) * 10 ** (-down * (n % 2) / 20) for n, x in enumerate(corpus)]
    soundfile.write(folder / f"{down}.flac", np.concatenate(clips), rate)
    row = {"audio_filepath": f"{down}.flac", "text": " ".join(x.text for x in corpus)}
    manifest.write_text(json.dumps(row))
    return manifest


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("keys", metavar="KEY=VALUE", nargs="*")
    parser.add_argument("--down", type=float, nargs="+", default=[0, 30], metavar="DB")
    options = parser.parse_intermixed_args()
    corpus = open_corpus(options.data)
    with tempfile.TemporaryDirectory() as folder:
        joined = [write_joined(corpus, down, Path(folder)) for down in options.down]
        command = [sys.executable, "-m", "asrkit", "evaluate", options.model, options.data, *joined]
        keys = ["--json", "scoring.normalize=[case,punctuation]", *options.keys]
        lines = subprocess.check_output([*command, *keys]).splitlines()
    names = ["the clips alone", *(f"joined, {down:g} dB down" for down in options.down)]
    rates = [f"{json.loads(line)['normalized']['wer']:.2%}" for line in lines]
    print(table([["audio", "WER"], *map(list, zip(names, rates, strict=True))]))


if __name__ == "__main__":
    main()
