"""`CutDataset` on each kind of cut that lhotse makes."""

import subprocess
import sys

import numpy as np
import pytest
import soundfile
from lhotse import CutSet, Recording, SupervisionSegment
from lhotse.cut import PaddingCut
from lhotse.dataset import CutConcatenate, CutMix, DynamicBucketingSampler, SimpleCutSampler
from lhotse.utils import fastcopy
from torch.utils.data import DataLoader

from asrkit.data import CutDataset
from asrkit.errors import UserError
from tests.data.files import tone, write_audio


class Letters:
    """A user's tokenizer: a token for each character, moved up by 1000 in French."""

    def encode_known(self, text, language=None):
        return [ord(character) + (1000 if language == "fr" else 0) for character in text]


@pytest.fixture
def cut(tmp_path):
    """Make a cut of noise from supervisions, each a text or (text, start, duration, language)."""

    def make(name, *supervisions, seconds=1.0, rate=16000, channels=1):
        write_audio(tmp_path / f"{name}.wav", seconds, rate, channels)
        whole = Recording.from_file(tmp_path / f"{name}.wav").to_cut()
        spans = [(s, 0, seconds, None) if isinstance(s, str) else s for s in supervisions]
        segments = [
            SupervisionSegment(f"{name}{n}", name, start, length, whole.channel, text, language)
            for n, (text, start, length, language) in enumerate(spans)
        ]
        return fastcopy(whole, id=name, supervisions=segments)

    return make


def load(*cuts, **options):
    return CutDataset(Letters(), **options)[CutSet(list(cuts))]


def test_every_kind_of_cut_gives_lhotses_audio_and_its_own_text(cut):
    a, b, noise = cut("a", "one"), cut("b", "two"), cut("n", seconds=0.5)
    stereo = cut("s", "both", channels=2)
    expected = [
        (a, "one"),
        (noise, ""),
        (stereo, "both"),
        (stereo.mix(noise, snr=10), "both"),
        (a.mix(noise, snr=10), "one"),
        (a.pad(2.0, direction="both"), "one"),
        (b.append(a), "two one"),
        (b.append(a, snr=5), "two one"),
        (a.append(b).merge_supervisions(), "one two"),
        (a.pad(2.0, direction="both").fill_supervision(), "one"),
        (a.perturb_speed(1.1), "one"),
        (a.perturb_volume(0.5), "one"),
        (a.append(b).perturb_speed(0.9), "one two"),
        (a.move_to_memory(), "one"),
        (PaddingCut("p", 0.5, 16000, 0, num_samples=8000), ""),
    ]
    batch = load(*(one for one, _ in expected))
    assert batch.unreadable == {}
    assert batch.ids == [one.id for one, _ in expected]
    assert batch.texts == [text for _, text in expected]
    for (one, text), audio, tokens in zip(
        expected, batch.audio.unbind(), batch.tokens.unbind(), strict=True
    ):
        np.testing.assert_allclose(audio, one.load_audio().mean(axis=0), atol=1e-7)
        assert tokens.tolist() == list(map(ord, text))


@pytest.mark.parametrize("rate", [8000, 44100])
def test_other_rates_are_resampled(tmp_path, rate):
    soundfile.write(tmp_path / "a.wav", tone(1, rate), rate)
    plain = Recording.from_file(tmp_path / "a.wav").to_cut()
    batch = load(plain, plain.pad(1.5), plain.resample(22050))
    assert batch.audio.lengths.tolist() == [16000, 24000, 16000]
    for audio in batch.audio.values:
        np.testing.assert_allclose(audio[200:15800], tone(1)[200:15800], atol=2e-3)


def test_supervisions_are_cleaned_joined_in_time_order_and_encoded_by_language(cut):
    talk = cut("a", (" cafe\u0301\t", 0.5, 0.5, "fr"), ("a  b", 0, 0.4, "en"), (None, 0, 1, None))
    talk.supervisions[1].custom = {"pnc": "yes"}
    talk.custom = {"task": "asr", "target": talk.recording}
    batch = load(talk)
    assert batch.texts == ["a b caf\xe9"]
    assert batch.tokens.values[0].tolist() == [*b"a b", *(ord(c) + 1000 for c in "caf\xe9")]
    assert batch.fields == [{"language": "en", "pnc": "yes", "task": "asr"}]


def test_babble_adds_no_text_and_no_fields(cut):
    babble = cut("n", ("chatter", 0, 0.4, "fr"), seconds=0.4)
    babble.custom = {"task": "noise"}
    mix = CutMix(CutSet([babble]), snr=10, p=1.0, preserve_id=True)
    batch = load(cut("a", "one"), cut("b", "two", seconds=2), cut_transforms=[mix])
    assert (batch.texts, batch.fields) == (["one", "two"], [{}, {}])
    assert batch.audio.values[0, 20000:].abs().max() > 0  # noise fills the padding too


def test_transforms_may_join_cuts(cut):
    cuts = cut("a", "long", seconds=3), cut("b", "one"), cut("c", "two", seconds=0.5)
    assert load(*cuts, cut_transforms=[CutConcatenate()]).texts == ["long", "one two"]


def test_a_faulty_cut_is_left_out_and_named(cut, tmp_path):
    talk = cut("a", ("one", 0, 0.5, None), ("two", 0.5, 0.52, None))
    missing, broken = cut("gone", "x"), cut("nan", "x")
    (tmp_path / "gone.wav").unlink()
    soundfile.write(tmp_path / "nan.wav", np.full(16000, np.nan), 16000, "FLOAT")
    through, between = (talk.truncate(duration=end, preserve_id=True) for end in (0.75, 0.51))
    batch = load(missing, talk, through, broken, between, talk.append(missing))
    assert (batch.rows, batch.texts) == ([1, 4], ["one two", "one"])
    assert list(batch.unreadable) == [0, 2, 3, 5]
    assert "cut gone" in batch.unreadable[0]
    assert "gone.wav" in batch.unreadable[0]
    assert "supervision a1 reaches 0.27 s beyond" in batch.unreadable[2]
    assert "NaN" in batch.unreadable[3]
    assert len(load(missing)) == 0


def test_misuse_is_explained(cut):
    with pytest.raises(UserError, match="cut a has no recording"):
        load(fastcopy(cut("a", "one"), recording=None))
    with pytest.raises(UserError, match="batch_size=None"):
        CutDataset(Letters())[0]
    sampler = SimpleCutSampler(CutSet([cut("a", "one")]), max_cuts=1)
    with pytest.raises(UserError, match="batch_size=None"):
        next(iter(DataLoader(CutDataset(Letters()), sampler=sampler)))


def test_padding_does_not_hide_that_a_supervision_was_cut_through(cut):
    a, b = cut("a", "one"), cut("b", "two")
    merged = a.append(b).merge_supervisions()
    batch = load(a.truncate(duration=0.5).pad(2.0), merged.truncate(duration=1.5))
    assert ["reaches 0.50 s beyond" in reason for reason in batch.unreadable.values()] == [True] * 2


def test_a_transform_that_needs_torchaudio_is_an_error_and_not_a_skipped_cut(cut, monkeypatch):
    monkeypatch.setattr("lhotse.augmentation.torchaudio.is_torchaudio_available", lambda: False)
    with pytest.raises(UserError, match="install torchaudio"):
        load(cut("a", "one").perturb_tempo(1.1))


@pytest.mark.parametrize("storage", ["lazy", "shar"])
def test_streams_reach_worker_processes(cut, tmp_path, storage):
    cuts = CutSet([cut(f"c{n}", f"text {n}", seconds=0.5 + n / 10) for n in range(8)])
    if storage == "lazy":
        cuts.to_file(tmp_path / "cuts.jsonl.gz")
        stream = CutSet.from_file(tmp_path / "cuts.jsonl.gz")
    else:
        (tmp_path / "shar").mkdir()
        cuts.to_shar(tmp_path / "shar", {"recording": "flac"}, shard_size=3)
        stream = CutSet.from_shar(in_dir=tmp_path / "shar")
    sampler = DynamicBucketingSampler(stream, max_duration=3, num_buckets=2, shuffle=True)
    batches = list(
        DataLoader(CutDataset(Letters()), sampler=sampler, batch_size=None, num_workers=2)
    )
    found = {
        name: (text, int(length), fields)
        for b in batches
        for name, text, length, fields in zip(
            b.ids, b.texts, b.audio.lengths, b.fields, strict=True
        )
    }
    assert found == {c.id: (c.supervisions[0].text, c.num_samples, {}) for c in cuts}


def test_the_package_loads_neither_torch_nor_lhotse_until_asked():
    code = "import sys, asrkit.data.readers.nemo; assert not {'torch', 'lhotse'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
