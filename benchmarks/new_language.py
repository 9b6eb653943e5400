"""Parakeet CTC learns Malayalam by examples/finetune/new_language.yaml, and is scored on English.

    python -m benchmarks.new_language DATA_FOLDER FOLDER [KEY=VALUE...]

DATA_FOLDER holds malayalam/{train,dev}.jsonl and librispeech/{speakers-a,speakers-b,small}.jsonl.
The run replays speakers-a and validates on some of speakers-b, both without the utterances of
small, on which English is judged. It has heard most of small's speakers, so English is also judged
on other utterances of speakers-b. FOLDER keeps the run, so the same command again resumes it.
"""

import argparse
import json
from pathlib import Path

from benchmarks.measure import table
from benchmarks.processes import asrkit

MODEL = "nvidia/parakeet-ctc-0.6b"
RECIPE = (
    *("--config-dir", Path(__file__).parents[1] / "examples/finetune"),
    *("--config-name", "new_language"),
)


def rows_of(manifest: Path) -> list[dict]:
    rows = map(json.loads, manifest.read_text().splitlines())
    return [x | {"audio_filepath": str(manifest.parent / x["audio_filepath"])} for x in rows]


def english(data: Path, folder: Path) -> list[Path]:
    """The manifests to replay, to validate on, and of other speakers to judge on."""
    judged = {row["audio_filepath"] for row in rows_of(data / "small.jsonl")}
    first, second = (
        [
            row
            for row in rows_of(data / f"speakers-{x}.jsonl")
            if row["audio_filepath"] not in judged
        ]
        for x in "ab"
    )
    parts = {"replay": first, "english": second[::16], "other-speakers": second[2::4]}
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in parts.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [folder / f"{name}.jsonl" for name in parts]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    data, run = options.data.resolve(), options.folder / "run"
    replay, validation, others = english(data / "librispeech", options.folder)
    train, dev = (data / f"malayalam/{part}.jsonl" for part in ("train", "dev"))
    places = f"data.train=[{train},{replay}]", f"data.val=[{dev},{validation}]", f"run_dir={run}"
    asrkit("finetune", MODEL, *RECIPE, *places, "data.weights=[2,1]", *options.keys)
    rows = [["model", "Malayalam, CER", "its WER", "small, WER", "other speakers, WER"]]
    for model in (run, MODEL):
        output = asrkit("evaluate", model, dev, data / "librispeech/small.jsonl", others, "--json")
        new, *old = map(json.loads, output.splitlines())
        rates = new["cer"], new["wer"], *(x["wer"] for x in old)
        rows.append([str(model), *(f"{100 * rate:.2f}" for rate in rates)])
    print(table(rows))


if __name__ == "__main__":
    main()
