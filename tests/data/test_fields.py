"""A row's other fields reach `Batch.fields` from every format."""

import pytest
from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet

from asrkit.data.dataset import SpeechDataset, batch_loader
from asrkit.data.index import open_corpus
from tests.data.files import row, write_audio, write_rows

FIELDS = {"language": "de", "Task": "asr", "speaker": "ann"}


@pytest.fixture
def formats(tmp_path):
    """Each has one row with FIELDS, then one with none."""
    write_audio(tmp_path / "a.wav")
    recording = Recording.from_file(tmp_path / "a.wav")
    labels = {"language": "de", "speaker": "ann", "custom": {"Task": "asr"}}
    supervisions = SupervisionSet.from_segments(
        SupervisionSegment(f"s{n}", "a", n / 2, 0.5, text="hello", **more)
        for n, more in enumerate([labels, {}])
    )
    recordings = RecordingSet.from_recordings([recording])
    recordings.to_file(tmp_path / "recordings.jsonl")
    supervisions.to_file(tmp_path / "supervisions.jsonl")
    cuts = CutSet.from_manifests(recordings, supervisions).trim_to_supervisions()
    cuts.to_file(tmp_path / "cuts.jsonl")
    write_rows(tmp_path / "nemo.jsonl", row(id=0, Duration=1, **FIELDS), row(id=1, language=None))
    lines = ["id,path,language,text,Task,speaker", "0,a.wav,de,hello,asr,ann", "1,a.wav,,hello"]
    write_rows(tmp_path / "table.csv", *lines[:2], f"{lines[2]},,")
    return [
        tmp_path / name for name in ("nemo.jsonl", "table.csv", "cuts.jsonl", "supervisions.jsonl")
    ]


def fields_of(data, num_workers=0):
    dataset = SpeechDataset([open_corpus(data)], sample_rate=16000)
    [batch] = batch_loader(dataset, [[0, 1]], num_workers=num_workers)
    return batch.fields


def test_every_format_gives_the_same_fields(formats):
    for data in formats:
        assert fields_of(data) == [FIELDS, {}], data
    assert fields_of(formats[0], num_workers=1) == [FIELDS, {}]


def test_check_and_shard_write_them_out(cli, formats, tmp_path):
    for data in formats:
        cli("check", data, "--write-good", tmp_path / "good", "data.num_workers=0")
        assert fields_of(tmp_path / "good") == [FIELDS, {}], data
    cli("shard", formats[0], tmp_path / "shar")
    assert fields_of(tmp_path / "shar") == [FIELDS, {}]
    cut = next(iter(CutSet.from_shar(in_dir=tmp_path / "shar")))
    assert (cut.supervisions[0].language, cut.supervisions[0].Task) == ("de", "asr")


def test_a_field_never_replaces_a_key_that_asrkit_reads(cli, tmp_path):
    write_audio(tmp_path / "a.wav")
    table = write_rows(tmp_path / "t.csv", "path,text,channel_selector", "a.wav,hello,9")
    cli("check", table, "--write-good", tmp_path / "good", "data.num_workers=0")
    assert open_corpus(tmp_path / "good")[0].channels is None


def test_fields_keep_their_json_types_and_leave_the_fingerprint_alone(tmp_path):
    write_audio(tmp_path / "a.wav")
    more = {"weight": 0.5, "pnc": False, "prompt": {"keys": ["é", 1]}}
    plain = open_corpus(write_rows(tmp_path / "plain", row(), row()))
    manifest = write_rows(tmp_path / "more", row(**more), row())
    assert fields_of(manifest) == [more, {}]
    assert open_corpus(manifest).fingerprint == plain.fingerprint


def test_the_fingerprint_is_the_one_that_stored_runs_resume_by(tmp_path):
    write_audio(tmp_path / "a.wav")
    rows = row(text="cafe\u0301  One", duration=1.005, language="fr"), row(text="two", duration=2)
    released = "ca273791d5e0c3f8c5fedb09f3e7aebdccf55698dce88eae65af235a47444832"
    assert open_corpus(write_rows(tmp_path / "m", *rows)).fingerprint == released
