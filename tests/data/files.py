"""Write the small corpora that the data tests read."""

import json

import numpy as np
import soundfile

from asrkit.data.records import Problem
from asrkit.data.scan import scan


def noise(seconds, rate=16000, channels=1):
    """(samples, channels), in values that 16-bit files hold exactly."""
    shape = (round(seconds * rate), channels)
    return (np.random.default_rng(0).integers(-8000, 8000, shape) / 32768).astype(np.float32)


def tone(seconds, rate=16000):
    time = np.arange(round(seconds * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * 440 * time)).astype(np.float32)


def write_audio(path, seconds=1.0, rate=16000, channels=1, **options):
    samples = noise(seconds, rate, channels)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return samples


def write_rows(path, *rows):
    """A row that is a string is written as it is."""
    lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def row(audio="a.wav", text="hello", **more):
    return {"audio_filepath": audio, "text": text, **more}


def problems(path):
    return [item for item in scan(str(path), strict=True) if isinstance(item, Problem)]
