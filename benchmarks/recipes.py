"""Train variants of a recipe, and tabulate the dev WER of each one's last model.

    python -m benchmarks.recipes FOLDER --common 'KEY=VALUE...' [--seeds N] [--jobs N] VARIANT...

A VARIANT is some overrides in one argument, or '' for none. --common names at least the experiment
and the data. With several seeds, the table has their median and range. FOLDER keeps the runs, so
the same command again resumes them.
"""

import argparse
import json
import re
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import yaml

from benchmarks.measure import median_and_range, table
from benchmarks.processes import asrkit

HEADS = ("transducer", "ctc")


def train_and_score(options: argparse.Namespace, variant: str, seed: int) -> list[float]:
    """Seconds, and each head's WER in percent."""
    run = options.folder / re.sub(r"[^\w=.]+", "_", f"{variant} seed={seed}".strip())[-200:]
    started = time.perf_counter()
    asrkit("train", *shlex.split(f"{options.common} {variant}"), f"seed={seed}", f"run_dir={run}")
    figures = [time.perf_counter() - started]
    dev = yaml.safe_load((run / "config.yaml").read_text())["data"]["val"]
    for head in HEADS:
        keys = f"decoding.head={head}", f"decoding.beam={options.beam}"
        result = json.loads(asrkit("evaluate", run / "last.safetensors", dev, "--json", *keys))
        figures.append(100 * result["wer"])
    print(run.name, *(f"{figure:.1f}" for figure in figures), file=sys.stderr, flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("variants", nargs="+", metavar="VARIANT")
    parser.add_argument("--common", required=True)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--beam", type=int, default=4)
    options = parser.parse_intermixed_args()
    cases = [*product(options.variants, range(options.seeds))]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = [*pool.map(lambda case: train_and_score(options, *case), cases)]
    rows = [["variant", "s", *HEADS]]
    for number, variant in enumerate(options.variants):
        seconds, *by_head = zip(*results[number * options.seeds :][: options.seeds], strict=True)
        rows.append([variant or "as it is", f"{max(seconds):.0f}", *map(median_and_range, by_head)])
    print(table(rows))


if __name__ == "__main__":
    main()
