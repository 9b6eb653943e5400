import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asrkit.nn import Padded, SpecAugment
from asrkit.nn.conformer import MaskedBatchNorm
from asrkit.nn.dispatch import Dropout
from asrkit.nn.features import stretch_time


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_masked_batch_norm_is_batch_norm_of_the_valid_frames():
    x = Padded(torch.randn(3, 9, 4).mul(3).add(2).requires_grad_(), torch.tensor([9, 0, 4]))
    ours, torchs, weights = MaskedBatchNorm(4), torch.nn.BatchNorm1d(4), torch.randn(13, 4)
    for training in (True, True, False):
        actual = ours.train(training)(x.values, x.mask())[x.mask()]
        expected = torchs.train(training)(x.values[x.mask()])
        torch.testing.assert_close(actual, expected)
        gradients = [torch.autograd.grad((y * weights).sum(), x.values) for y in (actual, expected)]
        torch.testing.assert_close(*gradients)


def test_masked_batch_norm_has_the_second_derivative_of_batch_norm():
    x = Padded(torch.randn(3, 9, 4).mul(3).add(2).requires_grad_(), torch.tensor([9, 0, 4]))
    ours, torchs, results = MaskedBatchNorm(4), torch.nn.BatchNorm1d(4), []
    outputs = ours(x.values, x.mask())[x.mask()], torchs(x.values[x.mask()])
    for norm, y in zip((ours, torchs), outputs, strict=True):
        inputs = x.values, norm.weight, norm.bias
        first = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
        results.append(torch.autograd.grad(sum(part.square().sum() for part in first), inputs))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_has_the_law_of_torchs(p):
    x = torch.ones(40_001, 5)
    ours, torchs = Dropout(p)(x), torch.nn.Dropout(p)(x)
    torch.testing.assert_close(ours.unique(), torchs.unique(), rtol=1e-4, atol=0)
    dropped = (ours == 0).flatten()[:200_000].view(-1, 4).float()
    torch.testing.assert_close(dropped.mean(0), torch.full((4,), p), atol=0.01, rtol=0)
    torch.testing.assert_close(dropped.T.corrcoef(), torch.eye(4), atol=0.02, rtol=0)
    assert torch.equal(Dropout(p).eval()(x), x)
    # Two masks are views of the same draws, and must be independent all the same.
    masks = torch.stack([Dropout(p)(x).flatten() for _ in range(4)])
    torch.testing.assert_close(masks.corrcoef(), torch.eye(4), atol=0.02, rtol=0)


def test_a_mask_does_not_depend_on_the_sizes_of_earlier_ones():
    def mask():
        torch.manual_seed(1)
        return Dropout(0.123)(torch.ones(1000))

    before = mask()
    Dropout(0.123)(torch.ones(3_000_000))
    assert mask().equal(before)


def test_masks_reach_their_widths_and_stay_inside_the_utterance():
    features = Padded(torch.ones(600, 100, 20), torch.tensor([100, 40] * 300))
    augment = SpecAugment(frequency_masks=1, frequency_width=6, time_masks=1, time_width=0.25)
    for augment.strength, widest in ((1.0, (6, 25, 10)), (0.5, (3, 12, 5)), (0.0, (0, 0, 0))):
        masked = augment(features).values == 0
        bands, frames = masked.all(1), masked.all(2)
        assert (bands.sum(1).max(), frames[::2].sum(1).max(), frames[1::2].sum(1).max()) == widest
        assert not frames[1::2, 40:].any()
    augment.strength = 1.0
    assert augment.eval()(features).values.all()


def unmasked(**options):
    return SpecAugment(frequency_masks=0, time_masks=0, **options)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=4), st.floats(0.5, 2))
def test_an_utterance_is_stretched_as_it_would_be_alone(lengths, factor):
    rows = [torch.arange(1.0, length + 1)[:, None] for length in lengths]
    batch = stretch_time(Padded.stack(rows), factor)
    assert not batch.values[~batch.mask()].any()
    for row, actual in zip(rows, batch.unbind(), strict=True):
        assert actual.equal(stretch_time(Padded.stack([row]), factor).values[0])
        assert abs(len(actual) - factor * len(row)) <= 1
        assert bool(len(actual)) == bool(len(row))


def test_stretching_reaches_its_limits():
    features = Padded.stack([torch.ones(1000, 1)])
    lengths = [int(unmasked(time_stretch=0.25)(features).lengths) for _ in range(300)]
    assert 800 <= min(lengths) < 810
    assert 1240 < max(lengths) <= 1250


def test_warping_moves_bands_smoothly_and_keeps_their_order():
    bands = torch.arange(41.0).expand(500, 1, -1)
    sources = unmasked(frequency_warp=0.15)(Padded.stack(bands)).values
    torch.testing.assert_close(sources[..., [0, -1]], bands[..., [0, -1]], atol=1e-3, rtol=0)
    assert (sources.diff() > 0).all()
    assert 6 < (sources - bands).abs().max() < 8


def test_distortions_leave_the_padding_and_start_from_nothing():
    features = Padded.stack([torch.randn(50, 20), torch.randn(20, 20)])
    gains = unmasked(frequency_gain=0.5)(features).values - features.values
    assert 0.2 < gains.abs().max() <= 2
    torch.testing.assert_close(gains[0, 0], gains[0, -1])
    augment = unmasked(time_stretch=0.2, frequency_warp=0.1, frequency_gain=0.5)
    distorted = augment(features)
    assert not distorted.values[~distorted.mask()].any()
    augment.strength = 0.0
    torch.testing.assert_close(augment(features).values, features.values)
