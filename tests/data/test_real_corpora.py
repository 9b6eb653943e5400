import json

import numpy as np
import pytest

from asrkit.data.dataset import SpeechDataset
from asrkit.data.index import open_corpus


@pytest.mark.parametrize(
    ("name", "utterances", "words", "minutes"),
    [("an4/dev.jsonl", 89, 511, 4.0), ("digits/dev", 79, 300, 2.8)],
)
def test_a_real_corpus_is_read_whole(test_data, name, utterances, words, minutes):
    corpus = open_corpus(test_data / name)
    batch = SpeechDataset([corpus], sample_rate=16000)[range(len(corpus))]
    assert (len(batch), len(" ".join(batch.texts).split())) == (utterances, words)
    assert round(corpus.durations.sum() / 60, 1) == minutes
    np.testing.assert_allclose(batch.audio.lengths / 16000, corpus.durations, atol=0.01)


def test_audio_equals_what_nemo_was_given(test_data):
    corpus = open_corpus(test_data / "digits/dev")
    batch = SpeechDataset([corpus], sample_rate=16000)[range(len(corpus))]
    audio = dict(zip(batch.ids, batch.audio.unbind(), strict=True))

    outputs = json.loads((test_data / "nemo/conformer_ctc.json").read_text())["utterances"]
    lengths = {name: output["num_samples"] for name, output in outputs.items()}
    assert {name: len(samples) for name, samples in audio.items()} == lengths

    arrays = np.load(test_data / "nemo/conformer_ctc.npz")
    for n, name in enumerate(["george-dev-005", "jackson-dev-007", "nicolas-dev-006"]):
        floor = (1e-4 * np.random.RandomState(0).standard_normal(lengths[name])).astype("float32")
        np.testing.assert_array_equal(audio[name].numpy() + floor, arrays[f"wav_{n}"])
