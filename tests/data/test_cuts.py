import copy

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from lhotse import AudioSource, CutSet, Recording, SupervisionSegment

from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus, open_input
from asrkit.data.records import Problem
from asrkit.data.scan import scan
from asrkit.errors import UserError
from tests.data.files import noise, problems, tone, write_audio, write_rows
from tests.helpers import texts


def make_cut(path):
    cut = Recording.from_file(path).to_cut()
    cut.supervisions = [
        SupervisionSegment("one", cut.recording_id, 1.0, 0.5, text="One", speaker="ann"),
        SupervisionSegment("two", cut.recording_id, 1.75, 1.0, text="Two"),
    ]
    return cut


def save(folder, *cuts):
    CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl.gz")
    return folder / "cuts.jsonl.gz"


@pytest.fixture(scope="module")
def cut(tmp_path_factory):
    path = tmp_path_factory.mktemp("cuts") / "a.wav"
    write_audio(path, 4.0)
    return make_cut(path)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda cut: [cut],
        lambda cut: [cut.truncate(offset=0.5)],
        lambda cut: cut.trim_to_supervisions(),
        lambda cut: cut.cut_into_windows(2.0),
        lambda cut: [cut.resample(8000)],
    ],
    ids=["whole", "late", "trimmed", "windows", "resampled"],
)
def test_each_supervision_becomes_one_utterance(tmp_path, cut, arrange):
    one, two = open_corpus(save(tmp_path, *arrange(cut)))
    assert (one.id, one.text, one.speaker, two.id, two.text) == ("one", "One", "ann", "two", "Two")
    np.testing.assert_array_equal(load_audio(one, 16000), noise(4.0)[16000:24000, 0])
    np.testing.assert_array_equal(load_audio(two, 16000), noise(4.0)[28000:44000, 0])


def test_supervisions_that_share_only_an_id_are_both_kept(tmp_path, cut):
    parts = [cut.truncate(offset=offset, duration=0.9) for offset in (0.0, 2.0)]
    for part in parts:
        part.supervisions = [SupervisionSegment("same", cut.recording_id, 0, 1.0, text="x")]
    assert [utterance.offset for utterance in open_corpus(save(tmp_path, *parts))] == [0.0, 2.0]


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_speed_perturbed_cuts_sound_as_they_do_in_lhotse(tmp_path, factor):
    soundfile.write(tmp_path / "a.wav", tone(4.0), 16000)
    cut = make_cut(tmp_path / "a.wav").perturb_speed(factor)
    corpus = open_corpus(save(tmp_path, cut))
    for utterance, part in zip(corpus, cut.trim_to_supervisions(), strict=True):
        ours, theirs = load_audio(utterance, 16000), part.load_audio()[0]
        assert abs(len(ours) - len(theirs)) <= 1
        np.testing.assert_allclose(ours[100:7000], theirs[100:7000], atol=0.06)


def test_a_supervision_that_overlapping_cuts_repeat_is_read_once(tmp_path, cut):
    for cuts in (cut.cut_into_windows(2.0, hop=0.5), [cut, cut.with_id("again")]):
        assert texts(open_corpus(save(tmp_path, *cuts))) == ["One", "Two"]


def test_a_supervision_picks_its_channel_from_the_file_that_holds_it(tmp_path):
    mono = write_audio(tmp_path / "mono.wav")
    stereo = write_audio(tmp_path / "stereo.wav", channels=2)
    sources = [AudioSource("file", [0], "mono.wav"), AudioSource("file", [1, 2], "stereo.wav")]
    cut = Recording("r", sources, 16000, 16000, 1.0).to_cut()
    cut.supervisions = [
        SupervisionSegment(f"s{n}", "r", 0, 1.0, channel=channel, text="x")
        for n, channel in enumerate([0, 2, [1, 2]])
    ]
    expected = [mono[:, 0], stereo[:, 1], stereo.mean(1)]
    for utterance, samples in zip(open_corpus(save(tmp_path, cut)), expected, strict=True):
        np.testing.assert_array_equal(load_audio(utterance, 16000), samples)


@pytest.mark.parametrize("opener", [open_corpus, open_input])
def test_a_command_is_refused_and_not_run(tmp_path, cut, opener):
    cut = copy.deepcopy(cut)
    cut.recording.sources = [AudioSource("command", [0], f"touch {tmp_path}/ran")]
    with pytest.raises(UserError, match=r"cuts.jsonl.gz:1: .*data.allow_commands=true"):
        opener(save(tmp_path, cut))
    assert not (tmp_path / "ran").exists()


def test_cuts_that_cannot_be_read_faithfully_are_problems(tmp_path, cut):
    faults = {
        "words that the audio lacks": cut.truncate(duration=1.2).pad(5.0),
        "no supervision": cut.drop_supervisions(),
    }
    found = problems(save(tmp_path, *faults.values(), cut))
    for line, (problem, cause) in enumerate(zip(found, faults, strict=True), 1):
        assert problem.line == line
        assert cause in problem.reason


def test_a_cut_without_supervisions_can_be_transcribed(tmp_path, cut):
    bare = cut.drop_supervisions().truncate(offset=1.0).with_id("bare")
    [utterance] = open_input(save(tmp_path, bare))
    assert (utterance.id, utterance.offset, utterance.duration) == ("bare", 1.0, 3.0)


def places(node):
    """Each (container, key) of a JSON value."""
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@settings(max_examples=300)
@given(st.data(), st.sampled_from([None, True, -1, 1e999, "", "x", [], [None], {}, [{}], "delete"]))
def test_any_damage_to_a_cut_gives_problems_or_sound_utterances(tmp_path_factory, cut, data, value):
    damaged = cut.perturb_speed(1.1).to_dict()
    container, key = data.draw(st.sampled_from(list(places(damaged))))
    if value == "delete":
        del container[key]
    else:
        container[key] = value
    path = write_rows(tmp_path_factory.getbasetemp() / "damaged.jsonl", damaged)
    items = list(scan(str(path), strict=True))
    assert items
    for item in items:
        assert isinstance(item, Problem) or 0 <= item.offset + item.duration < np.inf
