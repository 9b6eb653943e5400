import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asrkit.checkpoint.build import build_model
from asrkit.nn import ConformerEncoder, LogMel, Padded, StatelessPredictor
from asrkit.nn.attention import Frames, RelativeAttention, relative_sinusoids
from asrkit.nn.subsampling import Subsampling
from tests.helpers import micro_model, model_config


def noise(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [0.1 * torch.randn(length, generator=generator) for length in lengths]


@pytest.mark.parametrize(
    ("size", "encoder", "millions"),
    [
        ("tiny", "fastconformer", 1.1),
        ("small", "fastconformer", 13.5),
        ("small", "conformer", 14),
        ("medium", "fastconformer", 30),
        ("large", "fastconformer", 115),
    ],
)
def test_sizes(size, encoder, millions):
    with torch.device("meta"):
        model = build_model(
            model_config(f"size={size}", f"encoder={encoder}"), 256, trust_code=False
        )
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(millions * 1e6, rel=0.06)


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["encoder=conformer"],
        ["model.encoder.convolution_norm=layer", "model.features.normalize=false"],
        ["model.features.normalize=fixed"],
    ],
)
def test_an_utterance_does_not_depend_on_its_batch(overrides):
    model = micro_model(*overrides)

    @given(st.integers(0, 9000))
    def check(length):
        short, long = noise(length, 10 * length + 1)
        together = Padded.stack([short, long])
        together.values[0, length:] = 3.0  # what lies in the padding must not matter either
        alone = model(Padded.stack([short]))
        assert alone.values.isfinite().all()
        torch.testing.assert_close(
            model(together).unbind()[0], alone.unbind()[0], atol=1e-4, rtol=0
        )

    check()


def test_training_on_clips_of_no_frame_or_one_stays_finite():
    model = micro_model().train()
    encoded = model(Padded.stack(noise(0, 16, 160, 640, 8000)))
    assert encoded.lengths.tolist() == [0, 0, 1, 1, 7]
    encoded.values.square().sum().backward()
    assert all(p.grad.isfinite().all() for p in model.encoder.parameters())


def test_features_ignore_autocast():
    features, audio = micro_model().features, Padded.stack(noise(4000))
    with torch.autocast("cpu", torch.bfloat16):
        mixed = features(audio).values
    assert torch.equal(mixed, features(audio).values)


@given(st.integers(1, 7), st.integers(0, 3))
def test_attention_follows_its_formula(frames, padding):
    torch.manual_seed(frames)
    dim, heads, size = 8, 2, 4
    attention = RelativeAttention(dim, heads=heads, dropout=0.0, bias=True)
    torch.nn.init.normal_(attention.content_bias)
    torch.nn.init.normal_(attention.position_bias)
    x = torch.randn(1, frames + padding, dim)

    def position(offset):
        angles = [offset * 10000 ** (-(index - index % 2) / dim) for index in range(dim)]
        waves = [math.cos(a) if index % 2 else math.sin(a) for index, a in enumerate(angles)]
        return attention.position(torch.tensor(waves)).view(heads, size)

    projected = attention.query_key_value(attention.norm(x[0, :frames]))
    query, key, value = projected.view(frames, 3, heads, size).unbind(1)
    expected = []
    for i in range(frames):
        scores = [
            (query[i] + attention.content_bias) * key[j]
            + (query[i] + attention.position_bias) * position(i - j)
            for j in range(frames)
        ]
        weights = (torch.stack(scores).sum(-1) / math.sqrt(size)).softmax(0)
        expected.append(attention.output((weights[..., None] * value).sum(0).flatten()))

    valid = torch.arange(frames + padding)[None] < frames
    sinusoids = relative_sinusoids(frames + padding, frames + padding, dim, x.device)
    actual = attention(x, Frames(valid, ~valid[:, None, None], sinusoids))
    torch.testing.assert_close(actual[0, :frames], torch.stack(expected))


@pytest.mark.parametrize("separable", [True, False])
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(3, 12), st.integers(1, 2000)
)
def test_the_fused_subsampling_equals_the_plain_one(separable, lengths, bands, budget):
    torch.manual_seed(0)
    subsample = Subsampling(bands, 6, factor=8, channels=4, separable=separable, causal=False)
    features = Padded.stack([torch.randn(length, bands) for length in lengths])

    def results(features, is_fused):
        assert subsample.can_fuse(features.values) == is_fused
        output = subsample(features).values
        return output, torch.autograd.grad(output.square().sum(), [*subsample.parameters()])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("asrkit.nn.cpu.subsampling.FUSED_BUFFER_SIZE", budget)
        fused = results(features, True)
    plain = results(features.with_values(features.values.clone().requires_grad_()), False)
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fused_subsampling_is_as_exact_as_the_plain_one_under_autocast(dtype):
    torch.manual_seed(0)
    subsample = Subsampling(20, 16, factor=8, channels=16, separable=True, causal=False)
    features = Padded.stack([torch.randn(length, 20).to(dtype) for length in (90, 51, 7)])

    def gradients(values, *, is_cast, is_fused):
        with torch.autocast("cpu", enabled=is_cast):
            assert subsample.can_fuse(values) == is_fused
            output = subsample(features.with_values(values)).values
        assert (output.dtype == torch.bfloat16) == is_cast
        parts = torch.autograd.grad(output.float().square().sum(), [*subsample.parameters()])
        return torch.cat([part.flatten() for part in parts])

    exact = gradients(features.values.float(), is_cast=False, is_fused=True)
    fused = gradients(features.values, is_cast=True, is_fused=True)
    plain = gradients(features.values.clone().requires_grad_(), is_cast=True, is_fused=False)
    assert (fused - exact).norm() < 1.5 * (plain - exact).norm()


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_traced_subsampling_masks_other_lengths_than_its_examples():
    torch.manual_seed(0)
    subsample = Subsampling(20, 16, factor=8, channels=8, separable=True, causal=False)
    subsample.requires_grad_(False)

    def run(values, lengths):
        return subsample(Padded(values, lengths)).values

    values, lengths = torch.randn(2, 90, 20), torch.tensor([90, 25])
    traced = torch.jit.trace(run, (values, torch.tensor([90, 71])))
    torch.testing.assert_close(traced(values, lengths), run(values, lengths))


@pytest.mark.parametrize("options", [{}, {"contexts": [[4, 1]], "chunked": True}])
def test_the_training_path_equals_the_plain_one_and_compiles_whole_and_once(options):
    torch.manual_seed(0)
    sizes = {"input_dim": 12, "dim": 16, "layers": 1, "heads": 2, "subsampling_channels": 5}
    encoder = ConformerEncoder(**sizes, dropout=0.0, attention_dropout=0.0, **options)
    graphs = []
    torch.compiler.reset()
    plain = torch.compile(
        encoder, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g.forward
    )
    for lengths in ((59, 30, 9), (83, 80), (41, 40, 39, 2)):
        features = Padded.stack([torch.randn(length, 12) for length in lengths])
        results = []
        for output in (encoder(features).values, plain(features).values):
            weights = torch.arange(output.numel()).view_as(output).sin()
            gradients = torch.autograd.grad((weights * output).sum(), [*encoder.parameters()])
            results.append((output, torch.cat([gradient.flatten() for gradient in gradients])))
        for actual, expected in zip(*results, strict=True):
            assert (actual - expected).norm() < 1e-4 * expected.norm()
    assert len(graphs) == 1


@torch.no_grad()
def test_stochastic_depth_skips_later_blocks_more_often_and_only_in_training():
    torch.manual_seed(0)
    encoder = ConformerEncoder(input_dim=4, dim=4, layers=3, heads=1, stochastic_depth=0.6)
    features, calls = Padded.stack([torch.randn(16, 4)]), []
    for number, block in enumerate(encoder.blocks):
        block.register_forward_hook(lambda *_, number=number: calls.append(number))
    for training, runs, fractions in ((True, 150, [1, 0.7, 0.4]), (False, 8, [1, 1, 1])):
        calls.clear()
        for _ in range(runs):
            encoder.train(training)(features)
        assert [calls.count(n) / runs for n in range(3)] == pytest.approx(fractions, abs=0.1)


@pytest.mark.parametrize("context", [1, 3])
def test_a_stateless_predictor_sees_its_context_and_no_more(context):
    torch.manual_seed(0)
    predictor = StatelessPredictor(vocabulary_size=9, dim=16, context=context)
    tokens = torch.tensor([[9, 1, 2, 3, 4, 5], [9, 1, 7, 3, 4, 5]])
    whole, state = predictor(tokens)[0], None
    assert (whole[0] != whole[1]).any(1).tolist() == [2 <= u < 2 + context for u in range(6)]
    for u in range(6):
        output, state = predictor(tokens[:, u : u + 1], state)
        torch.testing.assert_close(output[:, 0], whole[:, u])


def test_heads_of_an_odd_size_compute_the_same_in_16_bits():
    torch.manual_seed(0)
    attention = RelativeAttention(22, heads=2, dropout=0.0, bias=True).eval()
    inputs = *torch.randn(3, 1, 2, 5, 11), torch.randn(1, 2, 5, 5)
    narrow = attention.attend(*(x.half() for x in inputs))
    torch.testing.assert_close(narrow.float(), attention.attend(*inputs), atol=0.01, rtol=0)


def test_features_in_groups_equal_those_of_the_whole_batch():
    features, audio = micro_model().features, Padded.stack(noise(60_000, 59_000, 100, 30_000, 9))
    grouped, whole = features(audio), features.of_rows(audio)
    torch.testing.assert_close(vars(grouped), vars(whole))


def test_a_subclass_of_log_mel_can_override_its_released_methods():
    class Flat(LogMel):
        def levels(self, samples):
            return torch.zeros_like(super().levels(samples))

    features = Flat(normalize=False)
    found = features(Padded.stack([torch.randn(1600)])).values
    assert found.equal(features.scaled(levels=torch.zeros(1, 10, 80)))
