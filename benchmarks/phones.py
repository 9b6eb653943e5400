"""Train the digits recipe on phones, with CTC and with OTC, and tabulate the dev WER and PER.

    python -m benchmarks.phones FOLDER DIGITS [--seeds N] [RUN...] [KEY=VALUE...]

DIGITS holds the Kaldi folders `train` and `dev`. A RUN is one of:

  ctc, otc          the recipe with a CTC head, a lexicon of the ten words, and that loss
  ctc-ssl, otc-ssl  the same on the third layer of facebook/wav2vec2-base-960h. The Kaldi folders
                    have a matrix for each whole recording, `segments` in random order, and no audio
  ctc-ssl-flawed, otc-ssl-flawed
                    those with half of the training words spoilt, as in benchmarks.flawed_text

FOLDER keeps the features and the runs, so the same command again resumes.
"""

import argparse
import json
import random
import shutil
from pathlib import Path

import kaldi_native_io
import soundfile

from benchmarks.flawed_text import spoilt
from benchmarks.measure import median_and_range, table
from benchmarks.processes import asrkit
from benchmarks.stored_features import Wav2Vec2

RUNS = [loss + data for data in ("", "-ssl", "-ssl-flawed") for loss in ("ctc", "otc")]
SSL_LAYERS = 3
LEXICON = """\
!SIL SIL
<UNK> SPN
ZERO Z IH R OW
ZERO Z IY R OW
ONE W AH N
ONE HH W AH N
TWO T UW
THREE TH R IY
FOUR F AO R
FIVE F AY V
SIX S IH K S
SEVEN S EH V AH N
EIGHT EY T
NINE N AY N
"""


def with_ssl_features(source: Path, folder: Path) -> Path:
    """A copy of the Kaldi folder `source`, whose features are computed the first time."""
    if (folder / "segments").exists():
        return folder
    folder.mkdir(exist_ok=True)
    extractor = Wav2Vec2()
    del extractor.model.encoder.layers[SSL_LAYERS:]
    with kaldi_native_io.FloatMatrixWriter(f"ark,scp:{folder}/feats.ark,{folder}/feats.scp") as ark:
        for recording, file in map(str.split, (source / "wav.scp").read_text().splitlines()):
            ark.write(recording, extractor.extract(*soundfile.read(source / file, dtype="float32")))
    (folder / "frame_shift").write_text(f"{extractor.frame_shift}\n")
    for name in ("text", "utt2spk"):
        shutil.copyfile(source / name, folder / name)
    segments = (source / "segments").read_text().splitlines(keepends=True)
    random.Random(0).shuffle(segments)
    (folder / "segments").write_text("".join(segments))
    return folder


def with_flawed_text(source: Path, folder: Path, seed: int) -> Path:
    """A copy of the Kaldi folder `source` that shares its archive."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.ark"), dirs_exist_ok=True)
    rows = [line.split(maxsplit=1) for line in (source / "text").read_text().splitlines()]
    vocabulary, draws = sorted({x for _, text in rows for x in text.split()}), random.Random(seed)
    lines = (f"{name} {spoilt(text, vocabulary, draws)}\n" for name, text in rows)
    (folder / "text").write_text("".join(lines))
    return folder


def train_and_score(
    folder: Path, digits: Path, name: str, seed: int, overrides: list[str]
) -> tuple[float, float]:
    """The last model's WER and PER, in percent."""
    train, dev = digits / "train", digits / "dev"
    keys = ["heads=ctc", f"tokenizer.lexicon={folder / 'lexicon.txt'}", f"loss.otc={'otc' in name}"]
    if "ssl" in name:
        keys.append("features=precomputed")
        train, dev = (with_ssl_features(x, folder / f"ssl-{x.name}") for x in (train, dev))
    if "flawed" in name:
        train = with_flawed_text(train, folder / f"flawed-{seed}", seed)
    run = folder / f"{name}-{seed}"
    keys += [f"data.train={train}", f"data.val={dev}", f"seed={seed}", f"run_dir={run}"]
    asrkit("train", "experiment=digits", *keys, *overrides)
    scores = json.loads(asrkit("evaluate", run / "last.safetensors", dev, "--json"))
    return 100 * scores["wer"], 100 * scores["per"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("digits", type=Path, metavar="DIGITS")
    parser.add_argument("words", nargs="*", metavar="RUN")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_intermixed_args()
    overrides = [word for word in options.words if "=" in word]
    names = [word for word in options.words if "=" not in word] or RUNS
    if unknown := set(names) - set(RUNS):
        parser.error(f"there is no run {min(unknown)}")
    folder, digits = options.folder.resolve(), options.digits.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "lexicon.txt").write_text(LEXICON)
    rows = [["run", "WER", "PER"]]
    for name in names:
        seeds = range(options.seeds)
        results = [train_and_score(folder, digits, name, seed, overrides) for seed in seeds]
        rows.append([name, *map(median_and_range, zip(*results, strict=True))])
    print(table(rows))


if __name__ == "__main__":
    main()
