from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asrkit.data.augment import Augmentation
from asrkit.data.dataset import SpeechDataset
from asrkit.data.index import open_corpus
from asrkit.data.sampling.epochs import Epochs
from asrkit.data.sampling.mix import mixed_rows, passes_per_epoch
from asrkit.data.sampling.planner import MIN_ROWS_TO_CACHE, PlanAhead, PlanRequest
from tests.data.files import row, write_audio, write_rows


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("epochs")
    write_audio(folder / "a.wav", 0.1)
    return folder / "m.jsonl"


@given(
    rows=st.lists(st.tuples(st.floats(0.1, 30), st.integers(1, 200)), min_size=1, max_size=80),
    buckets=st.integers(1, 40),
    epoch=st.integers(0, 9),
)
def test_each_usable_row_comes_once_within_both_limits(manifest, rows, buckets, epoch):
    write_rows(manifest, *(row(text="x" * letters, duration=seconds) for seconds, letters in rows))
    dataset = SpeechDataset(
        [open_corpus(manifest)], sample_rate=8000, tokenize=lambda text, _: [*text]
    )
    usable = np.array([n for n in range(len(rows)) if n % 5 != 3])
    epochs = Epochs(
        dataset=dataset,
        usable=[usable],
        passes=np.ones(1),
        augmentation=Augmentation(seed=0, speeds=[0.5, 1.0, 1.1]),
        batch_duration=60,
        batch_tokens=300,
        buckets=buckets,
        seed=0,
    )
    plan, durations = epochs.request(epoch).plan(), epochs.augmented(epoch).durations
    assert sorted(plan.rows) == usable.tolist()
    for batch in plan:
        assert len(batch) * durations[batch].max() <= 60 + 1e-4
        assert len(batch) * max(rows[n][1] for n in batch) <= 300


@pytest.mark.parametrize(
    ("weights", "temperature", "fractions"),
    [
        (None, 1, [0.9, 0.1]),
        (None, 2, [0.75, 0.25]),
        ([1, 3], 1, [0.25, 0.75]),
        ([0, 2], 1, [0, 1]),
    ],
)
def test_corpora_get_their_fractions_of_the_audio(weights, temperature, fractions):
    passes = passes_per_epoch([900, 100], weights, temperature)
    assert passes * [900, 100] / 1000 == pytest.approx(fractions)


@given(st.lists(st.tuples(st.integers(1, 30), st.floats(0, 4)), min_size=1, max_size=3))
def test_no_row_comes_again_before_the_rest_of_its_corpus(corpora):
    rows = [100 * number + np.arange(size) for number, (size, _) in enumerate(corpora)]
    passes, seen = np.array([rate for _, rate in corpora]), Counter()
    for epoch in range(6):
        seen.update(mixed_rows(rows, passes, 0, epoch).tolist())
        for own, rate in zip(rows, passes, strict=True):
            counts = [seen[n] for n in own]
            assert max(counts) - min(counts) <= 1
            assert sum(counts) == pytest.approx((epoch + 1) * rate * len(own), abs=1)


def test_the_next_plan_is_made_by_another_process(tmp_path, monkeypatch):
    monkeypatch.setenv("ASRKIT_CACHE", str(tmp_path))
    rows = np.arange(MIN_ROWS_TO_CACHE)
    options = {"batch_duration": 500, "buckets": 3, "seed": 0, "epoch": 1}
    request, ahead = PlanRequest(rows, 1 + rows % 7.0, None, options), PlanAhead()
    ahead.start(request)
    ahead.process.join(120)
    ahead.stop()
    [file] = tmp_path.glob("*.plan")
    inode, kept = file.stat().st_ino, request.plan()
    assert file.stat().st_ino == inode
    file.write_bytes(file.read_bytes()[:100])
    np.testing.assert_array_equal(request.plan().rows, kept.rows)
