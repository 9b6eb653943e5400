"""The WER of exported models in onnx-asr and sherpa-onnx, beside asrkit's own.

    python -m benchmarks.runtimes DATA MODEL... [--noise LEVEL...] [--int8]

All three get the same samples at 16 kHz. --noise adds white noise of that deviation to them, which
fills the bands that telephone speech leaves empty.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import jiwer
import numpy as np
import sherpa_onnx

import asrkit
from asrkit.checkpoint.load import load_bundle
from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus
from asrkit.export import RUNTIMES
from asrkit.export.files import export, onnx_asr_config
from asrkit.export.onnx import obstacles
from benchmarks.measure import table
from benchmarks.recognizers import RATE, in_onnx_asr


def clips_of(data: str, noise: float) -> tuple[list[np.ndarray], list[str]]:
    corpus, random = open_corpus(data), np.random.default_rng(0)
    clips = [load_audio(utterance, RATE) for utterance in corpus]
    clips = [clip + noise * random.standard_normal(len(clip), np.float32) for clip in clips]
    return clips, [utterance.text for utterance in corpus]


def in_sherpa(folder: Path, head: str, mels: int, suffix: str) -> Callable[[np.ndarray], str]:
    common = {"tokens": str(folder / "tokens.txt"), "feature_dim": mels}
    if head == "ctc":
        runtime = sherpa_onnx.OfflineRecognizer.from_nemo_ctc(
            str(folder / f"model{suffix}"), **common
        )
    else:
        files = {part: str(folder / f"{part}{suffix}") for part in ("encoder", "decoder", "joiner")}
        runtime = sherpa_onnx.OfflineRecognizer.from_transducer(
            **files, **common, model_type="nemo_transducer"
        )

    def recognize(clip: np.ndarray) -> str:
        stream = runtime.create_stream()
        stream.accept_waveform(RATE, clip)
        runtime.decode_stream(stream)
        return stream.result.text

    return recognize


def word_error_rates(
    model: str, folder: Path, head: str, clips: list[np.ndarray], texts: list[str]
) -> dict[str, float]:
    own = asrkit.load(model, device="cpu", head=head, window=300)
    config = onnx_asr_config(own.bundle)
    kind = "nemo-conformer-ctc" if head == "ctc" else config["model_type"]
    quantization = "int8" if any(folder.glob("*.int8.onnx")) else None
    suffix = ".int8.onnx" if quantization else ".onnx"
    hypotheses = {
        "asrkit": [result.text for result in own.transcribe(clips, sample_rate=RATE)],
        "sherpa-onnx": [*map(in_sherpa(folder, head, config["features_size"], suffix), clips)],
    }
    if (folder / "config.json").exists():
        transcribe = in_onnx_asr(folder, quantization, kind)
        hypotheses["onnx-asr"] = [transcribe([clip])[0] for clip in clips]
    return {runtime: jiwer.wer(texts, found) for runtime, found in hypotheses.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("models", metavar="MODEL", nargs="+")
    parser.add_argument("--noise", type=float, nargs="+", default=[0.0])
    parser.add_argument("--int8", action="store_true")
    options = parser.parse_args()
    rows = [["model", "head", "noise", "asrkit", *RUNTIMES]]
    for model in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            bundle, folder = load_bundle(model), Path(scratch)
            runtimes = [name for name in RUNTIMES if not obstacles(bundle, name)]
            export(bundle, folder, runtimes, int8=options.int8)
            for head in bundle.model.heads:
                for noise in options.noise:
                    rates = word_error_rates(model, folder, head, *clips_of(options.data, noise))
                    figures = (
                        f"{100 * rates[name]:.1f}" if name in rates else "-" for name in rows[0][3:]
                    )
                    rows.append([Path(model).stem, head, f"{noise:g}", *figures])
    print(table(rows))


if __name__ == "__main__":
    main()
