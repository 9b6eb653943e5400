"""From a new process to the first transcript of a cached model, beside Transformers.

    python -m benchmarks.loading MODEL AUDIO

The sides take turns and keep their best times, with the weights in the page cache. Memory is the
rise of the peak resident set from after `import torch`, mapped pages of the file included, over
the size of that file: once the model is loaded, and after the first transcript.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

REPEATS = 5
SIDES = {"Transformers": None, "asrkit": "32", "asrkit, int8": "int8"}


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def first_transcript(side: str, model: str, audio: str) -> None:
    import soundfile
    import torch  # noqa: F401

    from benchmarks.recognizers import RATE, in_asrkit, in_transformers

    before, (clip, rate) = peak_bytes(), soundfile.read(audio, dtype="float32")
    assert rate == RATE
    transcribe = in_asrkit(model, SIDES[side]) if SIDES[side] else in_transformers(model)
    loaded = peak_bytes() - before
    [text] = transcribe([clip])
    print(json.dumps([time.time(), loaded, peak_bytes() - before, text]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("audio", help="a 16 kHz file")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        first_transcript(options.side, options.model, options.audio)
        return
    from asrkit.checkpoint.load import load_bundle
    from benchmarks.measure import table
    from benchmarks.recognizers import fetch_for_transformers

    fetch_for_transformers(options.model)
    size = sum(x.nbytes for x in load_bundle(options.model).model.state_dict().values())
    results = {side: [] for side in SIDES}
    for _ in range(REPEATS):
        for side, own in results.items():
            command = [sys.executable, "-m", "benchmarks.loading", *sys.argv[1:], "--side", side]
            started = time.time()
            ended, *others = json.loads(subprocess.check_output(command))
            own.append([ended - started, *others])
    rows = [["", "s", "of Transformers'", "memory, loaded", "after it", "text"]]
    for side, own in results.items():
        seconds, loaded, used, text = min(own)
        figures = seconds, seconds / min(results["Transformers"])[0], loaded / size, used / size
        rows.append([side, *(f"{figure:.2f}" for figure in figures), text[:40]])
    print(table(rows))


if __name__ == "__main__":
    main()
