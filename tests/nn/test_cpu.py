"""The fast paths of inference on the CPU, each beside a plain one."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from asrkit.decoding.greedy import greedy_transducer
from asrkit.decoding.transducer_beam import beam_transducer
from asrkit.heads.transducer import Rnnt
from asrkit.nn import ConformerEncoder, LstmPredictor, conformer, dispatch
from asrkit.nn.cpu import packed, products
from asrkit.nn.cpu.int8 import Int8Linear, has_int8
from asrkit.nn.cpu.products import Bfloat16Linear
from asrkit.nn.dispatch import has_faster_product
from asrkit.training.objective import Objective
from asrkit.training.optim.muon import orthogonalized
from asrkit.types import Batch, Padded
from tests.helpers import micro_model

VARIANTS = {
    "fastconformer": {},
    "conformer": {"subsampling": 4, "separable_subsampling": False, "bias": False, "kernel": 31},
    "local": {"contexts": [[3, 3]], "global_tokens": 1},
    "streaming": {
        "contexts": [[6, 2]],
        "chunked": True,
        "causal_subsampling": True,
        "convolution_lookahead": 0,
        "convolution_norm": "layer",
    },
}


@pytest.fixture(autouse=True)
def inference():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("threads", "lengths"),
    [(1, [90, 0, 1, 33]), (2, [57]), (2, [900, 90, 0, 1301]), (1, [150] * 9)],
    ids=["ragged", "alone", "on threads", "several chunks"],
)
def test_packed_sequences_encode_as_padded_ones(variant, threads, lengths, monkeypatch):
    monkeypatch.setattr(packed, "MIN_FRAMES", 15)
    monkeypatch.setattr(packed, "MAX_FLOAT32_FRAMES", 140)
    encoder = ConformerEncoder(input_dim=8, dim=8, layers=2, heads=2, **VARIANTS[variant]).eval()
    for parameter in encoder.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    features = Padded.stack([torch.randn(length, 8) for length in lengths])
    expected = encoder(features).unbind()
    torch.set_num_threads(threads)
    actual = packed.encode_packed(encoder, features).unbind()
    assert torch.get_num_threads() == threads
    for own, plain, length in zip(actual, expected, lengths, strict=True):
        torch.testing.assert_close(own, plain if length else plain[:0], atol=1e-4, rtol=0)


def test_a_wide_model_packs_only_for_inference():
    model = micro_model(f"model.encoder.dim={packed.MIN_WIDTH}")
    audio = Padded.stack([torch.randn(9000), torch.randn(2000)])
    fast = model(audio)
    with torch.enable_grad():
        plain = model(audio)
    assert plain.values.requires_grad
    assert plain.values[1, -1].any()
    assert not fast.values[1, -1].any()
    torch.testing.assert_close(fast.unbind(), plain.unbind(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("product", [products.by_onednn, products.by_openblas])
@pytest.mark.parametrize("bias", [True, False])
def test_each_float32_product_is_a_linear_layer(product, bias):
    if product is products.by_onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    torch.set_num_threads(1)
    layer = nn.Linear(40, 24, bias=bias)
    for x in torch.randn(7, 40), torch.randn(2, 80, 9).mT[..., ::2]:
        torch.testing.assert_close(product(x, layer.weight, layer.bias), layer(x))


@pytest.fixture
def as_on_amd(monkeypatch):
    """Call it, and from then on every product goes to oneDNN. It returns their shapes."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    shapes, by_onednn = [], products.by_onednn

    def counted(x, weight, bias):
        shapes.append(weight.shape)
        return by_onednn(x, weight, bias)

    def switch():
        monkeypatch.setattr(products, "MIN_WEIGHTS", 1)
        monkeypatch.setattr(products, "by_onednn", counted)
        for module in (products, dispatch):
            monkeypatch.setattr(module, "prefers_onednn", lambda: True)
        return shapes

    torch.set_num_threads(1)
    return switch


@pytest.mark.parametrize("encoder", ["fastconformer", "conformer"])
def test_training_with_another_product_gives_the_same_gradients(as_on_amd, encoder):
    model = micro_model(f"encoder={encoder}").train()
    audio = Padded.stack([torch.randn(9000), torch.randn(2000)])
    batch = Batch(
        audio, Padded.stack([torch.arange(3), torch.arange(1)]), [""] * 2, [""] * 2, [0, 1]
    )

    @torch.enable_grad()
    def gradients():
        torch.manual_seed(0)
        total = Objective({"backend": "torch"}, model)(batch, 1).total
        return torch.autograd.grad(total, [*model.parameters()])

    expected, shapes = gradients(), as_on_amd()
    torch.testing.assert_close(gradients(), expected, atol=1e-4, rtol=1e-3)
    assert model.transducer.joint.output.weight.shape in shapes


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("inputs", "outputs"), [(600, 450), (40, 900), (900, 40)])
def test_onednns_weight_gradient_is_the_plain_product(as_on_amd, threads, inputs, outputs):
    as_on_amd()
    torch.set_num_threads(threads)
    grad, x = torch.randn(outputs, 70).T, torch.randn(70, 2 * inputs)[:, ::2]
    torch.testing.assert_close(products.weight_gradient(grad, x), grad.T @ x, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_another_product_stands_aside_for_tracing_and_function_transforms(as_on_amd):
    layer, shapes = dispatch.Linear(6, 4), as_on_amd()
    x, other = torch.randn(2, 3, 6)
    expected = layer(other)
    assert shapes
    torch.testing.assert_close(torch.jit.trace(layer, x)(other), expected)
    torch.testing.assert_close(torch.func.jacrev(layer)(x[0]), layer.weight)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, other))).tangent
    torch.testing.assert_close(tangent + layer.bias, expected)


def test_muon_with_another_product_gives_the_same_directions(as_on_amd):
    stacks = torch.randn(2, 5, 9), torch.randn(3, 9, 5)
    expected, shapes = [*map(orthogonalized, stacks)], as_on_amd()
    torch.testing.assert_close([*map(orthogonalized, stacks)], expected, atol=1e-4, rtol=0)
    assert shapes


def test_recomputing_an_activation_repeats_no_product(as_on_amd, monkeypatch):
    monkeypatch.setattr(conformer, "WORTH_RECOMPUTING", 1)
    module, shapes = conformer.FeedForward(4, 2, dropout=0.1, bias=True), as_on_amd()
    with torch.enable_grad():
        module(torch.randn(1, 3, 4)).sum().backward()
    assert len(shapes) == 2 * 3


def test_a_wide_predictor_steps_as_its_lstm_does(as_on_amd):
    as_on_amd()
    predictor = LstmPredictor(vocabulary_size=9, dim=128, layers=2).eval()
    tokens = torch.randint(9, (3, 4))
    assert has_faster_product(torch.ones(1), predictor.lstm.weight_ih_l0)
    expected, expected_state = predictor(tokens)
    actual, state = predictor(tokens[:, 3:], predictor(tokens[:, :3])[1])
    torch.testing.assert_close((actual, state), (expected[:, 3:], expected_state))


@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "packed"])
def test_bfloat16_differs_by_rounding(is_packed):
    if is_packed and not products.has_bfloat16():
        pytest.skip("this CPU has no bfloat16 instructions")
    layer, x = nn.Linear(64, 48), torch.randn(2, 9, 64)
    actual = Bfloat16Linear(layer, packed=is_packed)(x)
    assert actual.dtype == torch.float32
    assert 0 < relative_error(actual, layer(x)) < 0.01


@pytest.mark.parametrize("length", [1, 2, 37])
def test_attention_in_bfloat16_differs_by_rounding(length):
    encoder = ConformerEncoder(input_dim=8, dim=32, layers=1, heads=4).eval()
    attention = encoder.blocks[0].attention
    attention.content_bias.normal_(), attention.position_bias.normal_()
    frames = encoder.describe(torch.ones(1, length, dtype=torch.bool))
    projected, positions = torch.randn(length, 96), 3 * attention.position(frames.sinusoids)
    actual = packed.mix_in_bfloat16(attention, projected, positions)
    expected = attention.mix(projected[None], positions, frames)[0]
    assert 0 < relative_error(actual, expected) < 0.02


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 18, 5), (300, 4096, 96), (77, 80, 320)]
)
def test_packed_int8_equals_the_plain_product_and_never_saturates(rows, inputs, outputs):
    if not has_int8():
        pytest.skip("this torch has no int8 product")
    layer = nn.Linear(inputs, outputs)
    layer.weight[0], layer.weight[1], layer.weight[2] = 1.0, -1.0, 0.0
    calibration, x = torch.randn(50, inputs), torch.randn(rows, inputs)
    x[0], x[0, 0] = 100.0, -100.0  # all but one at the top of the range
    parts = layer.weight, layer.bias, calibration
    fast, plain = (Int8Linear(*parts, packed=choice) for choice in (True, False))
    assert relative_error(fast.plain(x), plain(x)) < 1e-4
    for frames in x, -x.abs(), x.T.contiguous().T:
        errors = torch.tensor([*map(relative_error, fast.fused(frames), plain(frames))])
        assert errors.quantile(0.8) < 1e-4
        assert errors.max() < 0.02  # in a few frames, a rounding falls the other way
    assert relative_error(fast(x), layer(x)) < 0.02


def test_int8_copes_with_large_channels_and_with_its_neighbours():
    layer, scales = nn.Linear(256, 64), torch.ones(256)
    scales[:3], layer.weight[:, :3] = 100, layer.weight[:, :3] / 100
    calibration, x = (torch.randn(2, 40, 256) + 1) * scales
    calibrated, blind = (
        Int8Linear(layer.weight, layer.bias, seen, packed=has_int8())
        for seen in (calibration, 0 * x)
    )
    assert relative_error(calibrated(x), layer(x)) < 0.03 < relative_error(blind(x), layer(x))
    beside = calibrated(torch.cat([x, 1000 * x, 0 * x]))
    assert beside.isfinite().all()
    torch.testing.assert_close(beside[:40], calibrated(x))


@pytest.mark.parametrize("durations", ["null", "[0,1,2]"])
def test_a_large_transducer_searches_in_int8_as_in_float32(durations):
    if not has_int8():
        pytest.skip("this torch has no int8 product")
    keys = "predictor.dim=128", "predictor.layers=2", "joint.dim=64", f"joint.durations={durations}"
    plain = micro_model(*(f"++model.transducer.{key}" for key in keys), vocabulary_size=1024)
    plain = plain.transducer
    Rnnt(fast := copy.deepcopy(plain)).quantize()
    assert type(fast.joint.output) is Int8Linear
    states = None, None
    for tokens in torch.randint(1024, (5, 3)):
        steps = [own.step(tokens, state) for own, state in zip((fast, plain), states, strict=True)]
        sides, states = zip(*steps, strict=True)
    assert 0 < relative_error(states[0][0], states[1][0]) < 0.03
    encoded = torch.randn(3, 64)
    assert relative_error(fast.joint(encoded, sides[0]), plain.joint(encoded, sides[1])) < 0.02
    encoded = Padded.stack([torch.randn(9, 16), torch.randn(4, 16)])
    for find in greedy_transducer, lambda *inputs: beam_transducer(*inputs, 2, 1, None):
        scores = [[found.score for found in find(own, encoded)] for own in (fast, plain)]
        assert scores[0] == pytest.approx(scores[1], rel=0.05)
