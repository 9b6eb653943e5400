import numpy as np
import pytest
import torch

import asrkit
from asrkit import nn
from asrkit.text.sentencepiece import SentencePieceTokenizer

ENCODER = {"input_dim": 8, "dim": 8, "layers": 1, "heads": 1}
LETTERS = SentencePieceTokenizer.of_characters([" ", "a"])
TENSOR = torch.zeros(1, 16, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.LogMel(sample_rate="16k"), "sample_rate cannot be '16k'"),
        (lambda: nn.SpecAugment(time_masks=0.5), "time_masks cannot be 0.5"),
        (lambda: nn.ConformerEncoder(**ENCODER, bias="false"), "bias cannot be 'false'"),
        (lambda: nn.ConformerEncoder(**ENCODER, contexts=[3, 3]), "contexts cannot be"),
        (lambda: nn.CtcHead(input_dim=None, vocabulary_size=3), "input_dim cannot be None"),
        (lambda: nn.LstmPredictor(vocabulary_size=["a"], dim=4), "vocabulary_size cannot be"),
        (lambda: nn.LogMel()(TENSOR), "audio cannot be this Tensor"),
        (lambda: nn.ConformerEncoder(**ENCODER)(nn.Padded(TENSOR, [16])), "lengths cannot be"),
        (lambda: asrkit.finetune(["seed=1"]), "model cannot be this list"),
        (lambda: asrkit.data.CutDataset("a.model"), "tokenizer cannot be 'a.model'"),
        (lambda: asrkit.data.CutDataset(LETTERS, "16k"), "sample_rate cannot be '16k'"),
        (lambda: asrkit.data.CutDataset(LETTERS, cut_transforms=len), "cut_transforms cannot"),
        (lambda: asrkit.losses.transducer_loss(*[TENSOR] * 5, [1], [1]), "frame_lengths cannot"),
        (lambda: asrkit.build(model=3), "model cannot be 3"),
    ],
)
def test_a_wrong_type_is_named(call, message):
    with pytest.raises(asrkit.UserError, match=message):
        call()


def test_numpys_numbers_tuples_and_ones_are_as_good_as_a_configs_values():
    assert nn.LogMel(sample_rate=8e3, mels=np.int64(40), dither=0).hop == 80
    encoder = nn.ConformerEncoder(**ENCODER, bias=1, contexts=((3, 0),), dropout=np.float32(0))
    assert encoder(nn.Padded(TENSOR, torch.tensor([16]))).values.shape == (1, 2, 8)
