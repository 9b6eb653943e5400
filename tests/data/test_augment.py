import numpy as np
import pytest
import soundfile

from asrkit.data.augment import Augmentation
from asrkit.data.dataset import SpeechDataset
from asrkit.data.index import open_corpus
from asrkit.errors import UserError
from tests.data.files import tone, write_audio


def test_an_epochs_durations_are_those_of_its_audio(speech):
    plain = SpeechDataset([open_corpus(speech)], sample_rate=8000)
    augmentation = Augmentation(seed=3, speeds=[0.8, 1.0, 1.25])
    first, again, second = (plain.augmented(augmentation, epoch) for epoch in (0, 0, 1))
    assert first[range(30)].audio.lengths / 8000 == pytest.approx(first.durations, abs=2e-3)
    assert set(np.round(plain.durations / first.durations, 6)) == {0.8, 1.0, 1.25}
    assert first[[7]].audio.values.equal(again[[7]].audio.values)
    assert not np.array_equal(first.durations, second.durations)


def decibels(sound, reference):
    return 10 * np.log10(np.square(sound).mean() / np.square(reference).mean())


@pytest.mark.parametrize("seconds", [0.3, 5.0])  # shorter than the speech, and longer
def test_noise_has_its_level_and_follows_seed_epoch_and_row(tmp_path, seconds):
    write_audio(tmp_path / "noise.flac", seconds, rate=44100, channels=2)
    options = {"noise": str(tmp_path), "noise_share": 1.0, "noise_snr_db": [8, 12]}
    clean = tone(1.0)

    def noisy(seed, epoch, row):
        return Augmentation(seed=seed, **options).apply(clean, 16000, epoch, row)

    versions = [noisy(0, 0, 0), noisy(1, 0, 0), noisy(0, 1, 0), noisy(0, 0, 1)]
    assert len({version.tobytes() for version in [*versions, noisy(0, 0, 0)]}) == 4
    for version in versions:
        assert version.dtype == np.float32
        assert 8 <= decibels(clean, version - clean) <= 12
        assert (version - clean)[-100:].any()


def test_reverberation_has_its_probability_and_keeps_length_level_and_time(tmp_path):
    response, click = np.zeros(800), np.zeros(4000, np.float32)
    response[[100, 500]], click[1000] = (0.8, 0.6), 1
    soundfile.write(tmp_path / "room.wav", response, 16000, "FLOAT")
    augmentation = Augmentation(seed=0, reverb=str(tmp_path), reverb_share=0.25)
    augmented = np.stack([augmentation.apply(click, 16000, 0, row) for row in range(200)])
    wet = augmented[(augmented != click).any(1)]
    assert len(wet) == pytest.approx(50, abs=20)
    np.testing.assert_allclose(wet[0], np.pad(response, (900, 2300)), atol=1e-6)


def test_gain():
    augmentation, clean = Augmentation(seed=0, gain_db=[-6, 3]), tone(0.1)
    gains = [decibels(augmentation.apply(clean, 16000, 0, row), clean) for row in range(200)]
    assert (min(gains), max(gains)) == pytest.approx((-6, 3), abs=0.3)


def test_silence_on_either_side_makes_no_nan(tmp_path):
    soundfile.write(tmp_path / "zeros.wav", np.zeros(800), 16000)
    sets = {"noise": str(tmp_path), "reverb": str(tmp_path), "noise_share": 1, "reverb_share": 1}
    for samples in (tone(0.1), np.zeros(100, np.float32)):
        np.testing.assert_array_equal(
            Augmentation(seed=0, **sets).apply(samples, 16000, 0, 0), samples
        )


def test_a_broken_noise_file_is_refused_at_the_start(tmp_path):
    (tmp_path / "hum.wav").write_text("not audio")
    with pytest.raises(UserError, match=r"hum\.wav: cannot decode"):
        Augmentation(seed=0, noise=str(tmp_path))


def test_noise_that_goes_bad_later_is_named_once_and_the_speech_is_kept(tmp_path, caplog):
    write_audio(tmp_path / "hum.wav")
    augmentation, clean = Augmentation(seed=0, noise=str(tmp_path), noise_share=1), tone(0.1)
    (tmp_path / "hum.wav").unlink()
    for row in range(3):
        np.testing.assert_array_equal(augmentation.apply(clean, 16000, 0, row), clean)
    assert caplog.text.count("hum.wav") == 1
