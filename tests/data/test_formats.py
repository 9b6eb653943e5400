import shutil
import tarfile

import numpy as np
import pytest
from lhotse import CutSet

from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus, open_input
from asrkit.data.storage.patterns import expand
from asrkit.errors import UserError
from tests.data.files import problems, row, write_audio, write_rows
from tests.data.formats import write_every_format
from tests.helpers import assert_refused, read_rows, snapshot, texts


@pytest.fixture(scope="module")
def formats(speech, tmp_path_factory):
    return write_every_format(read_rows(speech)[:10], tmp_path_factory.mktemp("formats é"))


def assert_same_utterances(data, expected):
    corpus = open_corpus(data, allow_commands=True)
    assert texts(corpus) == texts(expected), data
    np.testing.assert_allclose(corpus.durations, expected.durations, atol=1e-6)
    for ours, theirs in zip(corpus, expected, strict=True):
        np.testing.assert_array_equal(load_audio(ours, 16000), load_audio(theirs, 16000), data)


def test_every_format_gives_the_same_utterances_and_unpacks_nothing(formats):
    before = snapshot(formats["nemo"].parent)
    for name, data in formats.items():
        assert_same_utterances(data, open_corpus(formats["nemo"]))
        ids = [utterance.id for utterance in open_input(data, allow_commands=True)]
        assert name == "common voice" or ids == [f"utt{n:03}" for n in range(10)], name
    assert snapshot(formats["nemo"].parent) == before


def test_the_good_rows_of_every_format_read_back_the_same(cli, formats, tmp_path):
    for data in formats.values():
        options = ["--write-good", tmp_path / "good.jsonl", "data.num_workers=0"]
        result = cli("check", data, *options, "data.allow_commands=true")
        assert result.returncode == 0, result.stdout
        assert_same_utterances(tmp_path / "good.jsonl", open_corpus(formats["nemo"]))


def test_commands_stay_refused_in_a_manifest_of_good_rows(cli, formats, tmp_path):
    good = tmp_path / "good.jsonl"
    cli("check", formats["kaldi pipes"], "--write-good", good, "data.allow_commands=true")
    with pytest.raises(UserError, match=r"data\.allow_commands=true"):
        open_corpus(good)


def test_shards_hold_the_same_for_asrkit_and_for_lhotse(cli, formats, tmp_path):
    shard = ["shard", formats["kaldi segments"], tmp_path / "out", "data.shard_size=4"]
    assert cli(*shard).stdout.endswith("10 utterances in 3 shards\n")
    expected = open_corpus(formats["nemo"])
    assert_same_utterances(tmp_path / "out", expected)
    for cut, utterance in zip(CutSet.from_shar(in_dir=tmp_path / "out"), expected, strict=True):
        assert (cut.supervisions[0].id, cut.supervisions[0].text) == (utterance.id, utterance.text)
        np.testing.assert_array_equal(cut.load_audio()[0], load_audio(utterance, 16000))
    assert_refused(cli(*shard), "not an empty folder")


def test_sharding_names_what_it_leaves_out(cli, tmp_path):
    write_audio(tmp_path / "a.wav", rate=96_001)  # which FLAC cannot store
    (tmp_path / "b.wav").write_text("not audio")
    manifest = write_rows(tmp_path / "m.json", row(), row("b.wav", duration=1))
    result = cli("shard", manifest, tmp_path / "out")
    assert (result.returncode, len(open_corpus(tmp_path / "out"))) == (1, 1)
    assert "m.json:2" in result.stderr
    assert_refused(cli("shard", manifest, tmp_path / "x", "data.shard_sise=2"), "data.shard_size")


def test_one_tar_is_its_own_rows(formats):
    for data in (formats["tarred folder"], formats["tarred without shard ids"].parent):
        assert [u.id for u in open_corpus(data / "audio_1.tar")] == [
            f"utt00{n}" for n in range(5, 10)
        ]


def test_further_rows_of_one_member(tmp_path):
    samples = write_audio(tmp_path / "a.wav", 2.0)
    with tarfile.open(tmp_path / "audio_0.tar", "w") as tar:
        tar.add(tmp_path / "a.wav", "a.wav")
    part = row("a-sub1.wav", offset=1.5, duration=0.5, shard_id=0)
    [utterance] = open_corpus(write_rows(tmp_path / "any name.json", part))
    np.testing.assert_array_equal(load_audio(utterance, 16000), samples[24000:, 0])


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda tar: tar.write_bytes(tar.read_bytes()[:9000]), "is truncated"),
        (lambda tar: tar.write_bytes(b"\x1f\x8b"), "is compressed"),
        (lambda tar: tar.write_text("text"), "not a tar archive"),
        (lambda tar: tar.unlink(), "No such file"),
    ],
)
def test_a_damaged_shard_spoils_only_its_rows(formats, tmp_path, damage, phrase):
    for kind, name in (("shar", "recording.000001.tar"), ("tarred folder", "audio_1.tar")):
        folder = shutil.copytree(formats[kind], tmp_path / kind)
        damage(folder / name)
        [problem] = problems(folder)
        assert phrase in problem.reason
        assert name in problem.reason


def test_a_shard_without_its_cuts_is_not_passed_over(formats, tmp_path):
    folder = shutil.copytree(formats["shar"], tmp_path / "shar")
    (folder / "cuts.000002.jsonl.gz").unlink()
    with pytest.raises(UserError, match=r"recording\.000002\.tar: .*lost its cuts"):
        open_corpus(folder)


def test_a_tar_without_its_manifest_is_not_passed_over(formats, tmp_path):
    folder = shutil.copytree(formats["tarred folder"], tmp_path / "set")
    for name in ("tarred_audio_manifest.json", "sharded_manifests/manifest_1.json"):
        (folder / name).unlink()
    with pytest.raises(UserError, match=r"audio_1\.tar: .*lost its manifest"):
        open_corpus(folder)


def test_good_rows_never_replace_a_file_of_the_corpus(cli, formats):
    part = formats["tarred folder"] / "sharded_manifests/manifest_0.json"
    for data, output in (("kaldi", formats["kaldi"] / "text"), ("tarred manifests", part)):
        assert_refused(cli("check", formats[data], "--write-good", output), "one of the inputs")


def test_a_command_that_fails_is_quoted(tmp_path):
    write_rows(tmp_path / "wav.scp", "a echo no sph2pipe here >&2; exit 3 |")
    write_rows(tmp_path / "text", "a yes")
    with pytest.raises(UserError, match=r"wav.scp:1: .*exited with 3 \(no sph2pipe here\)"):
        open_corpus(tmp_path, allow_commands=True)


def test_brace_patterns(tmp_path):
    assert expand("{a,b}_{08..10}") == [f"{x}_{n}" for x in "ab" for n in ("08", "09", "10")]
    assert expand("a{b}{1..}") == ["a{b}{1..}"]
    (literal := tmp_path / "{0..1}").touch()
    assert expand(str(literal)) == [str(literal)]
    for pattern in ("{0..999999999999}", "{0..999}" * 3):
        with pytest.raises(UserError, match="over 100,000"):
            expand(pattern)


def test_a_pattern_that_the_shell_has_expanded_trains_on_every_shard(train, formats):
    words = [f"data.train={formats['tarred folder']}/audio_{n}.tar" for n in (0, 1)]
    assert "kept in 10 utterances" in train(*words, "trainer.max_steps=0").stderr
