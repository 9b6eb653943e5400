"""Agreement with the losses that NeMo computed from the same logits."""

import numpy as np
import pytest
import torch

from asrkit.losses import transducer_loss
from asrkit.losses.ctc import ctc_loss
from asrkit.types import Padded

TRANSDUCERS = ["fastconformer_hybrid", "conformer_transducer", "fastconformer_streaming"]
CTC_MODELS = [
    "fastconformer_hybrid",
    "parakeet_tdt_ctc",
    "conformer_ctc",
    "fastconformer_streaming",
]


def load(test_data, model):
    with np.load(test_data / "nemo" / f"{model}.npz") as arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def loss_from_logits(logits, tokens, backend, **options):
    """Make a joint with one hidden unit a cell, so that its weight holds `logits` (T, U + 1, C)."""
    frames, states, classes = logits.shape
    encoded = torch.eye(frames).repeat_interleave(states, dim=1)
    predicted = torch.eye(states).repeat(1, frames) - 1
    weight, bias = logits.flatten(0, 1).T, torch.zeros(classes)
    lengths = torch.tensor([frames]), torch.tensor([states - 1])
    return transducer_loss(
        encoded[None],
        predicted[None],
        weight,
        bias,
        tokens[None],
        *lengths,
        backend=backend,
        **options,
    )[0]


def assert_matches(actual, stored):
    torch.testing.assert_close(actual, stored, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("model", TRANSDUCERS)
def test_transducer_losses_and_gradient(test_data, model, backend):
    stored = load(test_data, model)
    right = loss_from_logits(stored["joint_logits_1"], stored["tokens_1"], backend)
    assert_matches(right, stored["rnnt_loss_1"])

    logits = stored["joint_logits_wrong"].requires_grad_()
    wrong = loss_from_logits(logits, stored["tokens_2"], backend)
    assert_matches(wrong, stored["rnnt_loss_wrong"])
    assert_matches(*torch.autograd.grad(wrong, logits), stored["joint_grad_wrong"])


@pytest.mark.parametrize(("name", "sigma"), [("tdt_loss", 0.02), ("tdt_loss_sigma0", 0.0)])
@pytest.mark.parametrize(("suffix", "text"), [("1", 1), ("wrong", 2)])
def test_tdt_losses(test_data, backend, name, sigma, suffix, text):
    stored = load(test_data, "parakeet_tdt_ctc")
    logits, tokens = stored[f"joint_logits_{suffix}"], stored[f"tokens_{text}"]
    loss = loss_from_logits(logits, tokens, backend, durations=range(5), sigma=sigma)
    assert_matches(loss, stored[f"{name}_{suffix}"])


@pytest.mark.parametrize("model", CTC_MODELS)
def test_ctc_losses(test_data, model):
    stored = load(test_data, model)
    audio, texts, names = [0, 1, 2, 1], [0, 1, 2, 2], [0, 1, 2, "wrong"]
    log_probs = Padded.stack([stored[f"ctc_logprobs_{i}"][: stored[f"enc_len_{i}"]] for i in audio])
    tokens = Padded.stack([stored[f"tokens_{i}"] for i in texts])
    expected = torch.stack([stored[f"ctc_loss_{name}"] for name in names])
    assert_matches(ctc_loss(log_probs, tokens), expected)
