import re

import pytest
import torch

from asrkit.losses import transducer_loss
from tests.losses.reference import random_case

CASE = random_case([(9, 4), (5, 6)], width=19, vocabulary=11)


def targets_with(value):
    targets = CASE.targets.clone()
    targets[1, 5] = value
    return targets


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("encoded", CASE.encoded[0], "encoded must be (B, T, H)"),
        ("encoded", CASE.encoded[:0], "encoded must be (B, T, H) with B, H > 0"),
        ("encoded", CASE.encoded.long(), "encoded must hold floating-point numbers"),
        ("predicted", CASE.predicted[:, 1:], "predicted must be (B, U + 1, H) = (2, 7, 19)"),
        ("weight", CASE.weight.T, "weight must be (V + 1, H)"),
        ("weight", CASE.weight.to("meta"), "weight is on meta, but encoded is on cpu"),
        ("bias", CASE.bias[1:], "bias must be (V + 1,) = (12,), not (11,)"),
        ("targets", CASE.targets[:1], "targets must be (B, U) with B = 2"),
        ("targets", CASE.targets.float(), "targets must hold integers"),
        ("targets", targets_with(11), "targets[1, 5] is 11, but token ids must be from 0 to 10"),
        ("targets", targets_with(-1), "targets[1, 5] is -1"),
        ("targets", targets_with(2**32), "targets[1, 5] is 4294967296"),
        ("frame_lengths", torch.tensor([9]), "frame_lengths must be (B,) = (2,)"),
        ("frame_lengths", torch.tensor([1.0, 0.5]), "frame_lengths must hold integers"),
        ("frame_lengths", torch.tensor([9, 10]), "frame_lengths[1] is 10"),
        ("frame_lengths", torch.tensor([-1, 5]), "frame_lengths[0] is -1"),
        ("target_lengths", torch.tensor([7, 6]), "is 7, but must be from 0 to U = 6"),
        ("activation", "gelu", "activation must be one of relu, tanh, sigmoid"),
        ("dropout", 1.0, "dropout must be at least 0 and below 1"),
        ("fastemit", -0.1, "fastemit must be finite and at least 0"),
        ("clamp", -1, "clamp must be above 0, or None"),
    ],
)
def test_a_bad_argument_is_named(name, value, message):
    arguments = vars(CASE) | {name: value}
    del arguments["grad_losses"]
    with pytest.raises(ValueError, match=re.escape(message)):
        transducer_loss(**arguments)


def test_a_batch_too_large_to_number_is_refused():
    size = torch.tensor([50_000])
    encoded, predicted = torch.zeros(1, 50_000, 1), torch.zeros(1, 50_001, 1)
    targets = torch.zeros(1, 50_000, dtype=torch.long)
    with pytest.raises(ValueError, match="2500050000 cells"):
        transducer_loss(encoded, predicted, torch.zeros(2, 1), torch.zeros(2), targets, size, size)
