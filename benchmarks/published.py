"""How fast a published model transcribes on the CPU, beside Transformers and onnx-asr.

    python -m benchmarks.published MODEL DATA [--onnx DIR DIR_INT8] [--texts FILE]

From waveforms in memory to greedy text. onnx-asr runs asrkit's own exports, which are made first
unless --onnx names them. Each peer gets clips sorted by length, in the batches that a trial shows
to be its fastest; asrkit keeps its defaults. The systems take turns over asrkit's own batches, so
that a busy moment costs them alike. bfloat16 is left out on a CPU without instructions for it.

The floor is the time of the encoder's linear layers, without padding, at the best rate that any of
asrkit's products reaches on one thread, times the threads.
"""

import argparse
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from asrkit.checkpoint.load import load_bundle
from asrkit.data.sampling.plan import plan_in_length_order
from asrkit.inference.recognizer import Recognizer
from asrkit.metrics.error_counts import Score
from asrkit.nn.cpu import int8, products
from asrkit.text.normalization import Normalizer
from benchmarks.measure import seconds, table
from benchmarks.processes import asrkit
from benchmarks.recognizers import (
    RATE,
    Transcribe,
    fetch_for_transformers,
    in_asrkit,
    in_onnx_asr,
    in_transformers,
    read_speech,
)

BATCH_DURATIONS = (0, 30, 60)  # padded seconds; 0 is each clip alone
Clips = list[np.ndarray]


def batches(clips: Clips, duration: float) -> list[np.ndarray]:
    lengths = np.array([len(clip) / RATE for clip in clips])
    return [*plan_in_length_order(lengths, batch_duration=duration)[:]]


def batched(transcribe: Transcribe, duration: float, clips: Clips) -> list[str]:
    texts = {}
    for rows in batches(clips, duration):
        texts.update(zip(rows.tolist(), transcribe([clips[row] for row in rows]), strict=True))
    return [texts[row] for row in range(len(clips))]


def best_batching(transcribe: Transcribe, parts: list[Clips]) -> float:
    """The time of a padded second, on clips of typical length, times those that DATA would have."""

    def padded(clips: Clips, duration: float) -> int:
        return sum(len(rows) * len(clips[rows[0]]) for rows in batches(clips, duration))

    middle = parts[len(parts) // 2]
    trial = middle[: max(1, max(BATCH_DURATIONS) * RATE // len(middle[len(middle) // 2]))]
    jobs = [partial(batched, transcribe, duration, trial) for duration in BATCH_DURATIONS]
    times = dict(zip(BATCH_DURATIONS, seconds(torch.device("cpu"), 1, *jobs), strict=True))
    return min(times, key=lambda d: times[d] / padded(trial, d) * sum(padded(x, d) for x in parts))


@torch.no_grad()
def product_rates() -> dict[str, float]:
    """Operations a second on one thread, by the type that a system's name ends in."""
    threads, (x, weight) = torch.get_num_threads(), torch.randn(2, 2048, 2048)
    floats = functional.linear, products.by_onednn, products.by_openblas
    steps, scales, _ = int8.quantized(weight)
    jobs = {
        "float32": [partial(product, x, weight, None) for product in floats],
        "int8": [partial(int8.product, x.abs().byte(), int8.pack(steps), scales)],
    }
    if products.has_bfloat16():
        jobs["bf16"] = [partial(products.by_onednn, x.bfloat16(), weight.bfloat16(), None)]
    torch.set_num_threads(1)
    times = {kind: min(seconds(x.device, 4, *own)) for kind, own in jobs.items()}
    torch.set_num_threads(threads)
    return {kind: 2 * len(x) ** 3 / time for kind, time in times.items()}


def systems(model: str, exports: list[Path]) -> dict[str, Transcribe]:
    fetch_for_transformers(model)
    found = {
        "Transformers, float32": in_transformers(model),
        "onnx-asr, float32": in_onnx_asr(exports[0], None),
        "asrkit, float32": in_asrkit(model),
        "onnx-asr, int8": in_onnx_asr(exports[1], "int8"),
        "asrkit, int8": in_asrkit(model, "int8"),
    }
    if products.has_bfloat16():
        found["Transformers, bf16"] = in_transformers(model, "bfloat16")
        found["asrkit, bf16"] = in_asrkit(model, "bf16-true")
    return found


def compare(model: str, data: str, exports: list[Path], output: Path | None) -> None:
    clips, references = read_speech(data)
    duration = sum(map(len, clips)) / RATE
    places = sorted(sorted(rows.tolist()) for rows in batches(clips, Recognizer.batch_duration))
    parts = [[clips[row] for row in rows] for rows in places]
    references = [references[row] for rows in places for row in rows]
    bundle, batching = load_bundle(model), {}
    runs = systems(model, exports)
    for name, transcribe in runs.items():
        transcribe(clips[:1])
        if not name.startswith("asrkit"):
            batching[name] = best_batching(transcribe, parts)
            runs[name] = partial(batched, transcribe, batching[name])
    times, texts = dict.fromkeys(runs, 0.0), {name: [] for name in runs}
    for part in parts:
        for name, transcribe in runs.items():
            started = time.perf_counter()
            texts[name] += transcribe(part)
            times[name] += time.perf_counter() - started
        print({name: round(taken, 1) for name, taken in times.items()}, file=sys.stderr)

    if output:
        output.write_text(json.dumps(texts, ensure_ascii=False, indent=0))
    layers = bundle.model.encoder.blocks.named_modules()
    linear = [x for name, x in layers if type(x) is nn.Linear and not name.endswith("position")]
    frames = duration / bundle.model.frame_seconds
    operations = 2 * frames * sum(layer.weight.numel() for layer in linear)
    rates, english, first = product_rates(), Normalizer(["english"], {}), next(iter(runs))
    rows = [["", "batch, s", "RTFx", "x Transformers", "x floor", "WER", "its texts"]]
    for name, taken in times.items():
        floor = operations / (rates[name.split()[-1]] * torch.get_num_threads())
        score = Score.between([*map(english, references)], [*map(english, texts[name])])
        figures = (
            duration / taken,
            times[first] / taken,
            taken / floor,
            100 * score.words.rate,
        )
        same = sum(map(str.__eq__, texts[name], texts[first]))
        cells = [f"{figure:.2f}" for figure in figures]
        rows.append([name, str(batching.get(name, "default")), *cells, f"{same} of {len(clips)}"])
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; GFLOP/s on one:", end=" ")
    print(", ".join(f"{kind} {rate / 1e9:.0f}" for kind, rate in rates.items()), end="\n\n")
    print(table(rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a hub id or a Transformers folder")
    parser.add_argument("data")
    parser.add_argument("--onnx", nargs=2, type=Path, help="its float32 and its int8 export")
    parser.add_argument("--texts", type=Path, help="write each system's texts there, as JSON")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        exports = options.onnx or [Path(scratch, "float32"), Path(scratch, "int8")]
        if not options.onnx:
            asrkit("export", options.model, exports[0], "--runtime", "onnx-asr")
            asrkit("export", options.model, exports[1], "--runtime", "onnx-asr", "--int8")
        compare(options.model, options.data, exports, options.texts)


if __name__ == "__main__":
    main()
