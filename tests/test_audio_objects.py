"""What `Recognizer.transcribe` takes besides paths and arrays."""

import io
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from asrkit.errors import UserError
from asrkit.inference.inputs import read_inputs
from tests.data.files import write_audio
from tests.data.media import encode, sweep


def clips(inputs, sample_rate=None, channels="average"):
    corpora, found = read_inputs(inputs, sample_rate, 16_000, channels)
    assert not corpora
    return np.array([clip for _, clip in found])


@pytest.mark.parametrize("channels", ["average", 1, "split"])
def test_every_form_gives_the_samples_of_the_array(tmp_path, channels):
    samples = write_audio(path := tmp_path / "a.flac", 0.5, 8000, channels=2)
    content, expected = path.read_bytes(), clips(samples, 8000, channels)
    decoded = SimpleNamespace(data=torch.from_numpy(samples.T), sample_rate=8000)
    forms = [
        content,
        bytearray(content),
        {"bytes": content, "path": "elsewhere.flac"},
        {"array": samples.T.astype(float), "sampling_rate": 8000, "path": "elsewhere.flac"},
        {"audio": {"bytes": content, "path": None}, "path": "elsewhere.flac", "text": "a row"},
        SimpleNamespace(get_all_samples=lambda: decoded),  # torchcodec is not installed
    ]
    for form in forms:
        np.testing.assert_array_equal(clips(form, channels=channels), expected)
    assert len(clips({"audio": forms}, channels=channels)) == len(forms) * len(expected)
    with path.open("rb") as file:  # their own rate holds beside that of the arrays
        found = clips([*forms, file], 44_100, channels)
        assert not file.closed
    np.testing.assert_array_equal(found, np.tile(expected, (len(forms) + 1, 1)))


def test_a_container_is_read_from_a_pipe():
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb") as pipe:
        pipe.write(encode("ipod", "aac", 8000, sweep(1, 8000)))
    with os.fdopen(reading, "rb") as pipe:
        assert clips(pipe).shape == (1, 16_000)


def test_a_column_of_a_dataset_is_a_list(tmp_path):
    datasets = pytest.importorskip("datasets")
    samples = write_audio(path := tmp_path / "a.wav")
    rows = [{"bytes": path.read_bytes(), "path": None}, {"bytes": None, "path": str(path)}]
    dataset = datasets.Dataset.from_dict({"audio": rows})
    column = dataset.cast_column("audio", datasets.Audio(decode=False))["audio"]
    corpora, [(position, clip)] = read_inputs(column, None, 16_000, "average")
    assert (position, corpora[1][0].audio) == (0, str(path))
    np.testing.assert_array_equal(clip, samples[:, 0])


@pytest.mark.parametrize(
    ("audio", "rate", "message"),
    [
        (b"not audio", None, "cannot decode input 0"),
        (bytes(3200), 16_000, "frombuffer"),
        (io.StringIO("x"), None, "not a binary file"),
        (io.BytesIO(), None, "read to its end"),
        ({"speech": b""}, None, "dict with no audio.*speech"),
        ({"array": [0.0]}, None, "rate is unknown"),
    ],
)
def test_a_wrong_object_is_named(audio, rate, message):
    with pytest.raises(UserError, match=message):
        clips(audio, rate)
