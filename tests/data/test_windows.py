"""A plan keeps each shard within a window that the cache can hold, whatever is done to it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asrkit.data.augment import Augmentation
from asrkit.data.corpus import NO_SHARD, Corpus
from asrkit.data.dataset import SpeechDataset
from asrkit.data.records import Utterance
from asrkit.data.sampling.epochs import Epochs
from asrkit.data.sampling.plan import plan_by_windows, shard_across_ranks
from asrkit.data.sampling.prefetch import Schedule
from asrkit.data.sampling.windows import TRAINING_SHARE
from asrkit.data.storage.cache import ShardCache

SHARD_BYTES = 10**6


def corpus_of(shards, rows):
    """Of row groups, whose sizes are in their rows. With no shards, of plain files."""
    durations = np.random.default_rng(shards).uniform(2, 16, (max(shards, 1), rows))
    return Corpus.of(
        Utterance("", "a", "", 0, "x", duration=float(seconds))._replace(
            cell=("audio", group, row, SHARD_BYTES) if shards else None
        )
        for (group, row), seconds in np.ndenumerate(durations)
    )


def epochs_of(corpora, shards_in_cache, passes=None):
    dataset = SpeechDataset(corpora, sample_rate=8000)
    return Epochs(
        dataset=dataset,
        usable=np.split(np.arange(len(dataset)), dataset.first_rows[1:-1]),
        passes=np.array(passes or [1.0] * len(corpora)),
        augmentation=Augmentation(seed=0),
        batch_duration=50,
        batch_tokens=1000,
        buckets=10,
        seed=0,
        cache=ShardCache(gigabytes=shards_in_cache * SHARD_BYTES / 1e9),
    )


def sharded_plan(epochs, epoch, ranks):
    windows = epochs.windows(epoch)
    first_parts = None if windows is None else windows[:, 0]
    plan = epochs.request(epoch).plan()
    return shard_across_ranks(plan, epochs.dataset.durations, ranks, first_parts)


def in_use_by_step(epochs, plan, ranks):
    """The obvious way: the shards that have been read by a step, and will be at or after it."""
    read = [{*epochs.sharded.of_rows[plan[n : n + ranks].rows]} for n in range(0, len(plan), ranks)]
    return [
        set().union(*read[: n + 1]) & set().union(*read[n:]) - {NO_SHARD} for n in range(len(read))
    ]


@given(st.integers(1, 40), st.integers(3, 30), st.integers(1, 3), st.integers(0, 9))
def test_two_windows_hold_all_that_is_in_use(shards, in_cache, ranks, epoch):
    epochs = epochs_of([corpus_of(shards, 20), corpus_of(0, 30)], in_cache)
    plan = sharded_plan(epochs, epoch, ranks)
    assert sorted(plan.rows) == list(range(len(epochs.dataset)))
    schedule = Schedule(epochs.sharded, plan, ranks, lead=0, share=TRAINING_SHARE)
    for step, in_use in enumerate(in_use_by_step(epochs, plan, ranks)):
        wanted = {shard.cell[1] for shard in schedule.wanted(step)}
        assert in_use <= wanted
        assert len(wanted) <= in_cache * 2 / 3


def test_the_next_window_is_wanted_while_this_one_is_read():
    epochs = epochs_of([corpus_of(40, 50)], 12)
    schedule = Schedule(epochs.sharded, sharded_plan(epochs, 0, 1), 1, lead=0, share=TRAINING_SHARE)
    assert schedule.wanted(0)[:4] == schedule.shards[:4]
    assert schedule.wanted(20) == schedule.shards[:8]


def test_a_small_corpus_and_plain_files_are_mixed_through_the_whole_epoch():
    corpora = [corpus_of(100, 40), corpus_of(2, 100), corpus_of(0, 2000)]
    epochs = epochs_of(corpora, 36, passes=[1.0, 10.0, 1.0])
    owners = np.searchsorted(epochs.dataset.first_rows, sharded_plan(epochs, 0, 2).rows, "right")
    for stretch in np.split(owners, 20):
        assert np.bincount(stretch)[1:] / len(stretch) == pytest.approx([0.5, 0.25, 0.25], abs=0.1)


def test_each_epoch_has_other_windows_and_a_corpus_that_fits_is_shuffled_whole():
    epochs = epochs_of([corpus_of(40, 20)], 30)
    assert (epochs.windows(0) != epochs.windows(1)).any(axis=1).mean() > 0.5
    assert epochs_of([corpus_of(40, 20)], 120).windows(0) is None


def test_evaluation_reads_one_window_after_another():
    epochs = epochs_of([corpus_of(40, 20)], 12)
    windows = epochs.sharded.windows_in_order()
    plan = plan_by_windows(epochs.dataset.durations, windows, batch_duration=50)
    assert sorted(plan.rows) == list(range(800))
    assert max(map(len, in_use_by_step(epochs, plan, 1))) == 2
