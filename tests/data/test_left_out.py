"""Rows and files that other toolkits, editors and backups leave in a corpus."""

import gzip
import json
import shutil
import tarfile

import pytest

from asrkit.data.index import open_corpus, open_input
from asrkit.errors import UserError
from tests.data.files import problems, row, write_audio, write_rows
from tests.helpers import assert_refused, read_rows, texts


def test_marked_rows_are_left_out_and_counted(cli, tmp_path):
    write_audio(tmp_path / "a.wav")
    kept = [row(text=f"{n}", id=n, _skipme=x) for n, x in enumerate([False, 0, "", None, "False"])]
    marked = [row(_skipme=True), row("gone.wav", _skipme=1), row(text=None, _skipme="Low WER")]
    manifest = write_rows(tmp_path / "m.jsonl", *marked, *kept)
    assert texts(open_corpus(manifest)) == [*"01234"]
    assert len(open_input(manifest)) == 8  # so that transcripts can be joined to the rows
    result = cli("check", manifest, "--json", "--write-good", tmp_path / "good")
    report = json.loads(result.stdout)
    assert (result.returncode, report["utterances"], report["skipped"]) == (0, 5, 3)
    assert len(read_rows(tmp_path / "good")) == 5
    assert "marked _skipme are left out: 3" in cli("shard", manifest, tmp_path / "shar").stderr
    assert_refused(cli("check", write_rows(manifest, *marked)), "every row is marked")


def test_a_table_marks_rows_in_a_column(tmp_path):
    write_audio(tmp_path / "a.wav")
    marks = ["TRUE", "1.0", "FALSE", "0.0", "nan", "no"]
    rows = [f"a.wav,{mark},{mark}" for mark in marks]
    table = write_rows(tmp_path / "t.csv", "path,text,_SKIPME", *rows)
    assert texts(open_corpus(table)) == marks[2:]


def write_shard(folder, number, *names):
    for name in names:
        write_audio(folder / "audio" / name)
    with tarfile.open(folder / f"audio_{number}.tar", "w") as tar:
        for name in names:
            tar.add(folder / "audio" / name, name)


def test_a_concatenated_set_is_read_by_its_latest_manifest(tmp_path, caplog):
    rows = [row(f"{n}.wav", f"{n}", shard_id=n) for n in range(3)]
    for n, suffix in enumerate(["", "_version_2", "_version_10"]):
        write_shard(tmp_path, n, f"{n}.wav")
        write_rows(tmp_path / f"tarred_audio_manifest{suffix}.json", *rows[: n + 1])
    for data in (tmp_path, tmp_path / "audio_{0..2}.tar"):
        assert texts(open_corpus(data)) == [*"012"]
    assert not caplog.text
    (tmp_path / "tarred_audio_manifest_version_10.json").unlink()
    assert texts(open_corpus(tmp_path)) == [*"01"]
    assert "No row has its audio in" in caplog.text
    assert "audio_2.tar" in caplog.text


@pytest.mark.parametrize("shard", [{"shard_id": 0}, {}])
def test_a_member_may_be_in_another_codec_than_its_row_names(tmp_path, shard):
    write_shard(tmp_path, 0, "a.flac", "x_b_1.flac", "c.flac", "c.ogg")
    written = ["a.wav", "a-sub1.wav", "x/b.1.wav", "c.ogg"]
    manifest = tmp_path / "tarred_audio_manifest.json"
    write_rows(manifest, *(row(name, **shard) for name in written))
    members = [utterance.member[0] for utterance in open_corpus(tmp_path)]
    assert members == ["a.flac", "a.flac", "x_b_1.flac", "c.ogg"]
    write_rows(manifest, row("c.wav", **shard))  # which could be either
    assert "holds no audio for c.wav" in problems(tmp_path)[0].reason


def litter(manifest):
    for name in ["{}.idx", "{}.gzidx", ".{}.swp", "._{}", "#{}#"]:
        manifest.with_name(name.format(manifest.name)).write_bytes(b"\0\1\2")
    for name in ["{}~", "{}.bak"]:
        shutil.copy(manifest, manifest.with_name(name.format(manifest.name)))


def test_indexes_swap_files_and_backups_are_not_manifests(cli, tmp_path, caplog):
    write_shard(tmp_path, 0, "a.wav")
    (tmp_path / "sharded_manifests").mkdir()
    rows = [row("a.wav", text, shard_id=0, id=text) for text in "xy"]
    litter(write_rows(tmp_path / "sharded_manifests/manifest_0.json", *rows))
    assert texts(open_corpus(tmp_path)) == ["x", "y"]
    shar = tmp_path / "shar"
    assert cli("shard", tmp_path, shar, "data.shard_size=1").returncode == 0
    first, second = sorted(shar.glob("cuts*"))
    litter(first)
    assert texts(open_corpus(shar)) == ["x", "y"]
    second.write_bytes(gzip.compress(b""))
    assert "recording.000001.tar" in cli("check", shar).stderr
    second.rename(f"{second}.idx")
    assert "lost its cuts" in problems(shar)[0].reason


@pytest.mark.parametrize(
    "content", [b"\n" * 2**20, b"\r" * 2**20, b'{"text": "' + b"x" * 2**20 + b'"}\n']
)
def test_gzip_data_that_expands_without_end_is_refused(tmp_path, content):
    write_audio(tmp_path / "a.wav")
    start = gzip.compress(json.dumps(row()).encode() + b"\n")
    (tmp_path / "m.gz").write_bytes(start + gzip.compress(content) * 2000)
    assert "bytes of gzip data expand to" in problems(tmp_path / "m.gz")[-1].reason
    with pytest.raises(UserError):
        open_corpus(tmp_path / "m.gz")
