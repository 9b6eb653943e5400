import numpy as np
import pytest
import soundfile
import soxr

from asrkit.data.audio.loading import load_audio, prepare_samples
from asrkit.data.index import open_input
from asrkit.data.records import RowError
from asrkit.errors import UserError
from tests.data.files import noise, row, tone, write_audio, write_rows

FORMATS = [
    ("WAV", "PCM_16"),
    ("WAV", "PCM_24"),
    ("WAV", "ULAW"),
    ("WAV", "GSM610"),
    ("WAVEX", "FLOAT"),
    ("RF64", "PCM_16"),
    ("AIFF", "PCM_16"),
    ("AU", "PCM_16"),
    ("NIST", "PCM_16"),
    ("FLAC", "PCM_16"),
    ("OGG", "OPUS"),
    ("OGG", "VORBIS"),
    ("MP3", "MPEG_LAYER_III"),
]


def load(path, **fields):
    [utterance] = open_input(write_rows(path.with_name("m.json"), row(path.name, **fields)))
    return load_audio(utterance, 16000)


@pytest.mark.parametrize(("container", "subtype"), FORMATS)
def test_a_segment_is_that_part_of_the_whole(tmp_path, container, subtype):
    soundfile.write(tmp_path / "a", tone(3.0), 16000, subtype, format=container)
    whole = load(tmp_path / "a")
    assert np.abs(whole[:48000] - tone(3.0)).mean() < 0.03
    for start in (4800, 20800, 33600):
        part = load(tmp_path / "a", offset=start / 16000, duration=0.5)
        np.testing.assert_allclose(part, whole[start : start + 8000], atol=0.01)


@pytest.mark.parametrize(("container", "subtype"), FORMATS)
def test_a_truncated_file_is_noticed_without_a_stated_duration(tmp_path, container, subtype):
    path = tmp_path / "a"
    write_audio(path, 4.0, format=container, subtype=subtype)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(RowError, match=r"truncated|damaged"):
        load(path)


def test_an_mp3_longer_than_it_says_is_not_cut_short(tmp_path):
    path = tmp_path / "a.mp3"
    write_audio(path, 2.0)
    path.write_bytes(path.read_bytes() * 2)
    assert len(load(path)) / 16000 == pytest.approx(4.0, abs=0.25)


@pytest.mark.parametrize("size", [0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_written_to_a_pipe_is_read_whole(tmp_path, size):
    path = tmp_path / "a.wav"
    samples = write_audio(path)
    data = path.read_bytes()
    path.write_bytes(data[:40] + size.to_bytes(4, "little") + data[44:])
    np.testing.assert_array_equal(load(path), samples[:, 0])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"duration": 1.6}, "ends at 1.6 s, but .* lasts 2 s.*give an offset"),
        ({"duration": 2.4}, "ends at 2.4 s"),
        ({"offset": 1.0, "duration": 1.4}, "ends at 2.4 s"),
        ({"offset": 2.1, "duration": 0.1}, "starts at 2.1 s"),
        ({"channel": 1}, "no channel 1"),
    ],
)
def test_audio_is_never_made_to_fit_its_row(tmp_path, fields, message):
    write_audio(tmp_path / "a.wav", 2.0)
    with pytest.raises(RowError, match=message):
        load(tmp_path / "a.wav", **fields)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_files_and_arrays_are_downmixed_and_resampled_alike(tmp_path, rate):
    samples = write_audio(tmp_path / "a.wav", 0.5, rate, channels=2)
    mono = samples.mean(1)
    expected = mono if rate == 16000 else soxr.resample(mono, rate, 16000, quality="HQ")
    np.testing.assert_array_equal(load(tmp_path / "a.wav"), expected)
    for array in (
        mono,
        mono[None],
        samples,
        samples.T,
        samples.astype(np.float64),
        (samples * 2**15).astype(np.int16),
        (samples * 2**31).astype(np.int32),
    ):
        np.testing.assert_array_equal(prepare_samples(array, rate, 16000), expected, strict=True)


def test_unsigned_pcm_is_centred():
    assert prepare_samples(np.array([0, 128, 192], np.uint8), 8000, 8000).tolist() == [-1, 0, 0.5]


@pytest.mark.parametrize("shape", [(0,), (0, 2), (2, 0)])
def test_no_samples_stay_none(shape):
    assert prepare_samples(np.zeros(shape), 8000, 16000).shape == (0,)


@pytest.mark.parametrize(
    ("samples", "rate", "message"),
    [
        (np.array([0, np.nan]), 8000, "NaN"),
        (np.array([0, 1e300]), 8000, "infinite"),
        (np.zeros((1, 1, 9)), 8000, "shape"),
        (np.zeros((100, 900)), 8000, "shape"),
        (np.zeros(9, np.int64), 8000, "int64"),
        (noise(0.1), 0, "sample rate"),
    ],
)
def test_an_array_that_is_not_audio_is_refused(samples, rate, message):
    with pytest.raises(UserError, match=message):
        prepare_samples(samples, rate, 16000)
