"""`asrkit align` on flawed text, and on one long recording.

    python -m benchmarks.align MODEL DATA [KEY=VALUE...]

With --otc, on DATA's rows: each word is deleted, replaced or followed by another, 4% of the time
each. New words are drawn from the running text, so that most are short and common.

Without it, on DATA's rows joined as one: each word's start against the start that it gets in its
own row. DATA should have between five minutes and an hour.
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from asrkit.data.index import open_corpus
from asrkit.data.readers.nemo import manifest_line
from benchmarks.flawed_text import spoil_words
from benchmarks.measure import table
from benchmarks.processes import asrkit
from benchmarks.segment import join

SHARE_OF_EACH_ERROR = 0.04


def align(options: argparse.Namespace, data: Path, *flags: str) -> list[dict]:
    printed = asrkit("align", options.model, data, *flags, *options.keys)
    return [*map(json.loads, printed.splitlines())]


def marks(options: argparse.Namespace, folder: Path) -> list[list[str]]:
    rows, draws = [*open_corpus(options.data)], random.Random(options.seed)
    running = [word for row in rows for word in row.text.split()]
    texts = [spoil_words(row.text, running, SHARE_OF_EACH_ERROR, draws) for row in rows]
    with (data := folder / "flawed.jsonl").open("wb") as file:
        for row, text in zip(rows, texts, strict=True):
            file.write(manifest_line(row._replace(text=" ".join(x for x, _ in text if x))))
    total, marked = Counter[str](), Counter[str]()
    for text, found in zip(texts, align(options, data, "--otc"), strict=True):
        words, spans = iter(found["words"]), found.get("untranscribed", [])
        starts = [0.0, *(word["start"] for word in found["words"]), np.inf]
        place = 0
        for written, kind in text:
            total[kind] += 1
            if written:
                marked[kind] += "unsupported" in next(words)
                place += 1
            else:  # is there speech without text between its neighbours?
                marked[kind] += any(starts[place] <= x["start"] < starts[place + 1] for x in spans)
    return [[f"{x} words that are marked", f"{marked[x]} of {total[x]}"] for x in sorted(total)]


def long_recording(options: argparse.Namespace, folder: Path) -> list[list[str]]:
    starts = join(open_corpus(options.data), 1, audio := folder / "long.wav")
    row = {"audio_filepath": str(audio), "text": " ".join(x.text for _, x in starts)}
    (data := folder / "long.jsonl").write_text(json.dumps(row) + "\n")
    [whole], apart = align(options, data), align(options, options.data)
    expected = [
        start + word["start"]
        for (start, _), found in zip(starts, apart, strict=False)
        for word in found["words"]
    ]
    shifts = abs(np.array([word["start"] for word in whole["words"]], float) - expected)
    return [
        [f"starts within {x} s, in one recording", f"{(shifts <= x).sum()} of {len(shifts)}"]
        for x in (0.1, 0.5)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("keys", metavar="KEY=VALUE", nargs="*", help="for `asrkit align`")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [*marks(options, Path(folder)), *long_recording(options, Path(folder))]
    print(table([["figure", "value"], *rows]))


if __name__ == "__main__":
    main()
