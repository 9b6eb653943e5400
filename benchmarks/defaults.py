"""Train with nothing but data and a time, and tabulate the dev error of each run's best model.

    python -m benchmarks.defaults DATA_FOLDER FOLDER --minutes N [--only VARIANT...] [--seeds N]

Each variant takes one rule back, or tries what the rules leave out. Only `defaults` has several
seeds. The error is the default head's, with greedy search: CER on natural speech, and WER on the
closed sets of words. FOLDER keeps the runs, so the same command again resumes them.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import median_and_range, table
from benchmarks.processes import asrkit


class Corpus(NamedTuple):
    train: str
    dev: str
    rate: str


CORPORA = {
    "malayalam": Corpus("malayalam/train.jsonl", "malayalam/dev.jsonl", "cer"),
    "librispeech": Corpus("librispeech/speakers-a.jsonl", "librispeech/speakers-b.jsonl", "cer"),
    "an4": Corpus("an4/train.jsonl", "an4/dev.jsonl", "wer"),
    "digits": Corpus("digits/train", "digits/dev", "wer"),
}
VARIANTS = {
    "defaults": "",
    "plain": "experiment=plain trainer.max_epochs=null",
    "size": "size=small",
    "vocabulary": "tokenizer.kind=bpe",
    "subsampling": "model.encoder.subsampling=8",
    "batch": "data.batch_duration=120",
    "rate": "optim.lr=0.002 optim.weight_decay=0.1 schedule.warmup=0.1",
    "masks": "model.augment.time_masks=2 model.augment.frequency_masks=2",
    "perturbation": "data.augment.speeds=[1.0] model.augment.time_stretch=0 "
    "model.augment.frequency_warp=0 model.augment.frequency_gain=0",
    "joining": "data.augment.join_share=0",
    "regularizers": "loss.intermediate_ctc=0 model.encoder.dropout=0.1 "
    "model.encoder.attention_dropout=0.1",
    "always_joining": "data.augment.join_share=0.3",
    "stateless": "predictor=stateless",
    "ema": "ema.decay=0.995",
}


def train_and_score(options: argparse.Namespace, variant: str, name: str, seed: int) -> float:
    corpus, run = CORPORA[name], options.folder / f"{name}-{variant}-{seed}"
    train, dev = options.data / corpus.train, options.data / corpus.dev
    keys = f"data.train={train}", f"data.val={dev}", f"run_dir={run}", f"seed={seed}"
    time = f"trainer.max_time=00:00:00:{round(60 * options.minutes)}"
    asrkit("train", *keys, time, *options.keys, *VARIANTS[variant].split())
    result = json.loads(asrkit("evaluate", run, dev, "--json"))
    print(run.name, result["head"], result[corpus.rate], file=sys.stderr, flush=True)
    return 100 * result[corpus.rate]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=[*VARIANTS])
    parser.add_argument("--corpora", nargs="+", choices=CORPORA, default=[*CORPORA])
    parser.add_argument("--keys", nargs="+", metavar="KEY=VALUE", default=[], help="for every run")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; set OMP_NUM_THREADS")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {
            (variant, name): [
                pool.submit(train_and_score, options, variant, name, seed)
                for seed in range(options.seeds if variant == "defaults" else 1)
            ]
            for variant in options.only
            for name in options.corpora
        }
    rows = [["variant", *(f"{name}, {CORPORA[name].rate.upper()}" for name in options.corpora)]]
    for variant in options.only:
        rates = ([run.result() for run in runs[variant, name]] for name in options.corpora)
        rows.append([variant, *map(median_and_range, rates)])
    print(table(rows))


if __name__ == "__main__":
    main()
