import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asrkit.losses.ctc import ctc_loss, too_short
from asrkit.types import Padded

BLANK = 2


def batch(utterances):
    """Random logits and the tokens for a list of (frames, token ids)."""
    generator = torch.Generator().manual_seed(0)
    logits = Padded.stack([torch.randn(n, BLANK + 1, generator=generator) for n, _ in utterances])
    return logits, Padded.stack([torch.tensor(ids, dtype=torch.long) for _, ids in utterances])


def loss_and_gradient(logits, tokens):
    values = logits.values.requires_grad_()
    losses = ctc_loss(logits.with_values(values.log_softmax(2)), tokens)
    return losses, *torch.autograd.grad(losses.sum(), values)


def alignments(frames, ids):
    return [
        list(path)
        for path in itertools.product(range(BLANK + 1), repeat=frames)
        if [token for token, _ in itertools.groupby(path) if token != BLANK] == ids
    ]


utterance = st.tuples(st.integers(0, 5), st.lists(st.integers(0, BLANK - 1), max_size=4))


@given(st.lists(utterance, min_size=1, max_size=3))
def test_loss_sums_every_alignment_or_is_zero_without_one(utterances):
    logits, tokens = batch(utterances)
    losses, gradient = loss_and_gradient(logits, tokens)
    flags = too_short(logits.lengths, tokens)
    for b, (frames, ids) in enumerate(utterances):
        paths = alignments(frames, ids)
        assert flags[b] == (not paths)
        if not paths or not frames:
            assert losses[b] == 0
            assert not gradient[b].any()
            continue
        row = logits.values[b].double()
        log_probs = row.log_softmax(1)[torch.arange(frames), torch.tensor(paths)]
        expected = -log_probs.sum(1).logsumexp(0)
        assert losses[b].item() == pytest.approx(expected.item(), rel=1e-5)
        [expected_gradient] = torch.autograd.grad(expected, row)
        torch.testing.assert_close(gradient[b], expected_gradient.float())


@pytest.mark.parametrize("utterances", [[(0, [])], [(0, [1])], [(0, [1]), (3, [])], [(2, [1, 1])]])
def test_batches_with_nothing_to_align_stay_finite(utterances):
    losses, gradient = loss_and_gradient(*batch(utterances))
    assert losses[0] == 0
    assert not gradient[0].any()
    assert losses.isfinite().all()


@pytest.mark.parametrize("frame", [0, 2, 4])
def test_nan_stays_nan(frame):
    logits, tokens = batch([(5, [0, 1]), (4, [1])])
    logits.values[0, frame, 0] = math.nan
    losses, gradient = loss_and_gradient(logits, tokens)
    assert losses.isnan().tolist() == gradient.isnan().any((1, 2)).tolist() == [True, False]


def test_loss_is_float32_under_autocast():
    logits, tokens = batch([(50, [0, 1, 1])])
    log_probs = logits.values.log_softmax(2).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        losses = ctc_loss(logits.with_values(log_probs), tokens)
    assert losses.dtype == torch.float32
    assert torch.equal(losses, ctc_loss(logits.with_values(log_probs.float()), tokens))
