import os

import pytest

from asrkit.data.index import open_corpus, open_input
from asrkit.errors import UserError
from tests.data.files import row, write_audio, write_rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\n \n", "is empty"),
        (b"a.wav|no header\n", ":1: this is no format.*header"),
        (b'{"audio_filepath": "a.wav"', ":1: this is not valid JSON"),
        (b'{"sound": "a.wav"}', ":1: no column holds audio .the columns are: sound."),
        (b'{"id": "s", "recording_id": "r"}', "need their recordings"),
        (bytes(range(128, 256)), "not UTF-8"),
    ],
)
@pytest.mark.parametrize("opener", [open_corpus, open_input])
def test_a_file_that_is_not_data_is_refused_with_its_cause(tmp_path, opener, content, message):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(UserError, match=f"^{tmp_path}/data.*{message}"):
        opener(tmp_path / "data")


def test_a_path_that_is_not_data_is_refused_with_its_cause(tmp_path):
    write_audio(tmp_path / "audio/a.wav")
    write_rows(tmp_path / "train.json", row())
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for opener, name, message in [
        (open_corpus, "trian.json", "no such file.*Did you mean train.json"),
        (open_input, "a.wav", "no such file"),
        (open_corpus, "audio", "no wav.scp"),
        (open_corpus, "audio/a.wav", "no transcript"),
        (open_input, "empty", "no audio files"),
        (open_input, "pipe", "pipe or a device"),
    ]:
        with pytest.raises(UserError, match=message):
            opener(tmp_path / name)


def test_rows_are_indexed_as_in_a_list(tmp_path):
    write_audio(tmp_path / "a.wav")
    corpus = open_corpus(write_rows(tmp_path / "m", row(text="один"), row(text="二", channel=0)))
    assert (corpus.path, corpus.durations.tolist()) == (f"{tmp_path}/m", [1.0, 1.0])
    assert (corpus[0].text, corpus[-1].text, corpus[1].channels) == ("один", "二", (0,))
    with pytest.raises(IndexError):
        corpus[2]


def test_a_folder_gives_its_visible_audio_in_order_under_the_path_as_given(tmp_path, monkeypatch):
    for name in ["b.wav", "a/z.FLAC", "._b.wav", ".cache/c.wav"]:
        write_audio(tmp_path / "in" / name)
    (tmp_path / "in/notes.txt").write_text("x")
    (tmp_path / "in/video.m4a").write_text("x")
    (tmp_path / "in/a/loop").symlink_to("..")
    monkeypatch.chdir(tmp_path)
    ids = [utterance.id for utterance in open_input("./in/")]
    assert ids == ["./in/a/z.FLAC", "./in/b.wav", "./in/video.m4a"]


@pytest.mark.parametrize("name", ["clip.wav", "clip", "clip.json"])
def test_an_audio_file_is_known_whatever_its_name(tmp_path, name):
    write_audio(tmp_path / name, 0.5, format="WAV")
    [utterance] = open_input(str(tmp_path / name))
    assert (utterance.id, utterance.origin) == (str(tmp_path / name),) * 2
    assert utterance.duration == 0.5
