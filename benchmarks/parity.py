"""Does a published model give Transformers' greedy text in float32, batched and alone?

    python -m benchmarks.parity MODEL DATA...

Transformers decodes each utterance alone. It exits with 1 if any text differs.
"""

import argparse
import sys

from asrkit.metrics.error_counts import Score
from benchmarks.recognizers import fetch_for_transformers, in_asrkit, in_transformers, read_speech


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("data", nargs="+")
    options = parser.parse_args()
    fetch_for_transformers(options.model)
    own, theirs = in_asrkit(options.model), in_transformers(options.model)
    differences = 0
    for data in options.data:
        clips, references = read_speech(data)
        expected = [theirs([clip])[0] for clip in clips]
        for way, texts in ("batched", own(clips)), ("alone", [own([clip])[0] for clip in clips]):
            others = [(a, b) for a, b in zip(texts, expected, strict=True) if a != b]
            equal = f"{len(clips) - len(others)} of {len(clips)} equal"
            wer = Score.between(references, texts).words.rate
            print(f"{data}, {way}: {equal}; raw WER {wer:.2%}", flush=True)
            for text, other in others:
                print(f"  asrkit:       {text}\n  Transformers: {other}", flush=True)
            differences += len(others)
    return int(differences > 0)


if __name__ == "__main__":
    sys.exit(main())
