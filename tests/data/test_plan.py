import random

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from lhotse.dataset.sampling.base import TimeConstraint

from asrkit.data.sampling.plan import plan_epoch, plan_in_length_order

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

seconds = st.sampled_from([0.0, 0.001, 0.1, 1.0, 5.0]) | st.floats(0, 40)
corpora = st.integers(0, 150).flatmap(lambda n: st.lists(seconds, min_size=n, max_size=n))
limits = st.sampled_from([0.3, 10.0, 60.0, 1000.0])


def speech_like(count):
    return np.random.default_rng(0).gamma(6, 1.0, count)


def plan(durations, **options):
    return plan_epoch(
        durations, **{"batch_duration": 100, "buckets": 30, "seed": 0, "epoch": 0} | options
    )


def costs(batches, durations):
    return np.array([len(rows) * durations[rows].max() for rows in batches])


def assert_sound(batches, durations, limit):
    assert sorted(row for rows in batches for row in rows) == list(range(len(durations)))
    for rows, cost in zip(batches, costs(batches, durations), strict=True):
        assert rows.dtype == np.int64
        assert len(rows) == 1 or cost <= limit


@settings(max_examples=150)
@given(corpora, limits, st.integers(1, 40), st.integers(-1, 2**64), st.integers(0, 99))
@example([], 10.0, 30, 0, 0)
@example([50.0], 10.0, 30, 0, 0)
def test_an_epoch_holds_each_row_once_within_the_limit(durations, limit, buckets, seed, epoch):
    durations = np.array(durations)
    batches = plan(durations, batch_duration=limit, buckets=buckets, seed=seed, epoch=epoch)
    assert_sound(batches, durations, limit)


@given(corpora, limits)
def test_length_order_holds_each_row_once_longest_first(durations, limit):
    durations = np.array(durations)
    batches = plan_in_length_order(durations, batch_duration=limit)
    assert_sound(batches, durations, limit)
    assert [durations[row] for rows in batches for row in rows] == sorted(durations, reverse=True)


def test_a_corpus_larger_than_the_samplers_buffer_is_whole_and_little_padded():
    durations = speech_like(25_000)
    batches = plan(durations, batch_duration=300)
    assert_sound(batches, durations, 300)
    assert durations.sum() / costs(batches, durations).sum() > 0.93


@pytest.mark.parametrize("count", [10, 50, 200, 1000])
def test_a_small_corpus_has_at_most_one_runt(count):
    durations = speech_like(count)
    assert (costs(plan(durations), durations) < 50).sum() <= 1


@pytest.mark.parametrize("change", [{"epoch": 1}, {"seed": 1}])
def test_another_epoch_or_seed_gives_other_batches(change):
    durations = speech_like(1000)
    first, second = ({frozenset(rows) for rows in plan(durations, **o)} for o in ({}, change))
    assert len(first & second) < len(first) / 10


def test_a_plan_depends_on_no_global_state_and_changes_none(monkeypatch):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    durations = speech_like(300)
    before = states()
    first = plan(durations)
    assert states() == before
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("RANK", "2")
    assert [rows.tolist() for rows in plan(durations)] == [rows.tolist() for rows in first]


def test_a_plan_is_indexed_and_sliced_as_a_list():
    batches = plan_in_length_order(np.array([1.0, 2.0, 1.0, 2.0, 1.0]), batch_duration=2)
    assert [rows.tolist() for rows in batches] == [[1], [3], [0, 2], [4]]
    assert batches[-2].tolist() == [0, 2]
    assert [rows.tolist() for rows in batches[::2]] == [[1], [0, 2]]
    assert len(batches[9:]) == 0


def test_our_constraint_gives_the_batches_that_lhotses_does(monkeypatch):
    durations = np.random.default_rng(0).uniform(0.5, 25, 3000)
    options = {"batch_duration": 90, "buckets": 12, "seed": 0, "epoch": 0}
    ours = plan_epoch(durations, **options)
    monkeypatch.setattr("asrkit.data.sampling.bucketing.PaddedSeconds", TimeConstraint)
    assert [*map(list, ours)] == [*map(list, plan_epoch(durations, **options))]


def test_blocks_planned_by_several_processes_give_the_same_plan(monkeypatch):
    durations = np.random.default_rng(0).uniform(0.5, 25, 3001)
    options = {"batch_duration": 90, "buckets": 12, "seed": 0, "epoch": 0}
    monkeypatch.setattr("asrkit.data.sampling.plan.ROWS_PER_BLOCK", 500)
    shared = plan_epoch(durations, **options)
    assert sorted(shared.rows) == list(range(3001))
    assert max(len(rows) * durations[rows].max() for rows in shared) <= 90
    monkeypatch.setattr("asrkit.data.workers.MAX_WORKERS", 1)
    assert [*map(list, shared)] == [*map(list, plan_epoch(durations, **options))]
