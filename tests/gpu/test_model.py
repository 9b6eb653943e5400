import copy

import pytest
import torch

from asrkit.decoding.attention_beam import beam_attention
from asrkit.decoding.search import Method
from asrkit.losses.ctc import ctc_loss
from asrkit.nn import AttentionDecoder, LstmPredictor, SpecAugment
from asrkit.training.optim.optimizers import build_optimizer
from asrkit.training.speed.paths import SpeedConfig, speed_up
from asrkit.types import Padded
from benchmarks.step import CONFORMER, VOCABULARY, hybrid

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
SIZES = {"layers": 2, "dim": 64, "heads": 4, "dropout": 0.0, "attention_dropout": 0.0}


@pytest.mark.parametrize("options", [{}, CONFORMER], ids=["fastconformer", "conformer"])
def test_the_encoder_learns_as_on_the_cpu(device, options):
    torch.manual_seed(0)
    encoder = hybrid(SIZES | options).encoder
    features, results = Padded.stack([torch.randn(n, 80) for n in (203, 150, 9)]), []
    for own, place in ((copy.deepcopy(encoder).to(device), device), (encoder, torch.device("cpu"))):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            states = torch.cat(own(features.to(place)).unbind())
            gradients = torch.autograd.grad(states.sin().sum(), [*own.parameters()])
        results.append([states.cpu(), torch.cat([x.flatten().cpu() for x in gradients])])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("kernels", [True, False])
def test_the_model_and_ctcs_kernels_never_wait_for_the_gpu(device, kernels):
    model = hybrid(SIZES | {"dropout": 0.1, "stochastic_depth": 0.1})
    model.augment = SpecAugment(time_stretch=0.2, frequency_warp=0.05, frequency_gain=0.2)
    model.transducer.predictor = LstmPredictor(
        vocabulary_size=VOCABULARY, dim=320, layers=2, dropout=0.2
    )
    speed_up(model.to(device), SpeedConfig(kernels=kernels), torch.bfloat16, 3)
    audio = Padded.stack([torch.randn(16000), torch.randn(9000)]).to(device)
    tokens = Padded.stack([torch.arange(5)] * 2).to(device)
    for mode in ("default", "error"):  # libraries set themselves up in the first pass
        torch.manual_seed(0)  # as at each step of a run
        torch.cuda.set_sync_debug_mode(mode)
        try:
            with torch.autocast("cuda", torch.bfloat16):
                encoded = model(audio)
                ctc = ctc_loss(model.ctc(encoded), tokens, "cuda")
                outputs = *model.transducer(encoded.values, tokens.values), ctc
            (total := sum(output.sum() for output in outputs)).backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert total.isfinite()


def test_the_decoder_learns_and_searches_as_on_the_cpu(device):
    torch.manual_seed(0)
    decoder = AttentionDecoder(input_dim=48, vocabulary_size=20, dim=64, layers=2, dropout=0.0)
    encoded, results = Padded.stack([torch.randn(n, 48) for n in (21, 9, 1)]), []
    tokens, prompts = torch.randint(20, (3, 7)), [[1, 2, 3], [4], [5, 6]]
    for own, place in ((copy.deepcopy(decoder).to(device), device), (decoder, torch.device("cpu"))):
        log_probs = own(encoded.to(place), tokens.to(place))
        gradients = torch.autograd.grad(log_probs.sin().sum(), [*own.parameters()])
        found = beam_attention(own.eval(), encoded.to(place), prompts, [30, 6, 2], Method(4))
        scores = torch.tensor([hypothesis.score for hypothesis in found])
        results.append([log_probs.cpu(), torch.cat([x.flatten().cpu() for x in gradients]), scores])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_ctc_has_a_deterministic_gradient(device):
    logits = torch.randn(2, 30, 9, device=device, requires_grad=True)
    tokens, gradients = Padded.stack([torch.tensor([1, 1, 2]), torch.tensor([3])]).to(device), []
    for is_deterministic in (True, False):
        torch.use_deterministic_algorithms(is_deterministic)
        try:
            loss = ctc_loss(Padded(logits.log_softmax(-1), torch.tensor([30, 12])), tokens)
            gradients += torch.autograd.grad(loss.sum(), logits)
        finally:
            torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_muon_steps_as_on_the_cpu_and_never_waits(device):
    settings = {"name": "muon", "lr": 0.01, "betas": [0.9, 0.98], "eps": 1e-8, "weight_decay": 0.1}
    start, changes = hybrid(SIZES), []
    for place, mode in ((device, "error"), (torch.device("cpu"), "default")):
        model, generator = copy.deepcopy(start).to(place), torch.Generator().manual_seed(0)
        optimizer = build_optimizer(settings, model, fused=True)
        optimizer.found_inf = torch.zeros((), device=place)
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape, generator=generator).to(place)
        optimizer.step()
        torch.cuda.set_sync_debug_mode(mode)
        try:
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        pairs = zip(model.encoder.parameters(), start.encoder.parameters(), strict=True)
        changes.append(torch.cat([(new.cpu() - old).flatten() for new, old in pairs]))
    assert (changes[0] - changes[1]).norm() < 0.05 * changes[1].norm()  # a GPU's is in bfloat16
