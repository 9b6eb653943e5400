"""Train with CTC and with OTC, on a corpus's own text and with half of its words spoilt.

    python -m benchmarks.flawed_text FOLDER TRAIN DEV [--seeds N] [--jobs N] [RUN...] [KEY=VALUE...]

A RUN is ctc-clean, otc-clean, ctc-flawed or otc-flawed. The keys name the recipe, such as
experiment=digits, or --config does. One draw for each word deletes it, replaces it or adds a word
after it, each a sixth of the time. New words are drawn uniformly from the corpus's vocabulary. Each
seed spoils other words. FOLDER keeps the runs, so the same command again resumes them.

With --predicted, there is also ctc-pseudo, which trains on a teacher's hypotheses, unfiltered.
"""

import argparse
import csv
import json
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from asrkit.data.index import open_corpus
from asrkit.data.readers.nemo import manifest_line
from benchmarks.measure import median_and_range, table
from benchmarks.processes import asrkit

RUNS = ["ctc-clean", "otc-clean", "ctc-flawed", "otc-flawed"]
SHARE_OF_EACH_ERROR = 1 / 6


def spoil_words(
    text: str, others: list[str], share: float, draws: random.Random
) -> list[tuple[str, str]]:
    """Each word with its kind of error, which has that `share`. A missing word is empty."""
    words = []
    for word in text.split():
        while (other := draws.choice(others)) == word:
            pass
        errors = [[("", "missing")], [(other, "wrong")], [(word, "right"), (other, "extra")]]
        draw = int(draws.random() / share)
        words += errors[draw] if draw < len(errors) else [(word, "right")]
    return words


def spoilt(text: str, vocabulary: list[str], draws: random.Random) -> str:
    return " ".join(x for x, _ in spoil_words(text, vocabulary, SHARE_OF_EACH_ERROR, draws) if x)


def write_pseudo_labels(predicted: Path, file: Path) -> None:
    rows = map(json.loads, predicted.read_bytes().splitlines())
    file.write_text("".join(json.dumps(row | {"text": row["pred_text"]}) + "\n" for row in rows))


def write_spoilt(data: Path, seed: int, file: Path) -> None:
    rows, draws = [*open_corpus(data)], random.Random(seed)
    vocabulary = sorted({word for row in rows for word in row.text.split()})
    flawed = (row._replace(text=spoilt(row.text, vocabulary, draws)) for row in rows)
    file.write_bytes(b"".join(map(manifest_line, flawed)))


def train(options: argparse.Namespace, keys: list[str], name: str, seed: int) -> list[float]:
    """The last model's WER and CER, and the words bypassed near the end, in percent."""
    loss, text = name.split("-")
    own = {"flawed": f"flawed-{seed}.jsonl", "pseudo": "pseudo.jsonl"}
    data = options.folder / own[text] if text in own else options.train
    run = options.folder / f"{name}-{seed}"
    keys = [*keys, f"data.train={data}", f"data.val={options.dev}", f"loss.otc={loss == 'otc'}"]
    recipe = options.config
    flags = ["--config-dir", recipe.parent, "--config-name", recipe.stem] if recipe else []
    command = ["finetune", options.finetune] if options.finetune else ["train", "heads=ctc"]
    asrkit(*command, *flags, *keys, f"seed={seed}", f"run_dir={run}")
    with (run / "metrics.csv").open() as file:
        steps = [*csv.DictReader(file)]
    last = {key: float(x) for step in steps for key, x in step.items() if x}
    shares = [float(x) for step in steps if (x := step.get("train/bypassed_share"))][-10:]
    [cer] = (x for key, x in last.items() if key.endswith("ctc_cer"))
    return [100 * x for x in (last["val/wer"], cer, sum(shares) / max(1, len(shares)))]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("folder", "train", "dev"):
        parser.add_argument(name, type=Path, metavar=name.upper())
    parser.add_argument("words", nargs="*", metavar="RUN")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--config", type=Path, metavar="FILE.yaml", help="a recipe of your own")
    parser.add_argument("--finetune", metavar="MODEL", help="a CTC model to start from")
    parser.add_argument(
        "--predicted", type=Path, help="from `asrkit transcribe TEACHER TRAIN --format manifest`"
    )
    options = parser.parse_intermixed_args()
    keys = [word for word in options.words if "=" in word]
    runs = [*RUNS, "ctc-pseudo"] if options.predicted else RUNS
    names = [word for word in options.words if "=" not in word] or runs
    if unknown := set(names) - set(runs):
        parser.error(f"there is no run {min(unknown)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.predicted:
        write_pseudo_labels(options.predicted, options.folder / "pseudo.jsonl")
    seeds = range(options.seeds)
    for seed in seeds:
        if not (file := options.folder / f"flawed-{seed}.jsonl").exists():
            write_spoilt(options.train, seed, file)
    cases = [*product(names, seeds)]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = dict(zip(cases, pool.map(lambda x: train(options, keys, *x), cases), strict=True))
    rows = [["run", "WER", "CER", "words bypassed"]]
    for name in names:
        columns = zip(*(results[name, seed] for seed in seeds), strict=True)
        rows.append([name, *map(median_and_range, columns)])
    print(table(rows))


if __name__ == "__main__":
    main()
