"""The synthetic speech that comes with asrkit."""

import json
from pathlib import Path

import numpy as np
import soundfile

from asrkit.files import atomic_write, make_folder, write_text

CORPUS = Path(__file__).parents[2] / "demo_corpus"
PARTS = ("train", "dev", "test")


def calibration_speech(seconds: int) -> tuple[np.ndarray, int]:
    """The first `seconds` of the dev part and their sample rate, to calibrate or judge int8."""
    with soundfile.SoundFile(CORPUS / "dev.opus") as file:
        return file.read(seconds * file.samplerate, dtype="float32"), file.samplerate


def unpack(part: str, folder: Path) -> Path:
    """Write a part as WAV files, which load far faster than Opus, and return their manifest."""
    make_folder(folder / part)
    samples, rate = soundfile.read(CORPUS / f"{part}.opus", dtype="float32")
    lines = []
    for row in map(json.loads, (CORPUS / f"{part}.jsonl").read_text().splitlines()):
        start = round(row.pop("offset") * rate)
        row["audio_filepath"] = f"{part}/{row.pop('id')}.wav"
        if not (path := folder / row["audio_filepath"]).exists():
            with atomic_write(path) as file:
                clip = samples[start : start + round(row["duration"] * rate)]
                soundfile.write(file, clip, rate, format="WAV")
        lines.append(json.dumps(row) + "\n")
    write_text(manifest := folder / f"{part}.jsonl", "".join(lines))
    return manifest
