import numpy as np
import pytest

from asrkit.data.augment import Augmentation
from asrkit.data.corpus import open_corpus
from asrkit.data.dataset import SpeechDataset


def test_an_epochs_durations_are_those_of_its_audio(speech):
    plain = SpeechDataset([open_corpus(speech)], sample_rate=8000)
    augmentation = Augmentation(seed=3, speeds=[0.8, 1.0, 1.25])
    first, again, second = (plain.augmented(augmentation, epoch) for epoch in (0, 0, 1))
    assert first[range(30)].audio.lengths / 8000 == pytest.approx(first.durations, abs=2e-3)
    assert set(np.round(plain.durations / first.durations, 6)) == {0.8, 1.0, 1.25}
    assert first[[7]].audio.values.equal(again[[7]].audio.values)
    assert not np.array_equal(first.durations, second.durations)
