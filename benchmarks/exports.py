"""Do the real Transformers and the real NeMo load our exports, and give our text?

    python -m benchmarks.exports DATA MODEL... [--utterances N] [--noise LEVEL] [--nemo-python P]

Each MODEL is exported to each format that can hold it, and each head transcribes the first
utterances of DATA. The export is also opened again, and compared with MODEL. --noise adds white
noise of that deviation, which fills the bands that telephone speech leaves empty.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers

from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus
from asrkit.export.formats import FORMATS, export_model, with_heads
from asrkit.inference.options import Decoding
from asrkit.inference.recognizer import Recognizer
from benchmarks.measure import table


def in_asrkit(bundle: ModelBundle, head: str | None, clips: list[np.ndarray]) -> list[str]:
    recognizer = Recognizer(bundle, torch.device("cpu"), Decoding(head=head))
    results = recognizer.transcribe(clips, sample_rate=bundle.model.sample_rate)
    return [result.text for result in results]


def in_transformers(folder: Path, clips: list[np.ndarray]) -> list[str]:
    pipeline = transformers.pipeline("automatic-speech-recognition", str(folder), device="cpu")
    return [pipeline(clip)["text"] for clip in clips]


def in_nemo(
    python: str, exports: list[tuple[Path, list[str]]], clips: list[np.ndarray], rate: int
) -> list[list[str]]:
    """For each file and each of its heads. NeMo takes a minute to import, so it does so once."""
    with tempfile.TemporaryDirectory() as scratch:
        files = [f"{scratch}/{number}.wav" for number in range(len(clips))]
        for file, clip in zip(files, clips, strict=True):
            soundfile.write(file, clip, rate, "FLOAT")
        job = Path(scratch, "job.json")
        job.write_text(json.dumps({"audio": files, "models": exports}, default=str))
        subprocess.run([python, "-m", "benchmarks.nemo_transcribe", job], check=True)
        return json.loads(job.with_name("texts.json").read_text())


def is_same_model(first: ModelBundle, second: ModelBundle, texts: list[str]) -> bool:
    """Transformers stores no window or mel filters, so those may differ by rounding."""
    one, other = first.model.state_dict(), second.model.state_dict()
    tokens = [*map(first.tokenizer.encode, texts)]
    return (
        one.keys() == other.keys()
        and all(
            torch.allclose(x, other[name], atol=1e-6)
            if name.startswith("features.")
            else x.equal(other[name])
            for name, x in one.items()
        )
        and first.tokenizer.pieces == second.tokenizer.pieces
        and tokens == [*map(second.tokenizer.encode, texts)]
        and [*map(first.tokenizer.decode, tokens)] == [*map(second.tokenizer.decode, tokens)]
    )


def agreement(own: list[str], theirs: list[str]) -> str:
    for first, second in zip(own, theirs, strict=True):
        if first != second:
            print(f"asrkit: {first}\ntheirs: {second}", file=sys.stderr)
    words = len(" ".join(own).split())
    return f"{sum(map(str.__eq__, own, theirs))} of {len(own)} ({words} words)"


def compare(options: argparse.Namespace, scratch: Path) -> Iterator[list[str]]:
    utterances = [*islice(open_corpus(options.data), options.utterances)]
    references, random = [utterance.text for utterance in utterances], np.random.default_rng(0)
    rate = load_bundle(options.models[0]).model.sample_rate
    clips = [load_audio(utterance, rate) for utterance in utterances]
    clips = [x + options.noise * random.standard_normal(len(x), np.float32) for x in clips]
    nemo_files, nemo_rows = [], []
    for number, model in enumerate(options.models):
        bundle, name = load_bundle(model), Path(model).stem
        if bundle.model.sample_rate != rate:
            sys.exit(f"error: {model} has another sample rate than the first. Run it alone.")
        own = {head: in_asrkit(bundle, head, clips) for head in bundle.model.heads}
        for head, texts in own.items():
            part, folder = with_heads(bundle, [head]), scratch / f"{number}-{head}"
            if obstacles := FORMATS["transformers"].obstacles(part):
                yield [name, head, "Transformers", f"refused: {obstacles[0]}", ""]
                continue
            export_model(bundle, folder, FORMATS["transformers"], head)
            same = is_same_model(part, load_bundle(folder), references)
            found = in_transformers(folder, clips)
            yield [name, head, "Transformers", agreement(texts, found), str(same)]
        if obstacles := FORMATS["nemo"].obstacles(bundle):
            yield [name, "", "NeMo", f"refused: {obstacles[0]}", ""]
            continue
        export_model(bundle, file := scratch / f"{number}.nemo", FORMATS["nemo"], None)
        same = is_same_model(bundle, load_bundle(file), references)
        nemo_files.append((file, bundle.model.heads))
        nemo_rows += [(name, head, texts, same) for head, texts in own.items()]
    by_nemo = in_nemo(options.nemo_python, nemo_files, clips, rate)
    for (name, head, texts, same), found in zip(nemo_rows, by_nemo, strict=True):
        yield [name, head, "NeMo", agreement(texts, found), str(same)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("models", metavar="MODEL", nargs="+")
    parser.add_argument("--utterances", type=int, default=10)
    parser.add_argument("--noise", type=float, default=0.0)
    meaning = "an interpreter that has NeMo; else NeMo gets an environment of its own"
    parser.add_argument("--nemo-python", default=sys.executable, help=meaning)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [*compare(options, Path(scratch))]
    print(table([["model", "head", "library", "same text", "same when opened again"], *rows]))


if __name__ == "__main__":
    main()
