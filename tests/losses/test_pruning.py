import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asrkit.losses.transducer.pruning import band_starts
from tests.losses.reference import assert_agree, fused, pruned_reference, random_case


@pytest.mark.parametrize("width", [2, 3, 5])
def test_it_equals_the_reference_and_is_never_below_the_exact_loss(backend, width):
    case = random_case([(14, 9), (3, 11), (7, 1), (1, 4)], seed=width)
    actual = fused(case, prune=width, backend=backend)
    assert_agree(actual, pruned_reference(case, width), 2e-5)
    excess = actual[0] - fused(case, backend=backend)[0]
    assert excess.min() > -1e-4
    assert excess[0] > 0.01


@given(st.integers(1, 12), st.integers(0, 12), st.integers(2, 5), st.integers(0, 99))
def test_a_path_runs_through_any_band(frames, labels, width, seed):
    width = min(max(width, math.ceil(labels / frames) + 1), labels + 1)
    occupancy = torch.rand(1, 14, 14, generator=torch.Generator().manual_seed(seed)) ** 9
    sizes = torch.tensor([frames, labels + 1, width]).view(3, 1, 1)
    starts = band_starts(occupancy, *sizes)[0, :frames]
    assert (starts[0], starts[-1] + width) == (0, labels + 1)
    assert all(0 <= rise < width for rise in starts.diff())


def test_the_band_holds_the_simple_joints_path():
    path = torch.tensor([0, 0, 0, 1, 2, 3, 3, 3, 3, 4, 5, 6])
    occupancy = torch.nn.functional.one_hot(path).float()[None]
    [starts] = band_starts(occupancy, *torch.tensor([12, 7, 3]).view(3, 1, 1))
    assert ((starts <= path) & (path < starts + 3)).all()


def test_padding_and_an_empty_utterance_give_nothing_and_nan_is_not_hidden(backend):
    case = random_case([(9, 6), (0, 5), (4, 5)])
    case.encoded[2, 4:] = case.predicted[2, 6:] = math.nan
    losses, *gradients = fused(case, prune=2, backend=backend)
    assert losses[1] == 0
    assert all(x.isfinite().all() for x in (losses, *gradients))
    assert not gradients[0][1].any()
    case.encoded[0, 3] = math.nan
    assert fused(case, prune=2, backend=backend)[0].isnan().tolist() == [True, False, False]


@pytest.mark.parametrize(
    "options", [{"prune": 1}, {"prune": 2.5}, {"prune": 3, "durations": [0, 1]}]
)
def test_bad_widths_and_a_tdt_are_refused(options):
    with pytest.raises(ValueError, match="prune"):
        fused(random_case(durations=options.get("durations", ())), **options)
