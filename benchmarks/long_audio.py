"""An hour made by joining a corpus's utterances, through `asrkit transcribe` and through a stream.

    python -m benchmarks.long_audio DATA [--model MODEL --window SECONDS] [--streaming MODEL]

With --model: the WER and peak memory beside those of six minutes, and how far the words of the
utterance at minute 50 are from their times when it is transcribed alone.
With --streaming: the time for each chunk, and the memory, through the hour.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import jiwer
import numpy as np
import soundfile

import asrkit
from asrkit.data.audio.loading import load_audio, native_rate
from asrkit.data.corpus import Corpus
from asrkit.data.index import open_corpus
from asrkit.data.records import Utterance
from benchmarks.measure import table
from benchmarks.processes import usage_of


def joined(corpus: Corpus, minutes: int) -> Iterator[tuple[float, Utterance, np.ndarray]]:
    """Each utterance with its start and its samples, at the first one's rate."""
    rate, start = native_rate(corpus[0]), 0
    for utterance, samples in cycle((u, load_audio(u, rate)) for u in corpus):
        if start >= 60 * minutes * rate:
            return
        yield start / rate, utterance, samples
        start += len(samples)


def transcribed(model: str, path: object, *keys: str) -> tuple[list[dict], float]:
    return peak_of("transcribe", model, path, "--format=jsonl", *keys)


def peak_of(*arguments: object) -> tuple[list[dict], float]:
    """A command's lines of JSON, and its peak memory in MB."""
    command = [sys.executable, "-m", "asrkit", *map(str, arguments)]
    # From a small process of its own: Linux counts a parent's peak as its child's too.
    report = "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    script = f"import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); {report}"
    *lines, peak = subprocess.check_output([sys.executable, "-c", script, *command]).splitlines()
    return [*map(json.loads, lines)], int(peak) * 1024 / 1e6


def offline(corpus: Corpus, model: str, window: float, folder: Path) -> str:
    results, peak = transcribed(model, corpus.path)
    alone = {result["id"]: result for result in results}
    wer = jiwer.wer([u.text for u in corpus], [result["text"] for result in results])
    rows = [["audio", "WER", "peak MB", "s"], ["its utterances", f"{wer:.2%}", f"{peak:.0f}", "-"]]
    for minutes in (6, 60):
        parts, path = [*joined(corpus, minutes)], folder / "long.flac"
        soundfile.write(path, np.concatenate([x for *_, x in parts]), native_rate(corpus[0]))
        started = time.perf_counter()
        [result], peak = transcribed(model, path, f"decoding.window={window}")
        taken = time.perf_counter() - started
        wer = jiwer.wer(" ".join(u.text for _, u, _ in parts), result["text"])
        rows.append([f"{minutes} minutes", f"{wer:.2%}", f"{peak:.0f}", f"{taken:.0f}"])
    start, utterance = next((start, u) for start, u, _ in parts if start >= 50 * 60)
    shifts = [
        min(
            abs(w["start"] - start - own["start"])
            for w in result["words"]
            if w["word"] == own["word"]
        )
        for own in alone[utterance.id]["words"]
    ]
    return f"{table(rows)}\n\nThe {len(shifts)} words at minute 50 are within {max(shifts):.3f} s."


def streaming(corpus: Corpus, model: str) -> str:
    rate = native_rate(corpus[0])
    stream = asrkit.load(model, device="cpu").stream(sample_rate=rate)
    chunk = stream.encoder.chunk * stream.model.frame_seconds
    rows, mark, taken = [["minute", f"ms for each chunk of {chunk:.2f} s", "MB"]], 0, 0.0
    for start, _, samples in joined(corpus, 61):
        if start >= mark + 600:
            mark += 600
            rows.append(
                [
                    f"{mark // 60}",
                    f"{1e3 * taken * chunk / 600:.2f}",
                    f"{usage_of(os.getpid()).megabytes:.0f}",
                ]
            )
            taken = 0.0
        started = time.perf_counter()
        for piece in np.split(samples, range(rate // 10, len(samples), rate // 10)):
            stream.feed(piece)
        taken += time.perf_counter() - started
    return table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--model")
    parser.add_argument("--window", type=float, default=6)
    parser.add_argument("--streaming", metavar="MODEL")
    options = parser.parse_args()
    if not (options.model or options.streaming):
        parser.error("give --model, --streaming or both")
    corpus = open_corpus(options.data)
    if options.model:
        with tempfile.TemporaryDirectory() as folder:
            print(offline(corpus, options.model, options.window, Path(folder)), end="\n\n")
    if options.streaming:
        print(streaming(corpus, options.streaming))


if __name__ == "__main__":
    main()
