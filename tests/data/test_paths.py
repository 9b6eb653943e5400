"""Which file a relative audio path means, in each format."""

import json
from pathlib import Path

import pytest

from asrkit.data import scan
from asrkit.data.index import open_corpus, open_input
from asrkit.errors import UserError
from tests.data.files import problems, row, write_audio, write_rows

NAMES = ["é 1.wav", "b.wav"]


def recording(name):
    source = {"type": "file", "channels": [0], "source": name}
    return {"id": name, "sources": [source], "duration": 1.0}


def supervision(name):
    return {"id": name, "recording_id": name, "duration": 1.0, "text": "x"}


@pytest.fixture(params=["nemo", "array", "table", "kaldi", "cuts", "supervisions"])
def data(request, tmp_path, monkeypatch):
    """DATA in set/, below the working directory, that lists NAMES."""
    cuts = [
        {**supervision(n), "recording": recording(n), "supervisions": [supervision(n)]}
        for n in NAMES
    ]
    files = {
        "nemo": {"m.jsonl": map(row, NAMES)},
        "array": {"m.json": [json.dumps([*map(row, NAMES)], indent=1)]},
        "table": {"m.csv": ["path,text", *(f"{name},x" for name in NAMES)]},
        "kaldi": {"wav.scp": [f"{n} {NAMES[n]}" for n in (0, 1)], "text": ["0 x", "1 x"]},
        "cuts": {"cuts.jsonl": cuts},
        "supervisions": {
            "supervisions.jsonl": map(supervision, NAMES),
            "recordings.jsonl": map(recording, NAMES),
        },
    }[request.param]
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    for name, rows in files.items():
        write_rows(Path("set", name), *rows)
    return "set" if request.param == "kaldi" else f"set/{next(iter(files))}"


def test_the_manifests_folder_comes_before_the_working_directory(data, tmp_path):
    for folder in (tmp_path, tmp_path / "set"):
        for name in NAMES:
            write_audio(folder / name)
        assert [u.audio for u in open_corpus(data)] == [str(folder / name) for name in NAMES]


@pytest.mark.parametrize("missing", NAMES)
def test_a_missing_file_is_not_replaced_by_a_namesake(data, tmp_path, missing):
    for name in NAMES:
        write_audio(tmp_path / name)
        write_audio(tmp_path / "set" / name)
    (tmp_path / "set" / missing).unlink()
    [problem] = problems(data)
    assert f"no audio file at {tmp_path}/set/{missing}." in problem.reason
    assert [u.audio for u in open_input(data)] == [f"{tmp_path}/set/{name}" for name in NAMES]


def test_all_blocks_of_a_manifest_use_one_base_folder(tmp_path, monkeypatch):
    write_audio(tmp_path / "set/a.wav")
    write_audio(tmp_path / "b.wav")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scan, "ROWS_PER_BLOCK", 1)
    with pytest.raises(UserError, match=r"m.jsonl:2: there is no audio file at .*set/b.wav"):
        open_corpus(write_rows(tmp_path / "set/m.jsonl", row("a.wav"), row("b.wav")))


def test_joined_manifests_may_start_from_different_folders(tmp_path, monkeypatch):
    write_audio(tmp_path / "set/own/a.wav")
    write_audio(tmp_path / "other/b.wav")
    monkeypatch.chdir(tmp_path)
    corpus = open_corpus(write_rows(tmp_path / "set/m.jsonl", row("own/a.wav"), row("other/b.wav")))
    assert [u.audio for u in corpus] == [f"{tmp_path}/set/own/a.wav", f"{tmp_path}/other/b.wav"]


def test_a_tilde_is_the_home_folder_in_data_and_in_its_rows(tmp_path, monkeypatch):
    write_audio(tmp_path / "a.wav")
    write_rows(tmp_path / "m.jsonl", row("~/a.wav"))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert open_corpus("~/m.jsonl")[0].audio == f"{tmp_path}/a.wav"
