"""The paired bootstrap calls equally good systems different as often as it says."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from asrkit.metrics import significance
from asrkit.metrics.significance import paired_bootstrap
from benchmarks.significance import EQUALLY_GOOD, Simulation, by_percentiles, over_utterances


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(significance, "RESAMPLES", 200)


@pytest.mark.parametrize("speakers", [6, 8, 30])
def test_about_a_twentieth_of_equal_pairs_are_called_different(quick, speakers):
    shares = [x.share_called_different(speakers, 250) for x in EQUALLY_GOOD.values()]
    assert max(shares) < 0.085
    assert 0.025 < np.mean(shares) < 0.065


def test_and_likewise_where_no_speaker_is_known(quick):
    assert 0.025 < Simulation().share_called_different(0, 400) < 0.08


def test_the_simulation_shows_up_simpler_tests(quick):
    simulation = Simulation(interaction=0.3)
    assert simulation.share_called_different(6, 300, by_percentiles) > 0.09
    assert simulation.share_called_different(6, 100, over_utterances) > 0.2


def test_a_worse_system_is_found_out(quick):
    assert Simulation(ratio=1.5).share_called_different(8, 100) > 0.85


def test_with_equal_speakers_it_is_a_paired_t_test():
    extra = [40, -15, 62, 31, 8, 55]
    found, expected = paired_bootstrap(extra, [500] * 6, range(6)), stats.ttest_1samp(extra, 0)
    assert found.p_value == pytest.approx(expected.pvalue, rel=0.1)
    ends = np.array(expected.confidence_interval()) / 500
    assert found.interval == pytest.approx(ends, abs=0.002)


def test_few_errors_or_few_blocks_show_nothing():
    assert paired_bootstrap([1, 1], [100, 100], "ab").p_value > 0.3
    assert not paired_bootstrap([1] * 3 + [0] * 500, [10] * 503, range(503)).is_significant
    alone = paired_bootstrap([9, 9], [10, 10], "aa")
    assert (alone.value, alone.interval, alone.p_value) == (0.9, None, 1)


ROWS = st.tuples(st.integers(-9, 30), st.integers(0, 40), st.integers(0, 7))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(ROWS, min_size=1, max_size=30))
def test_the_interval_agrees_with_p_and_neither_depends_on_order(rows):
    extra, words, blocks = zip(*rows, strict=True)
    found = paired_bootstrap(extra, words, blocks)
    low, high = found.interval or (-np.inf, np.inf)
    assert low <= found.value <= high
    assert found.is_significant == (not low <= 0 <= high)
    swapped = paired_bootstrap([-x for x in extra[::-1]], words[::-1], blocks[::-1])
    assert (swapped.value, swapped.p_value) == (-found.value, found.p_value)
