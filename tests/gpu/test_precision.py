import copy

import pytest
import torch

from asrkit.decoding.search import encode
from asrkit.types import Padded
from benchmarks.step import hybrid

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")


@torch.no_grad()
def test_bf16_true_encodes_as_bf16_mixed_does(device):
    precision = pytest.importorskip("asrkit.inference.precision")
    torch.manual_seed(0)
    mixed = hybrid({"layers": 2, "dim": 64, "heads": 4}).eval()
    autocast, weight_type = precision.dtypes_of("bf16-true", device)
    precision.convert_weights(true := copy.deepcopy(mixed), weight_type, device)
    assert true.encoder.blocks[0].attention.output.weight.dtype == torch.bfloat16
    audio = Padded.stack([torch.randn(16000), torch.randn(9000)]).to(device)
    actual, expected = (encode(x.to(device), audio, autocast).values for x in (true, mixed))
    torch.testing.assert_close(actual, expected)
