"""Inference on a long utterance attends with some of its queries at a time."""

import pytest
import torch

from asrkit.nn.attention import QUERIES_AT_ONCE
from asrkit.nn.conformer import ConformerEncoder
from asrkit.types import Padded


@pytest.mark.parametrize("contexts", [None, [[70, 3]]])
def test_it_equals_attention_with_all_queries_at_once(contexts):
    torch.manual_seed(0)
    sizes = {"input_dim": 8, "dim": 8, "layers": 1, "heads": 2, "subsampling": 2}
    encoder = ConformerEncoder(**sizes, contexts=contexts).eval()
    attention = encoder.blocks[0].attention
    for bias in (attention.content_bias, attention.position_bias):
        torch.nn.init.normal_(bias)
    features = Padded.stack([torch.randn(n * QUERIES_AT_ONCE + 10, 8) for n in (4, 3)])
    whole = encoder(features).unbind()  # as for a gradient
    with torch.no_grad():
        torch.testing.assert_close(encoder(features).unbind(), whole, atol=1e-5, rtol=0)
