import tarfile

import numpy as np
import pytest

from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus, open_input
from asrkit.data.scan import scan
from asrkit.errors import UserError
from tests.data.files import noise, problems, row, write_audio, write_rows
from tests.data.formats import write_tar
from tests.helpers import texts


@pytest.fixture
def wav(tmp_path):
    write_audio(tmp_path / "a.wav")
    return (tmp_path / "a.wav").read_bytes()


def test_members_that_share_a_key_are_a_sample(tmp_path, wav):
    members = {
        "__meta__/x.json": "{",
        "._a.wav": "macOS",
        "v1.0/a.WAV": wav,
        "b.audio.wav": wav,
        "b.meta.json": {"sentence": "two", "speaker": 3, "start": 50, "id": "x"},
        "v1.0/a.txt": "one\n",
        "sp0.9-c.txt": "three",
        "sp0.9-c.wav": wav,
    }
    corpus = open_corpus(write_tar(tmp_path / "x.tgz", members))
    assert [(x.id, x.text) for x in corpus] == [
        ("v1.0/a", "one"),
        ("b", "two"),
        ("sp0.9-c", "three"),
    ]
    assert (corpus[1].speaker, corpus[1].fields) == ("3", {"start": 50, "id": "x"})
    for utterance in corpus:
        np.testing.assert_array_equal(load_audio(utterance, 16000), noise(1)[:, 0])


def test_a_duration_spares_opening_the_audio(tmp_path):
    members = {"a.flac": "not audio", "a.json": {"text": "a", "duration": 2}}
    assert open_corpus(write_tar(tmp_path / "x.tar", members))[0].duration == 2


def test_keys_and_suffixes_can_be_named(tmp_path, wav):
    sample = {"far.wav": wav, "near.wav": wav, "de.txt": "eins", "json": {"raw": "One."}}
    members = {f"{key}.{suffix}": x for key in "ab" for suffix, x in sample.items()}
    shard = write_tar(tmp_path / "x.tar", members)
    for field, text in (("de.txt", "eins"), ("raw", "One.")):
        utterance = open_corpus(shard, audio_field="near.wav", text_field=field)[1]
        assert (utterance.member[0], utterance.text) == ("b.near.wav", text)
    for keys, message in (
        ({}, "several members are audio"),
        ({"audio_field": "near.wav"}, "no transcript.*the keys are: raw, de"),
        ({"audio_field": "near.wav", "text_field": "x"}, "data.text_field=x names no key"),
    ):
        with pytest.raises(UserError, match=message) as refusal:
            open_corpus(shard, **keys)
        assert "Other faults" not in str(refusal.value)
    assert len(open_input(shard, audio_field="far.wav")) == 2


def test_a_bad_sample_spoils_only_itself(tmp_path, wav):
    members = {"a.wav": wav, "b.txt": "x", "c.wav": wav, "c.json": "{", "d.wav": wav, "d.txt": "x"}
    found = problems(write_tar(tmp_path / "x.tar", members))
    causes = ["no transcript", "no member is audio", "not valid JSON"]
    assert [cause in x.reason for x, cause in zip(found, causes, strict=True)] == [True] * 3


@pytest.mark.parametrize("extra", [0, 100, 512, 2000])
@pytest.mark.parametrize("kind", ["webdataset", "nemo"])
def test_a_truncated_shard_is_one_message(tmp_path, wav, kind, extra):
    members = {f"{n}.{suffix}": x for n in range(6) for suffix, x in (("txt", "a"), ("wav", wav))}
    shard = write_tar(tmp_path / "audio_0.tar", members)
    if kind == "nemo":
        rows = (row(f"{n}.wav", shard_id=0) for n in range(6))
        write_rows(tmp_path / "tarred_audio_manifest.json", *rows)
    with tarfile.open(shard) as tar:
        end = tar.getmember("3.wav").offset + extra
    shard.write_bytes(shard.read_bytes()[:end])
    *good, problem = scan(str(shard), strict=True)
    assert [x.member[0] for x in good] == ["0.wav", "1.wav", "2.wav"]
    assert "is truncated" in problem.reason


def test_a_truncated_gzip_is_one_message(tmp_path, wav):
    shard = write_tar(tmp_path / "x.tar.gz", {"a.wav": wav, "a.txt": "a"})
    shard.write_bytes(shard.read_bytes()[:5000])
    [problem] = problems(shard)
    assert "is truncated" in problem.reason


def test_a_folder_a_pattern_and_a_list_give_the_same(tmp_path, wav):
    for n in range(4):
        write_tar(tmp_path / f"set/{n}.tar", {f"{n}.wav": wav, f"{n}.txt": str(n)})
    listed = write_rows(tmp_path / "set/data.list", "0.tar", "{1..3}.tar")
    for data in (listed, listed.parent, listed.with_name("*.tar"), listed.with_name("{0..3}.tar")):
        assert texts(open_corpus(data)) == [*"0123"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("http://127.0.0.1:9/0.tar", r"data.list:1: .*data.allow_urls=true"),
        ("pipe:cat 0.tar", "data.list:1: asrkit does not run pipe:"),
        ("0.tar", "0.tar: there is no such file"),
    ],
)
def test_what_a_list_cannot_name(tmp_path, line, message):
    with pytest.raises(UserError, match=message):
        open_corpus(write_rows(tmp_path / "data.list", line))
