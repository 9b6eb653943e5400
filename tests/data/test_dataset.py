import os
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch

from asrkit.data.dataset import SpeechDataset, batch_loader
from asrkit.data.index import open_corpus, open_input
from tests.data.files import row, write_audio, write_rows


def code_points(text, fields=None):
    return [ord(character) for character in text]


@pytest.fixture
def dataset(tmp_path):
    rows = []
    for n, seconds in enumerate([0.0, 0.001, 0.04, 1.0]):
        write_audio(tmp_path / f"{n}.wav", seconds, rate=8000)
        rows.append(row(f"{n}.wav", "abc"[:n]))
    manifests = write_rows(tmp_path / "a", *rows[:3]), write_rows(tmp_path / "b", *rows[3:])
    corpora = [open_corpus(manifest) for manifest in manifests]
    return SpeechDataset(corpora, sample_rate=16000, tokenize=code_points)


def test_a_batch_holds_its_rows_in_order_across_corpora(dataset):
    batch = dataset[np.array([3, 0, 2, 1])]
    assert dataset.durations.tolist() == [0.0, 0.001, 0.04, 1.0]
    assert (batch.rows, batch.texts) == ([3, 0, 2, 1], ["abc", "", "ab", "a"])
    assert batch.ids == [dataset.utterance(n).id for n in batch.rows]
    assert batch.audio.lengths.tolist() == [16000, 0, 640, 16]
    assert [tokens.tolist() for tokens in batch.tokens.unbind()] == [
        [97, 98, 99],
        [],
        [97, 98],
        [97],
    ]
    assert not batch.unreadable


def test_bad_audio_is_named_and_leaves_its_neighbours_alone(tmp_path):
    good = write_audio(tmp_path / "good.wav")
    soundfile.write(tmp_path / "nan.wav", np.array([0, np.nan]), 16000, "FLOAT")
    (tmp_path / "empty.wav").touch()
    (tmp_path / "bare.raw").write_bytes(bytes(100))
    causes = {
        "gone.wav": "No such file",
        "nan.wav": "NaN",
        "empty.wav": "decode",
        "bare.raw": "rate",
    }
    rows = [{"audio_filepath": name} for name in [*causes, "good.wav"]]
    dataset = SpeechDataset([open_input(write_rows(tmp_path / "m", *rows))], sample_rate=16000)

    batch = dataset[range(5)]
    assert (batch.rows, batch.tokens.values.shape) == ([4], (1, 0))
    np.testing.assert_array_equal(batch.audio.values[0], good[:, 0])
    for n, (name, cause) in enumerate(causes.items()):
        assert batch.unreadable[n].startswith(f"{tmp_path}/m:{n + 1}: ")
        assert name in batch.unreadable[n]
        assert cause in batch.unreadable[n]


def test_a_file_name_that_is_not_utf8_is_read(tmp_path):
    write_audio(tmp_path / "a.wav")
    (tmp_path / "a.wav").rename(tmp_path / os.fsdecode(b"caf\xe9.wav"))
    assert len(SpeechDataset([open_input(tmp_path)], sample_rate=16000)[[0]]) == 1


@pytest.mark.parametrize("num_workers", [0, 2])
def test_the_loader_follows_the_plan_past_a_lost_batch(tmp_path, dataset, num_workers):
    (tmp_path / "3.wav").unlink()
    state = torch.get_rng_state()
    plan = [np.array([2, 1]), np.array([3]), np.array([0])]
    loader = batch_loader(dataset, plan, num_workers=num_workers)
    assert len(loader) == 3
    assert [(b.rows, list(b.unreadable)) for b in loader] == [([2, 1], []), ([], [3]), ([0], [])]
    assert torch.equal(torch.get_rng_state(), state)


def test_transcribing_files_does_not_import_lhotse(tmp_path):
    write_audio(tmp_path / "a.wav", rate=8000)
    script = """
import sys
from asrkit.data import dataset
from asrkit.data import index
from asrkit.data.sampling import plan
data = dataset.SpeechDataset([index.open_input(sys.argv[1])], sample_rate=16000)
[rows] = plan.plan_in_length_order(data.durations, batch_duration=60)
print(len(data[rows]), "lhotse" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output == "1 False\n"
