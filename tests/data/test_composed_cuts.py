"""Cuts that lhotse itself loads, compared with what it loads by itself."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from lhotse import AudioSource, CutSet, Fbank, Recording, SupervisionSegment, fastcopy
from lhotse.features.io import NumpyFilesWriter

from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus
from asrkit.data.options import ReadOptions
from asrkit.data.readers.lhotse.sets import is_lhotse_yaml, read_yaml
from asrkit.data.records import Problem, RowError
from asrkit.data.scan import scan
from asrkit.data.shar import write_shar
from asrkit.data.stored_features import load_features
from asrkit.errors import UserError
from tests.data.files import tone, write_rows
from tests.data.test_cuts import places

RATE = 16000


def recorded(path, seconds=1.0, text=None, channels=1):
    rng = np.random.default_rng(len(str(path)))
    soundfile.write(path, rng.uniform(-0.3, 0.3, (round(seconds * RATE), channels)), RATE)
    cut = Recording.from_file(path).to_cut()
    if text:
        cut.supervisions = [SupervisionSegment(text, "r", 0, seconds, cut.channel, text)]
    return cut


def read(*cuts, **options):
    CutSet(list(cuts)).to_file("cuts.jsonl")
    return list(scan("cuts.jsonl", **{"strict": True, **options}))


def assert_sounds_like(utterance, cut):
    np.testing.assert_allclose(load_audio(utterance, RATE), cut.load_audio().mean(0), atol=1e-5)


@pytest.fixture
def one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return recorded("one.wav", text="one")


def in_two_files(one):
    sources = [AudioSource("file", [0], "one.wav"), AudioSource("file", [1], "right.wav")]
    recorded("right.wav")
    cut = Recording("r", sources, RATE, RATE, 1.0).to_cut()
    return fastcopy(cut, supervisions=[fastcopy(one.supervisions[0], channel=[0, 1])])


FORMS = {
    "volume": lambda one: one.perturb_volume(5),
    "padded": lambda one: one.pad(2.0, direction="both"),
    "noise": lambda one: one.mix(recorded("babble.wav", 2.0, "ignored"), snr=10),
    "speed and volume": lambda one: one.perturb_speed(1.1).perturb_volume(0.5),
    "reverberated": lambda one: one.reverb_rir(recorded("rir.wav", 0.1).recording),
    "reverberated mix": lambda one: one.pad(1.5).reverb_rir(
        recorded("rir.wav", 0.1).recording, mix_first=True
    ),
    "clipped": lambda one: one.clip_amplitude(hard=True, gain_db=10),
    "two files": in_two_files,
}


@pytest.mark.parametrize("form", FORMS)
def test_it_sounds_as_in_lhotse(one, form, monkeypatch):
    cut = FORMS[form](one)
    (utterance,) = read(cut)
    expected = cut.load_audio().mean(0)
    monkeypatch.chdir("/")  # its paths were relative
    assert (utterance.text, utterance.duration) == ("one", pytest.approx(cut.duration))
    np.testing.assert_allclose(load_audio(utterance, RATE), expected, atol=1e-5)


def test_yaml_with_audio_in_it(one):
    one.supervisions[0].text = "one\n\n- two"
    cuts = one.move_to_memory(), one.pad(2.0), one.drop_supervisions()
    CutSet(list(cuts)).to_file("cuts.yaml.gz")
    assert is_lhotse_yaml("cuts.yaml.gz")
    *utterances, problem = read_yaml("cuts.yaml.gz", ReadOptions(strict=True))
    assert "no supervision" in problem.reason
    for utterance, cut in zip(utterances, cuts[:2], strict=True):
        assert utterance.text == "one - two"
        assert_sounds_like(utterance, cut)


def test_appended_cuts_are_one_utterance(one):
    one.custom = {"where": {"room": [1, 2]}, "clean": one.recording}
    cut = one.append(recorded("other.wav", text="two")).with_id("both")
    (utterance,) = read(cut)
    assert (utterance.id, utterance.text) == ("both", "one two")
    assert utterance.fields == {"where": {"room": [1, 2]}}
    assert_sounds_like(utterance, cut)


@pytest.mark.parametrize("mixed", [False, True])
def test_a_long_track_gives_an_utterance_a_supervision(one, mixed):
    cut = recorded("long.wav", 6.0).perturb_volume(2)
    cut.supervisions = [SupervisionSegment(f"s{n}", "r", n, 1.0, text="x") for n in (1, 4)]
    if mixed:
        cut = cut.mix(recorded("hum.wav", 3.0), snr=20).pad(7.0, direction="left")
    utterances = read(cut)
    assert [(u.id, u.duration) for u in utterances] == [("s1", 1.0), ("s4", 1.0)]
    for utterance, part in zip(utterances, cut.trim_to_supervisions(), strict=True):
        assert_sounds_like(utterance, part)


@pytest.mark.parametrize("factor", [0.4, 1.25])
def test_tempo_changes_the_length_and_not_the_pitch(one, factor):
    soundfile.write("one.wav", samples := tone(1.0), RATE)
    changed = load_audio(read(one.perturb_tempo(factor))[0], RATE)
    assert len(changed) == round(RATE / factor)
    pitches = [np.abs(np.fft.rfft(x)).argmax() * RATE / len(x) for x in (samples, changed)]
    assert pitches[1] == pytest.approx(pitches[0], abs=3)


def test_a_random_room_is_the_same_each_time_or_names_its_package(one):
    if not importlib.util.find_spec("torchaudio"):
        with pytest.raises(UserError, match="pip install torchaudio"):
            read(one.reverb_rir())
        return
    reverberated, other = read(one.reverb_rir(), one.pad(2.0))
    first, _, again = (load_audio(u, RATE) for u in (reverberated, other, reverberated))
    np.testing.assert_array_equal(first, again)


@pytest.mark.parametrize("seconds", [0.6, 1.4])
def test_a_file_of_another_length_is_not_padded_or_trimmed(one, seconds):
    (utterance,) = read(one.perturb_volume(2))
    recorded("one.wav", seconds)
    with pytest.raises(RowError, match=rf"one.wav lasts {seconds} s"):
        load_audio(utterance, RATE)


@pytest.mark.parametrize(
    ("kind", "source", "key"),
    [
        ("command", "touch ran; cat rir.wav", "allow_commands"),
        ("url", "pipe:touch ran; cat rir.wav", "allow_commands"),
        ("url", "http://127.0.0.1:9/rir.wav", "allow_urls"),
    ],
)
def test_commands_and_urls_anywhere_in_a_cut_need_their_key(one, kind, source, key):
    other = recorded("rir.wav", 0.1)
    plain = [one.reverb_rir(other.recording), one.mix(other, snr=5)]
    expected = [cut.load_audio()[0] for cut in plain]
    other.recording.sources[0] = AudioSource(kind, [0], source)
    cuts = one.reverb_rir(other.recording), one.mix(other, snr=5)
    [problem] = read(*cuts)
    assert problem.reason.startswith("in all 2 rows")
    assert f"data.{key}" in problem.reason
    assert not Path("ran").exists()
    if key == "allow_commands":
        for utterance, samples in zip(read(*cuts, allow_commands=True), expected, strict=True):
            np.testing.assert_allclose(load_audio(utterance, RATE), samples, atol=1e-5)


def test_endless_padding_is_refused_unloaded(one):
    assert "1 GiB" in read(one.pad(1e6))[0].reason


def test_mixed_features_are_lhotses_and_can_be_sharded(one):
    with NumpyFilesWriter("feats") as storage:
        speech, noise = (
            cut.compute_and_store_features(Fbank(), storage).drop_recording()
            for cut in (one, recorded("noise.wav"))
        )
    cuts = speech.pad(1.5), speech.mix(noise, snr=10)
    read(*cuts, features=True)
    Path("shar").mkdir()
    assert not list(write_shar(open_corpus("cuts.jsonl", features=True), Path("shar"), 10))
    for path in ("cuts.jsonl", "shar"):
        for utterance, cut in zip(scan(path, strict=True, features=True), cuts, strict=True):
            np.testing.assert_allclose(load_features(utterance), cut.load_features(), atol=1e-5)


def test_fields_travel_through_shar(one):
    one.custom = {"where": {"room": [1, 2]}}
    read(one)
    Path("shar").mkdir()
    assert not list(write_shar(open_corpus("cuts.jsonl"), Path("shar"), 10))
    write_rows(Path("shar/topic.000000.jsonl"), {"cut_id": "000000000", "topic": "digits"})
    assert open_corpus("shar")[0].fields == {"where": {"room": [1, 2]}, "topic": "digits"}


def test_a_truncated_shard_is_told_once(one):
    Path("shar").mkdir()
    CutSet([one.with_id(f"c{n}") for n in range(6)]).to_shar("shar", {"recording": "wav"})
    (archive,) = Path("shar").glob("*.tar")
    archive.write_bytes(archive.read_bytes()[:90_000])
    *whole, problem = scan("shar", strict=True)
    assert [len(load_audio(utterance, RATE)) for utterance in whole] == [RATE, RATE]
    assert "is truncated" in problem.reason
    assert problem.line == 3


@pytest.fixture(scope="module")
def elaborate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("elaborate")
    speech, rir = recorded(folder / "a.wav", 0.2, "one"), recorded(folder / "rir.wav", 0.1)
    cut = speech.reverb_rir(rir.recording).mix(rir.perturb_volume(2), snr=9).pad(0.3)
    return folder, json.dumps(cut.to_dict())


@settings(max_examples=200)
@given(st.data(), st.sampled_from([None, True, -1, 1e999, "", "x", [], [None], {}, [{}], "delete"]))
def test_any_damage_gives_a_rows_fault_or_samples(elaborate, data, value):
    folder, damaged = elaborate[0], json.loads(elaborate[1])
    container, key = data.draw(st.sampled_from(list(places(damaged))))
    if value == "delete":
        del container[key]
    else:
        container[key] = value
    (item,) = scan(str(write_rows(folder / "damaged.jsonl", damaged)), strict=True)
    try:
        assert isinstance(item, Problem) or np.isfinite(load_audio(item, RATE)).all()
    except RowError:
        assert item.cut
