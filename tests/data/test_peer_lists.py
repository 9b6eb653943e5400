import io
import json
import pickle
import random
import zipfile

import numpy as np
import pyarrow
import pytest

from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus, open_input
from asrkit.data.scan import scan
from asrkit.errors import UserError
from tests.data.files import noise, problems, row, write_audio, write_rows
from tests.data.formats import write_parquet, write_tar
from tests.helpers import assert_refused, texts


@pytest.fixture(autouse=True)
def audio(tmp_path):
    write_audio(tmp_path / "a.wav")


def test_json_rows_take_a_tables_names(tmp_path):
    rows = [
        {"Path": "a.wav", "sentence": "one", "words": [{"w": "one"}], "utt_id": "u", "id": 1},
        {"audio": {"path": "a.wav", "bytes": None}, "text": "two", "wav": None},
        {"key": "w", "wav": "a.wav", "txt": "three", "start": 0.25, "end": 0.75},
    ]
    one, two, three = open_corpus(write_rows(tmp_path / "m.jsonl", *rows))
    assert (one.id, one.text, one.fields) == ("u", "one", {"words": [{"w": "one"}], "id": 1})
    assert (two.id, two.text, two.duration) == ("a.wav", "two", 1)
    assert (three.id, three.offset, three.duration) == ("w", 0.25, 0.5)


def test_nulls_in_json_rows(tmp_path):
    rows = [
        {"wav": "a.wav", "text": None, "sentence": "one", "start": None, "end": 0.5},
        {"wav": "a.wav", "text": None, "normalized_text": "two"},
        {"wav": None, "text": "three"},
    ]
    good, *bad = scan(str(write_rows(tmp_path / "m.jsonl", *rows)), strict=True)
    assert (good.text, good.duration) == ("one", 0.5)
    assert [x.reason.partition(".")[0] for x in bad] == ['"text" is null', '"wav" is empty']


def test_a_tables_names_beside_nemos_audio_key(tmp_path):
    for key in ("text", "sentence"):
        line = {"audio_filepath": "a.wav", key: "one", "start": 0.25, "end": 0.75}
        [utterance] = open_corpus(write_rows(tmp_path / "m.jsonl", line))
        assert (utterance.text, utterance.duration) == ("one", 1)


def test_a_clone_without_its_large_files(tmp_path):
    write_rows(tmp_path / "x.parquet", "version https://git-lfs.github.com/spec/v1")
    with pytest.raises(UserError, match="git lfs pull"):
        open_corpus(tmp_path)


def test_a_nemo_row_keeps_its_other_keys_as_fields(tmp_path):
    others = {"words": "x", "start": 0.5, "path": "b.wav", "key": "k"}
    [utterance] = open_corpus(write_rows(tmp_path / "m.json", row(**others)))
    assert (utterance.text, utterance.offset, utterance.fields) == ("hello", 0, others)


@pytest.mark.parametrize(
    "lines",
    [
        [{"clip": "a.wav", "raw": "One.", "text": "one"}] * 2,
        [row("b.wav", "one", clip="a.wav", raw="One.")] * 2,
        ["clip,raw,text", "a.wav,One.,one", "a.wav,One.,one"],
    ],
)
def test_keys_can_be_named(tmp_path, lines):
    data = write_rows(tmp_path / "data", *lines)
    utterance = open_corpus(data, audio_field="clip", text_field="raw")[0]
    assert (utterance.id, utterance.text, utterance.fields["text"]) == ("a.wav", "One.", "one")
    with pytest.raises(UserError, match=r"data:1: data.text_field=rw names no .*mean raw\?$"):
        open_corpus(data, audio_field="clip", text_field="rw")


def test_speechbrains_json(tmp_path):
    part = {"file": "$data_root/a.wav", "start": 4000, "stop": 12000}
    entries = {
        "whole": {"wav": "{data_root}/a.wav", "length": 1.0, "words": "a", "spk_id": "s"},
        "part": {"wav": part, "length": 0.5, "words": "b"},
        "no length": {"wav": part, "words": "c"},
        "rest": {"wav": {"file": "a.wav", "start": 4000}, "words": "d"},
    }
    corpus = open_corpus(write_rows(tmp_path / "m.json", entries))
    assert [x.id for x in corpus] == [*entries]
    spans = [slice(None), slice(4000, 12000), slice(4000, 12000), slice(4000, None)]
    for utterance, span in zip(corpus, spans, strict=True):
        np.testing.assert_array_equal(load_audio(utterance, 16000), noise(1)[span, 0])
    entries["part"] = {"wav": "{data_root}/b.wav", "words": "b"}
    [problem] = problems(write_rows(tmp_path / "m.json", json.dumps(entries, indent=2)))
    assert (problem.line, problem.id) == (8, "part")
    assert "the folder that {data_root} stands for" in problem.reason


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_an_audiofolder(tmp_path, kind):
    def write(folder):
        for name in "ab":
            write_audio(folder / f"{name}.wav")
        rows = [{"file_name": "b.wav", "transcription": folder.name}]
        lines = rows if kind == "jsonl" else ["file_name,transcription", f"b.wav,{folder.name}"]
        file = folder / f"metadata.{kind}"
        return write_parquet(file, rows) if kind == "parquet" else write_rows(file, *lines)

    write(tmp_path / "set/train")
    assert texts(open_corpus(tmp_path / "set")) == ["train"]
    assert texts(open_input(tmp_path / "set")) == ["", "train"]  # every file is transcribed
    write(tmp_path / "set/test")
    with pytest.raises(UserError, match=f"several splits.*set/test/metadata.{kind}"):
        open_corpus(tmp_path / "set")


def test_buckets_are_read_in_order(tmp_path, cli):
    for n in (1, 2, 10):
        folder = tmp_path / f"set/bucket{n}"
        write_tar(folder / "audio_0.tar", {"a.wav": (tmp_path / "a.wav").read_bytes()})
        manifest = write_rows(folder / "tarred_audio_manifest.json", row(text=n, shard_id=0))
    assert texts(open_corpus(tmp_path / "set")) == ["1", "2", "10"]
    assert_refused(cli("check", tmp_path / "set", "--write-good", manifest), "one of the inputs")


def test_a_folder_of_manifests_is_not_taken_for_its_download(tmp_path):
    write_tar(tmp_path / "corpus.tar.gz", {"README": "x"})
    write_rows(tmp_path / "train.json", row())
    with pytest.raises(UserError, match=r"Give one of them.*train\.json"):
        open_corpus(tmp_path)


def zipped():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("m.json", f"\n{json.dumps(row())}\n")
    return content.getvalue()


def arrow():
    table = pyarrow.table({"text": ["a"]})
    with pyarrow.ipc.new_stream(content := io.BytesIO(), table.schema) as stream:
        stream.write_table(table)
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (zipped, "a zip archive"),
        (arrow, "an Arrow file.*to_parquet"),
        (lambda: pickle.dumps([row()]), "a pickle"),
        (lambda: b"\x89PNG\r\n\x1a\n" + bytes(50), "an image"),
        (lambda: random.Random(0).randbytes(5000), "binary data of an unknown kind"),
        (lambda: b"{" + random.Random(1).randbytes(5000), "binary data of an unknown kind"),
    ],
)
def test_a_file_of_another_kind_is_called_what_it_is(tmp_path, content, kind):
    (tmp_path / "data").write_bytes(content())
    with pytest.raises(UserError, match=kind):
        open_corpus(tmp_path / "data")
