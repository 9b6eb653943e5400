import numpy as np
import pytest
import torch

from asrkit.losses.otc.cuda import MAX_BLOCK
from asrkit.losses.otc.graph import Graphs
from asrkit.losses.otc.selection import select_backend
from tests.losses.otc_reference import BLANK, assert_as_defined, random_batch, results


@pytest.mark.parametrize("seed", [0, 1, 7])
def test_otc_agrees_with_its_definition_on_this_and_the_fallback_back_end(device, backend, seed):
    for name in (backend, "torch"):
        assert_as_defined(*random_batch(seed), select_backend(device, name), device)


def test_otc_agrees_with_torchs_on_more_states_than_threads_and_repeats(device, backend):
    logits, transcripts, stars = random_batch(1, (9, 45), (2, 20), most_alternatives=9)
    assert np.diff(Graphs.of(transcripts, BLANK, stars).bounds)[1] > MAX_BLOCK
    expected = results(logits, transcripts, stars, select_backend(torch.device("cpu"), "torch"))
    batch = logits.to(device), transcripts, stars, select_backend(device, backend)
    torch.testing.assert_close(actual := results(*batch), expected, check_device=False)
    torch.testing.assert_close(results(*batch), actual, atol=0, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_otc_never_waits_for_the_gpu(device, backend):
    logits, transcripts, stars = random_batch(1)
    batch = logits.to(device), transcripts, stars, select_backend(device, backend)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = results(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert actual["gradient"].any()
