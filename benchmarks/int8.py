"""The WER of an int8 export in onnx-asr, beside the float one's, where plain int8 is weakest.

    asrkit export MODEL float
    asrkit export MODEL int8 --int8
    python -m benchmarks.int8 DATA float int8 [--words N]

Long clips are consecutive utterances of DATA, joined to about 30 s. Quiet ones are other
utterances at -40 dB. Both are taken from all over DATA, and scored with the english normaliser.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import jiwer
import numpy as np

from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus
from asrkit.data.records import Utterance
from asrkit.text.normalization import Normalizer
from benchmarks.measure import table
from benchmarks.recognizers import RATE, in_onnx_asr

KINDS = {"30 s": (27.0, 1.0), "-40 dB": (0.0, 0.01)}  # the least seconds, and the gain


def clips_of(
    corpus: Sequence[Utterance], seconds: float, gain: float, words: int, seed: int
) -> tuple[list[np.ndarray], list[str]]:
    groups: list[list[Utterance]] = [[]]
    for utterance in corpus:
        groups[-1].append(utterance)
        if sum(part.duration for part in groups[-1]) >= seconds:
            groups.append([])
    clips, references = [], []
    for place in np.random.default_rng(seed).permutation(len(groups) - 1):
        clips.append(gain * np.concatenate([load_audio(part, RATE) for part in groups[place]]))
        references.append(" ".join(part.text for part in groups[place]))
        if len(" ".join(references).split()) >= words:
            break
    return clips, references


def recognize(
    folder: Path, quantization: str | None, clips: list[np.ndarray]
) -> tuple[list[str], float]:
    """The hypotheses, and the CPU seconds that they took."""
    transcribe = in_onnx_asr(folder, quantization)
    started = time.process_time()
    return [transcribe([clip])[0] for clip in clips], time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("folders", metavar="FOLDER", type=Path, nargs=2)
    parser.add_argument("--words", type=int, default=2000, help="of each kind of clip")
    options = parser.parse_args()
    corpus, normalize = [*open_corpus(options.data)], Normalizer(["english"], {})
    rows = [["clips", "count", "words", "float WER", "int8 WER", "they differ in", "CPU time"]]
    for seed, (name, (seconds, gain)) in enumerate(KINDS.items()):
        clips, references = clips_of(corpus, seconds, gain, options.words, seed)
        plain, plain_time = recognize(options.folders[0], None, clips)
        int8, int8_time = recognize(options.folders[1], "int8", clips)
        references, plain, int8 = ([*map(normalize, texts)] for texts in (references, plain, int8))
        rates = jiwer.wer(references, plain), jiwer.wer(references, int8), jiwer.wer(plain, int8)
        sizes = len(clips), len(" ".join(references).split())
        figures = [*map(str, sizes), *(f"{rate:.2%}" for rate in rates)]
        rows.append([name, *figures, f"{int8_time / plain_time:.2f}x"])
    print(table(rows))


if __name__ == "__main__":
    main()
