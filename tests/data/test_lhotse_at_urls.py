"""lhotse's and Kaldi's data on a web server."""

from pathlib import Path

import numpy as np
import pytest
from lhotse import AudioSource, CutSet, RecordingSet, SupervisionSet

from asrkit.data.audio.loading import load_audio
from asrkit.data.scan import scan
from asrkit.data.stored_features import load_features
from tests.data.stores import web_server
from tests.data.test_composed_cuts import RATE, recorded
from tests.data.test_stored_features import MATRIX, STORAGES, kaldi_folder, stored_cut


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It serves the working directory."""
    monkeypatch.setenv("ASRKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    with web_server(tmp_path) as server:
        yield server


def fetched(server, suffix):
    return [path for path, *_ in server.sent if path.endswith(suffix)]


@pytest.mark.parametrize("name", ["cuts.jsonl.gz", "loud.jsonl", "supervisions.jsonl", "shar", ""])
def test_audio_is_fetched_only_to_be_loaded(server, name):
    cut = recorded("one.wav", text="one")
    cut.supervisions[0].recording_id = cut.recording_id
    CutSet([cut]).to_file("cuts.jsonl.gz")
    CutSet([cut.perturb_volume(1.0)]).to_file("loud.jsonl")
    RecordingSet([cut.recording]).to_file("recordings.jsonl")
    SupervisionSet(cut.supervisions).to_file("supervisions.jsonl")
    Path("shar").mkdir()
    CutSet([cut]).to_shar("shar", {"recording": "flac"})
    for file, line in {"wav.scp": "u one.wav", "text": "u one", "utt2dur": "u 1"}.items():
        Path(file).write_text(line)
    (utterance,) = scan(f"{server.url}/{name}", strict=True)
    assert not fetched(server, (".wav", ".tar"))
    np.testing.assert_allclose(load_audio(utterance, RATE), cut.load_audio()[0], atol=1e-4)
    assert (utterance.text, len(fetched(server, (".wav", ".tar")))) == ("one", 1)


def test_a_url_source_in_a_local_cut(server):
    cut = recorded("one.wav", text="one")
    expected = cut.load_audio()[0]
    cut.recording.sources = [AudioSource("url", [0], f"{server.url}/one.wav")]
    CutSet([cut, cut.perturb_volume(2.0)]).to_file("cuts.jsonl")
    assert all("data.allow_urls" in problem.reason for problem in scan("cuts.jsonl", strict=True))
    assert not server.sent
    plain, loud = scan("cuts.jsonl", strict=True, allow_urls=True)
    np.testing.assert_array_equal(load_audio(plain, RATE), expected)
    np.testing.assert_array_equal(load_audio(loud, RATE), 2 * expected)


@pytest.mark.parametrize("storage", STORAGES)
def test_stored_features(server, storage):
    cut = stored_cut(storage)
    CutSet([cut]).to_file("cuts.jsonl")
    _, row = scan(f"{server.url}/cuts.jsonl", strict=True, features=True)
    assert row.audio.startswith(server.url)
    np.testing.assert_allclose(load_features(row), MATRIX[450:650], atol=0.05)

    cut.features.storage_path = f"{server.url}/{cut.features.storage_path}"
    CutSet([cut]).to_file("cuts.jsonl")
    assert "data.allow_urls" in next(scan("cuts.jsonl", strict=True, features=True)).reason


def test_kaldi_features(server):
    folder = Path(kaldi_folder())
    Path("feats.ark").rename(folder / "feats.ark")
    _, row = scan(f"{server.url}/{folder}", strict=True, features=True)
    np.testing.assert_array_equal(load_features(row), MATRIX[100:149])
