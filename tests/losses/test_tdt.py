import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asrkit.losses import transducer_loss
from tests.losses.reference import assert_agree, fused, random_case, reference

DURATIONS = (0, 1, 2, 3, 4)


@given(
    sizes=st.lists(st.tuples(st.integers(1, 9), st.integers(0, 6)), min_size=1, max_size=3),
    vocabulary=st.sampled_from([1, 6, 30]),
    seed=st.integers(0, 1000),
    options=st.fixed_dictionaries(
        {
            "durations": st.sampled_from([DURATIONS, (0, 1), (1, 0, 7), (0, 1, 2, 4, 8, 16)]),
            "sigma": st.sampled_from([0.0, 0.05]),
            "dropout": st.sampled_from([0.0, 0.3]),
            "fastemit": st.sampled_from([0.0, 0.05]),
            "clamp": st.sampled_from([None, 0.1]),
        }
    ),
)
def test_generated_cases_agree_with_the_reference(backend, sizes, vocabulary, seed, options):
    case = random_case(sizes, 12, vocabulary, seed, options["durations"])
    assert_agree(fused(case, backend=backend, **options), reference(case, **options))


@pytest.mark.parametrize(
    ("sizes", "durations"),
    [
        ([(2, 1100), (1, 0)], (0, 1)),
        ([(400, 2)], DURATIONS),
        ([(9, 3), (4, 3)], (1, 2)),
        ([(8, 3), (4, 0)], (0, 2, 4)),
    ],
)
def test_long_lattices_and_sparse_durations(backend, sizes, durations):
    case = random_case(sizes, durations=durations)
    actual = fused(case, backend=backend, durations=durations)
    assert_agree(actual, reference(case, durations=durations))


def test_a_transcript_with_no_path_is_infinite_and_no_frames_is_zero(backend):
    case = random_case([(3, 3), (4, 3), (0, 1)], durations=(1, 2))
    losses, encoded, *_ = fused(case, backend=backend, durations=(1, 2))
    assert (losses[0], losses[2]) == (math.inf, 0)
    assert encoded[0, :3].isnan().all()
    assert losses[1].isfinite() & encoded[1:].isfinite().all()


@pytest.mark.parametrize("column", [0, -1])
def test_nan_in_a_token_or_a_duration_reaches_everything(backend, column):
    case = random_case([(6, 2)], durations=DURATIONS)
    case.bias[column] = math.nan
    assert all(x.isnan().any() for x in fused(case, backend=backend, durations=DURATIONS))


def test_padding_may_hold_anything(backend):
    case = random_case(durations=DURATIONS)
    dirty = replace(case, encoded=case.encoded.clone(), predicted=case.predicted.clone())
    dirty.encoded[1, 5:] = dirty.predicted[0, 5:] = math.nan
    options = {"backend": backend, "durations": DURATIONS}
    assert_agree(fused(dirty, **options), fused(case, **options), 1e-6)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"durations": [0, 1, 1]}, "different whole numbers"),
        ({"durations": [0]}, "above 0"),
        ({"durations": [-1, 1]}, "from 0"),
        ({"durations": [0, 1.5]}, "whole"),
        ({"durations": range(12)}, r"V \+ 1 \+ D"),
        ({"sigma": 0.1}, "needs durations"),
        ({"durations": [0, 1], "sigma": -1}, "at least 0"),
        ({"durations": range(6)}, "5 is blank"),
    ],
)
def test_bad_options(options, phrase):
    case = random_case()
    with pytest.raises(ValueError, match=phrase):
        transducer_loss(*case.inputs, *case.integers, **options)


def test_durations_may_be_a_tensor():
    case = random_case(durations=DURATIONS)
    assert fused(case, durations=torch.arange(5))[0].equal(fused(case, durations=DURATIONS)[0])
