import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus, open_input
from asrkit.errors import UserError
from tests.data.files import noise, problems, write_audio, write_rows
from tests.helpers import texts


def write_kaldi(folder, scp=("a a.wav",), **tables):
    write_audio(folder / "a.wav", 2.0)
    for name, lines in {"wav.scp": scp, **tables}.items():
        write_rows(folder / name, *lines)
    return folder


def test_without_segments_each_recording_is_an_utterance(tmp_path):
    write_audio(tmp_path / "with space.flac", 0.5)
    scp = ["a a.wav", "b\twith space.flac", 'c "with space.flac"']
    text = ["c NA", "b", "a  one \t two"]
    write_kaldi(tmp_path, scp, text=text, utt2spk=["a ann"], utt2dur=["a 1.99"])
    assert [(u.id, u.text, u.speaker, u.duration) for u in open_corpus(tmp_path)] == [
        ("a", "one two", "ann", 1.99),
        ("b", "", None, 0.5),
        ("c", "NA", None, 0.5),
    ]


@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 2000)).map(sorted), min_size=1))
def test_segments_give_exactly_their_samples(tmp_path_factory, spans):
    folder = write_kaldi(
        tmp_path_factory.mktemp("kaldi"),
        segments=[f"u{n} a {start / 1000} {end / 1000}" for n, (start, end) in enumerate(spans)],
        text=[f"u{n} word {n}" for n in reversed(range(len(spans)))],
    )
    for n, (utterance, (start, end)) in enumerate(zip(open_corpus(folder), spans, strict=True)):
        assert (utterance.text, utterance.origin) == (f"word {n}", f"{folder}/segments:{n + 1}")
        expected = noise(2.0)[16 * start : 16 * end, 0]
        np.testing.assert_array_equal(load_audio(utterance, 16000), expected)


def test_a_segment_may_run_to_the_end_and_name_a_channel(tmp_path):
    samples = write_audio(tmp_path / "b.wav", 1.0, channels=2)
    write_kaldi(tmp_path, ["b b.wav"], segments=["u b 0.25 -1 1"], text=["u x"])
    [utterance] = open_corpus(tmp_path)
    assert utterance.duration == 0.75
    np.testing.assert_array_equal(load_audio(utterance, 16000), samples[4000:, 1])


@pytest.mark.parametrize("opener", [open_corpus, open_input])
def test_a_pipe_is_refused_and_not_run(tmp_path, opener):
    write_kaldi(tmp_path, [f"a touch {tmp_path}/ran |"], text=["a x"])
    with pytest.raises(UserError, match=r"wav.scp:1: .*command"):
        opener(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_text_is_needed_only_for_a_corpus(tmp_path):
    write_kaldi(tmp_path)
    assert texts(open_input(tmp_path)) == [""]
    with pytest.raises(UserError, match="no file named text"):
        open_corpus(tmp_path)


def test_a_broken_link_to_segments_is_not_taken_for_their_absence(tmp_path):
    write_kaldi(tmp_path)
    (tmp_path / "segments").symlink_to("gone")
    with pytest.raises(UserError, match="segments: cannot read it"):
        open_input(tmp_path)


def test_each_fault_is_reported_once_at_its_own_line(tmp_path):
    write_kaldi(
        tmp_path,
        ["a a.wav", "b gone.wav", "c feats.ark:12", "d"],
        segments=["u1 a 0 1", "u2 b 0 1", "u3 z 0 1", "u4 a 1 0.5", "u5 a 1", "u6 a 0 1"],
        text=["u1 x", "u2 x", "u3 x", "u4 x", "u5 x", "u1 y", "u7 x"],
    )
    expected = [
        ("wav.scp:2", "no audio file"),
        ("wav.scp:3", "Kaldi archive"),
        ("wav.scp:4", "no audio path"),
        ("text:6", "already on line 1"),
        ("segments:4", "before its start"),
        ("segments:5", "3 fields"),
        ("segments:3", "z is not in"),
        ("segments:6", "u6 is not in"),
        ("text:7", "u7 is not in"),
    ]
    for problem, (place, cause) in zip(problems(tmp_path), expected, strict=True):
        assert str(problem).startswith(f"{tmp_path}/{place}: ")
        assert cause in problem.reason
