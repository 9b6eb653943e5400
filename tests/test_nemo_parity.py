"""Imported `.nemo` files against the outputs that NeMo stored."""

import copy
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from asrkit.checkpoint.load import load_bundle
from asrkit.data.dataset import SpeechDataset
from asrkit.data.index import open_corpus
from asrkit.heads.search import search
from asrkit.nn import LogMel
from asrkit.training.config import SpeedConfig
from asrkit.training.objective import Objective
from asrkit.training.speed.paths import speed_up
from asrkit.types import Batch, Padded
from tests.kernels.host.build import kernels_on_the_cpu, serial_launcher

MODELS = [
    "fastconformer_hybrid",
    "conformer_transducer",
    "conformer_ctc",
    "parakeet_tdt_ctc",
    "fastconformer_streaming",
]


@pytest.fixture(scope="module", params=MODELS)
def nemo(request, test_data):
    stem = test_data / "nemo" / request.param
    bundle = load_bundle(stem.with_suffix(".nemo"))
    bundle.model.requires_grad_(False)
    arrays = {name: torch.from_numpy(x) for name, x in np.load(stem.with_suffix(".npz")).items()}
    greedy = json.loads(stem.with_suffix(".json").read_text())
    heads = {"transducer": "tdt" if "tdt" in request.param else "rnnt", "ctc": "ctc"}
    return SimpleNamespace(
        heads=heads, model=bundle.model, tokenizer=bundle.tokenizer, arrays=arrays, greedy=greedy
    )


@pytest.fixture(scope="module")
def dev(test_data):
    dataset = SpeechDataset([open_corpus(test_data / "digits/dev")], sample_rate=16000)
    return dataset[range(len(dataset))]


def assert_within(actual, expected, limit):
    torch.testing.assert_close(actual, expected[: len(actual)], atol=limit, rtol=0)


def test_window_and_filters_are_nemos(nemo):
    ours = LogMel(mels=nemo.model.features.output_dim)
    assert_within(ours.window, nemo.model.features.window, 1e-6)
    assert_within(ours.filters, nemo.model.features.filters, 1e-7)


def test_features_and_encoder_in_one_batch(nemo):
    suffixes = ["0", "1", "2", "wide"]
    audio = Padded.stack([nemo.arrays[f"wav_{i}"] for i in suffixes])
    features = nemo.model.features(audio)
    stages = (features, nemo.model.encoder.subsample(features), nemo.model(audio))
    for i, mel, subsampled, encoded in zip(suffixes, *(x.unbind() for x in stages), strict=True):
        assert len(mel) == nemo.arrays[f"mel_len_{i}"]
        assert len(encoded) == nemo.arrays[f"enc_len_{i}"]
        assert_within(mel, nemo.arrays[f"mel_{i}"], 2e-3)
        assert_within(subsampled, nemo.arrays[f"subsampled_{i}"], 5e-4)
        assert_within(encoded, nemo.arrays[f"enc_{i}"], 1e-4)


@pytest.mark.parametrize(
    "path", ["plain", "kernels", pytest.param("compile", marks=pytest.mark.slow)]
)
def test_the_speed_options_alone_and_in_one_batch(nemo, path, host_library):
    torch.compiler.reset()
    model = copy.deepcopy(nemo.model).requires_grad_()
    encoder = model.encoder
    for part in (encoder, encoder.subsample, *encoder.blocks):
        part.training = True  # turns the options on, and leaves dropout and batch norm as they are
    encoder.contexts = encoder.contexts and encoder.contexts[:1]
    config = SpeedConfig(path == "compile", True, kernels=path == "kernels")
    with kernels_on_the_cpu(serial_launcher), torch.enable_grad():
        names = speed_up(model, config, torch.float32, 1)
        assert path == "plain" or encoder.global_tokens or path in names[-2]
        for suffixes in (["0", "1", "2", "wide"], ["1"]):
            encoded = model(Padded.stack([nemo.arrays[f"wav_{i}"] for i in suffixes]))
            for i, states in zip(suffixes, encoded.unbind(), strict=True):
                assert_within(states, nemo.arrays[f"enc_{i}"], 1e-4)


def test_heads(nemo):
    encoded = nemo.model(Padded.stack([nemo.arrays["wav_1"]]))
    if nemo.model.ctc is not None:
        assert_within(nemo.model.ctc(encoded).values[0], nemo.arrays["ctc_logprobs_1"], 5e-4)
    if (transducer := nemo.model.transducer) is not None:
        frames, prefixes = transducer(encoded.values, nemo.arrays["tokens_1"][None])
        logits = transducer.joint(frames[0, :, None], prefixes[0, None])
        assert_within(logits, nemo.arrays["joint_logits_1"], 5e-4)


@pytest.mark.parametrize(
    ("wav", "tokens", "suffix"), [(0, 0, "0"), (1, 1, "1"), (2, 2, "2"), (1, 2, "wrong")]
)
def test_losses_from_the_waveform(nemo, wav, tokens, suffix):
    audio, targets = nemo.arrays[f"wav_{wav}"], nemo.arrays[f"tokens_{tokens}"]
    batch = Batch(Padded.stack([audio]), Padded.stack([targets]), [""], ["utterance"], [0])
    parts = Objective({"sigma": None}, nemo.model)(batch, 1).terms
    assert list(parts) == nemo.model.heads
    for head, loss in parts.items():
        expected = nemo.arrays[f"{nemo.heads[head]}_loss_{suffix}"]
        torch.testing.assert_close(loss, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("batch_size", [1, 79])
def test_greedy_search_on_the_dev_set(nemo, dev, batch_size):
    def with_noise_floor(samples):
        noise = 1e-4 * np.random.RandomState(0).standard_normal(len(samples))
        return samples + torch.from_numpy(noise.astype("float32"))

    clips = [with_noise_floor(samples) for samples in dev.audio.unbind()]
    batches = [Padded.stack(clips[i : i + batch_size]) for i in range(0, 79, batch_size)]
    found = [search(nemo.model, audio, nemo.model.heads) for audio in batches]
    for head in nemo.model.heads:
        hypotheses = [hypothesis for by_head in found for hypothesis in by_head[head]]
        assert len(hypotheses) == 79
        for name, hypothesis in zip(dev.ids, hypotheses, strict=True):
            expected = nemo.greedy["utterances_noise_floor"][name][nemo.heads[head]]
            assert hypothesis.tokens == expected["tokens"]
            assert hypothesis.frames == expected.get("frames", hypothesis.frames)
            assert nemo.tokenizer.decode(hypothesis.tokens).split() == expected["text"].split()


def test_telephone_audio_alone_or_beside_ten_times_as_much(nemo, dev):
    """Its empty upper bands are where rounding would show."""
    for samples in dev.audio.unbind()[:3]:
        alone, beside = Padded.stack([samples]), Padded.stack([samples, samples.repeat(10)])
        assert_within(nemo.model(alone).unbind()[0], nemo.model(beside).unbind()[0], 1e-4)
        found = [search(nemo.model, audio, nemo.model.heads) for audio in (alone, beside)]
        assert all(found[0][head][0].tokens == found[1][head][0].tokens for head in found[0])


@pytest.mark.parametrize("context", [(70, 13), (70, 1)])
def test_limited_context_over_many_chunks(test_data, context):
    stem = test_data / "nemo/fastconformer_streaming"
    arrays, model = np.load(stem.with_suffix(".npz")), load_bundle(stem.with_suffix(".nemo")).model
    audio = torch.from_numpy(np.concatenate([arrays[f"wav_{i}"] for i in range(3)] * 3))
    model.encoder.contexts = [context]
    expected = torch.from_numpy(arrays["enc_long_{}_{}".format(*context)])
    assert_within(model(Padded.stack([audio])).unbind()[0], expected, 1e-4)


def test_the_older_features_in_one_batch(test_data):
    arrays = np.load(test_data / "nemo/fastconformer_hybrid.npz")
    audio = Padded.stack([torch.from_numpy(arrays[f"wav_{i}"]) for i in ("0", "wide")])
    for i, mel in zip(("0", "wide"), LogMel(reflect=True).eval()(audio).unbind(), strict=True):
        torch.testing.assert_close(
            mel, torch.from_numpy(arrays[f"legacy_mel_{i}"]), atol=2e-3, rtol=0
        )
