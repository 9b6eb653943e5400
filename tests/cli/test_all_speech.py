"""Quiet speakers, channels and refilled buffers, on NeMo's digits model."""

import json

import jiwer
import numpy as np
import pytest
import soundfile

import asrkit
from asrkit.data.audio.agc import with_agc
from asrkit.data.audio.downmix import channels_differ
from asrkit.data.audio.levels import HOP, levels_of
from asrkit.data.audio.loading import load_audio
from asrkit.data.audio.vad import find_chunks
from asrkit.data.index import open_corpus
from asrkit.errors import UserError
from tests.helpers import assert_refused, read_rows, write_rows

RATE = 8000


@pytest.fixture(scope="module")
def model(test_data):
    return test_data / "nemo/fastconformer_hybrid.nemo"


@pytest.fixture(scope="module")
def recognizer(model):
    return asrkit.load(model)


@pytest.fixture(scope="module")
def turns(test_data):
    """Two speakers in turn, as samples at one level and their text."""
    corpus = open_corpus(test_data / "digits/dev")
    speakers = [[x for x in corpus if name in x.audio][:8] for name in ("theo", "lucas")]
    clips = [(load_audio(x, RATE), x.text) for pair in zip(*speakers, strict=True) for x in pair]
    return [(0.08 * samples / samples.std(), text) for samples, text in clips]


def hiss(length, level=-75):
    return np.random.default_rng(0).normal(0, 10 ** (level / 20), length).astype(np.float32)


def conversation(turns, down, pause):
    """Its samples, and which of them are of a turn."""
    quiet = [samples * 10 ** (-down * (n % 2) / 20) for n, (samples, _) in enumerate(turns)]
    audio = np.concatenate([np.pad(samples, (0, round(pause * RATE))) for samples in quiet])
    return audio + hiss(len(audio)), np.abs(audio) > 10 ** (-down / 20) * 0.08


@pytest.mark.parametrize("pause", [0.1, 3.0])
@pytest.mark.parametrize("down", [0, 25, 30, 40])
def test_the_vad_keeps_a_quiet_speaker_and_leaves_out_long_pauses(turns, down, pause):
    audio, is_speech = conversation(turns, down, pause)
    kept = np.zeros(len(audio), bool)
    for start, end in find_chunks(levels_of(audio, RATE), window=20):
        kept[round(start * RATE) : round(end * RATE)] = True
    assert kept[is_speech].all()
    assert (~kept).sum() / RATE >= len(turns) * (pause - 0.6)


def test_a_step_in_the_noise_floor_is_not_speech():
    levels = np.repeat([-90.0, -60, -45, -90, -10], [300, 300, 300, 300, 50])
    assert find_chunks(levels, window=20) == [(pytest.approx(1200 * HOP, abs=0.3), 1250 * HOP)]


def test_agc_raises_the_quiet_turn_alone(turns):
    loud = turns[1][0]
    audio = np.concatenate([loud, loud / 10**1.5, loud])
    gains = [20 * np.log10(x.std() / loud.std()) for x in np.split(with_agc(audio, RATE), 3)]
    assert gains[::2] == pytest.approx([0, 0], abs=1)
    assert -13 < gains[1] < 0


def test_agc_leaves_noise_in_a_pause_alone(turns):
    time = np.arange(3 * RATE) / RATE
    bursts = hiss(len(time), -55) * (np.sin(9 * time) > 0)
    for noise in (bursts, 0.002 * np.sin(2 * np.pi * 100 * time, dtype=np.float32)):
        audio = np.concatenate([turns[1][0], noise + hiss(len(time)), turns[1][0]])
        assert with_agc(audio, RATE) is audio


def test_agc_also_serves_audio_that_is_not_cut(model, recognizer, turns):
    audio, _ = conversation(turns[:4], down=30, pause=0.2)
    assert len(audio) / RATE < recognizer.longest_uncut
    reference = " ".join(text for _, text in turns[:4])
    both = recognizer, asrkit.load(model, agc=False)
    raised, plain = (x.transcribe(audio, sample_rate=RATE)[0].text for x in both)
    assert jiwer.wer(reference, raised) < jiwer.wer(reference, plain)


def test_a_quiet_speaker_is_transcribed_as_well_as_alone(recognizer, turns, tmp_path):
    audio, _ = conversation(turns, down=30, pause=0.2)
    soundfile.write(tmp_path / "call.wav", audio, RATE)
    reference = " ".join(text for _, text in turns)
    for found in recognizer.transcribe([tmp_path / "call.wav", audio], sample_rate=RATE):
        assert jiwer.wer(reference, found.text) < 0.05


def test_what_the_vad_leaves_out_is_reported(cli, model, recognizer, turns, tmp_path):
    audio, _ = conversation(turns[:4], down=0, pause=10)
    soundfile.write(tmp_path / "a.wav", audio, RATE)
    result = cli("transcribe", model, tmp_path / "a.wav", "--format=jsonl")
    left_out = json.loads(result.stdout)["left_out"]
    assert left_out == pytest.approx(39, abs=1.5)
    assert f"left out {left_out} s of {len(audio) / RATE:.1f} s" in result.stderr
    [found] = recognizer.transcribe(audio, sample_rate=RATE)
    assert found.left_out == pytest.approx(left_out, abs=0.5)


@pytest.fixture(scope="module")
def call(recognizer, turns, tmp_path_factory):
    """A file with a turn on each channel, its samples, and each one's text alone."""
    (first, _), (second, _) = turns[:2]
    sides = np.stack([np.pad(first, (0, len(second))), np.pad(second, (len(first), 0))], axis=1)
    soundfile.write(path := tmp_path_factory.mktemp("call") / "call.wav", sides, RATE, "FLOAT")
    return path, sides, [x.text for x in recognizer.transcribe([*sides.T], sample_rate=RATE)]


def test_a_call_is_averaged_with_a_warning_or_read_by_channel(cli, model, call):
    path, _, said = call
    for keys in ([], ["decoding.window=3"]):
        assert "hold different speech" in cli("transcribe", model, path, *keys).stderr
    for value, expected in [("split", said), (1, said[1:])]:
        result = cli("transcribe", model, path, f"data.channels={value}")
        assert (result.stdout.splitlines(), result.stderr) == (expected, "")
    assert_refused(cli("transcribe", model, path, "data.channels=2"), "no channel 2")
    assert_refused(cli("transcribe", model, path, "data.channels=left"), "average, split")


def test_python_chooses_the_channels_of_files_and_arrays(recognizer, call, caplog):
    path, sides, said = call
    for channels, expected in [("split", said), (1, said[1:])]:
        found = recognizer.transcribe([sides.T, path], sample_rate=RATE, channels=channels)
        assert [transcript.text for transcript in found] == 2 * expected
    assert not caplog.text
    recognizer.transcribe(sides, sample_rate=RATE)
    assert "channels of input 0 hold different speech" in caplog.text


def test_an_arrays_channels_share_its_id(recognizer, call):
    found = recognizer.transcribe([call[1], call[1]], sample_rate=RATE, channels="split")
    assert [transcript.id for transcript in found] == ["0", "0", "1", "1"]


def test_clips_can_be_prepared_and_transcribed_by_key(recognizer, call):
    _, sides, said = call
    clips = {7: recognizer.prepare_clip(sides[:, 1], RATE, "the caller")}
    assert [(key, x.id, x.text) for key, x in recognizer.transcribe_clips(clips)] == [
        (7, "7", said[1])
    ]


def test_for_each_takes_its_released_arguments(recognizer, test_data):
    dataset = recognizer.dataset_of([corpus := open_corpus(test_data / "digits/dev")])
    assert recognizer.for_each(dataset, [1], lambda x: x.text, "Reading") == {1: corpus[1].text}


def test_check_notes_a_call_and_splits_it_into_rows_with_ids_of_their_own(cli, call, tmp_path):
    row = {"audio_filepath": str(call[0]), "text": "one", "id": "c"}
    manifest, good = write_rows(tmp_path / "m.jsonl", [row]), tmp_path / "good.jsonl"
    assert json.loads(cli("check", manifest, "--json").stdout)["differing_channels"] == [
        str(call[0])
    ]
    assert cli("check", manifest, "data.channels=split", "--write-good", good).returncode == 0
    found = [(row["id"], row["channel_selector"]) for row in read_rows(good)]
    assert found == [("c#0", [0]), ("c#1", [1])]
    assert "the row is of channel 0" in cli("check", good, "data.channels=1").stdout


def test_every_command_that_averages_a_call_says_so(cli, test_data, model, call, tmp_path):
    data = write_rows(tmp_path / "m.jsonl", [{"audio_filepath": str(call[0]), "text": "one"}])
    streaming = test_data / "nemo/fastconformer_streaming.nemo"
    for arguments in [
        ("evaluate", model, data),
        ("align", model, data),
        ("transcribe", streaming, data, "decoding.stream=true"),
        ("shard", data, tmp_path / "averaged"),
    ]:
        assert cli(*arguments).stderr.count("hold different speech") == 1
    assert "2 utterances" in cli("shard", data, tmp_path / "split", "data.channels=split").stdout


def test_training_warns_once_of_calls_or_splits_them(train, call, tmp_path):
    rows = [{"audio_filepath": str(call[0]), "text": "one", "id": n} for n in range(4)]
    keys = "heads=ctc", f"data.train={write_rows(tmp_path / 'm.jsonl', rows)}"
    assert train(*keys).stderr.count("hold different speech") == 1
    result = train(*keys, "data.channels=split", f"run_dir={tmp_path / 'split'}")
    assert "8 utterances" in result.stderr
    assert "hold different speech" not in result.stderr
    assert "duplicate" not in result.stderr


@pytest.mark.parametrize("wrong", [{"model": None}, {"device": [0]}, {"trust_code": "no"}])
def test_load_names_a_wrong_argument(model, wrong):
    with pytest.raises(UserError, match=f"{next(iter(wrong))} cannot be"):
        asrkit.load(**{"model": model} | wrong)


def test_channels_with_the_same_speech_do_not_differ(turns):
    speech = turns[1][0]
    echo = 0.3 * np.convolve(speech, hiss(1600, 0) * np.geomspace(1, 1e-3, 1600))[: len(speech)]
    for other in (speech, -speech, np.roll(speech, 40), echo, 0 * speech, hiss(len(speech), -40)):
        assert not channels_differ(np.stack([speech, other], axis=1), RATE)
    assert channels_differ(np.stack([speech, 0.05 * speech[::-1]], axis=1), RATE)


@pytest.mark.parametrize("gains", [(1, -1), (0.9, -1), (1, 1, -1, -1)])
def test_channels_of_opposite_sign_do_not_cancel(recognizer, turns, tmp_path, gains):
    speech, text = turns[1]
    channels = speech[:, None] * gains + hiss((len(speech), len(gains)))
    channels += 0.1 * np.sin(2 * np.pi * 50 * np.arange(len(speech)) / RATE)[:, None]  # mains hum
    soundfile.write(tmp_path / "a.wav", channels, RATE)
    found = recognizer.transcribe([tmp_path / "a.wav", channels], sample_rate=RATE)
    assert [transcript.text for transcript in found] == [text, text]


def test_a_generator_may_refill_its_buffer_but_not_its_file(recognizer, test_data, tmp_path):
    utterances = [*open_corpus(test_data / "digits/dev")][:3]
    clips = [load_audio(utterance, 16_000) for utterance in utterances]
    buffer = np.zeros(max(map(len, clips)), np.float32)

    def refilled():
        for clip in clips:
            buffer[: len(clip)] = clip
            yield buffer[: len(clip)]

    def rewritten():
        for clip in clips:
            soundfile.write(tmp_path / "clip.wav", clip, 16_000)
            yield tmp_path / "clip.wav"

    found = recognizer.transcribe(refilled(), sample_rate=16_000)
    assert found == recognizer.transcribe(clips, sample_rate=16_000)
    assert len({transcript.text for transcript in found}) == 3
    with pytest.raises(UserError, match="written again"):
        recognizer.transcribe(rewritten())


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (None, {}, "inputs cannot be of type NoneType"),
        (b"RIFF", {}, "cannot decode input 0"),
        ([None], {}, "input 0 is a NoneType"),
        ([{"wav": [0.0]}], {}, "input 0 is a dict"),
        (np.zeros(9), {"sample_rate": "16000"}, "sample rate cannot be '16000'"),
        (np.zeros(9), {"sample_rate": 16}, "sample rate cannot be 16"),
        (np.zeros(9), {"sample_rate": 8000, "channels": [0]}, "channels cannot be"),
        (np.zeros(9), {"sample_rate": 8000, "channels": 1}, "no channel 1"),
    ],
)
def test_wrong_arguments_are_named(recognizer, inputs, options, message):
    with pytest.raises(UserError, match=message):
        recognizer.transcribe(inputs, **options)
