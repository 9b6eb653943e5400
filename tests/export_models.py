"""Small random models that say something, with each kind of vocabulary."""

import numpy as np
import torch

from asrkit.checkpoint.build import build_model
from asrkit.checkpoint.model_file import BaseModel, ModelBundle, write_model_file
from asrkit.text.extension import extend
from asrkit.text.sentencepiece import SentencePieceTokenizer
from asrkit.types import Padded
from tests.helpers import MICRO, model_config

BASE = BaseModel("acme/parakeet-micro", "cc-by-4.0")
OLD_TEXTS = ["the cat sat on the mat", "a cat and a hat", "rock 'n' roll at noon"] * 10
NEW_TEXTS = ["Über die Brücke, über 25 Bücher", "¿Qué tal? ¡Bien! a|b (c*) <|en|>the cats"] * 12
TEXTS = sorted(
    {*OLD_TEXTS, *NEW_TEXTS, "cat", "a , b ?! 25 ,5", "  the   mat ", "25 cats", "the ж mat", ""}
)


def tokenizer_of(kind, vocabulary="extend"):
    """As `finetune` makes them."""
    pieces = ["<|en|>", "2", "5"]
    if vocabulary == "replace":
        return SentencePieceTokenizer.train(NEW_TEXTS, kind=kind, size=60, pieces=pieces)
    return extend(
        SentencePieceTokenizer.train(OLD_TEXTS, kind=kind, size=30, pieces=pieces), NEW_TEXTS, 12
    )


@torch.no_grad()
def random_bundle(heads="hybrid", *overrides, tokenizer=None):
    tokenizer = tokenizer or tokenizer_of("bpe")
    widths = [f"model.transducer.{part}.dim=16" for part in ("predictor", "joint")]
    config = model_config(*MICRO, f"heads={heads}", *([] if heads == "ctc" else widths), *overrides)
    torch.manual_seed(0)
    model = build_model(config, len(tokenizer), trust_code=False).eval()
    # No two tensors stay alike, or a mix-up of their names would go unseen.
    for name, tensor in model.state_dict().items():
        if (tensor.ndim == 1 and not name.startswith("features.")) or name.endswith("_bias"):
            tensor.add_(0.1 * torch.randn_like(tensor))
    # As initialised, it would give every frame nearly the same state, and so the same token.
    for name, tensor in model.encoder.subsample.named_parameters():
        tensor.mul_(4 if name.endswith("weight") else 0.1)
    audio = torch.tensor(noises()[0])
    states = model(Padded(audio[None], torch.tensor([len(audio)]))).values[0]
    model.encoder.blocks[-1].norm.bias.sub_(states.mean(0))
    states -= states.mean(0)
    if model.ctc is not None:
        make_half_blank(model.ctc.output, states, tokenizer)
    if (transducer := model.transducer) is not None:
        transducer.joint.project_encoder.weight.mul_(3)
        encoded, predicted = transducer(states, torch.zeros(1, 0, dtype=torch.int64))
        make_half_blank(transducer.joint.output, (encoded + predicted[0]).relu(), tokenizer)
    return ModelBundle(model, tokenizer, config, 12.5, step=3, base=BASE)


def make_half_blank(layer, inputs, tokenizer):
    blank = len(tokenizer)
    layer.weight.mul_(8)
    layer.weight[blank] = 0.0
    layer.bias[blank + 1 : blank + 2] = -100.0  # or a TDT could stay on one frame for ever
    layer.bias[tokenizer.unknown_id] = -100.0  # each library writes it in its own way
    layer.bias[blank] = layer(inputs)[:, :blank].amax(1).quantile(0.45)


def stored(bundle, folder):
    write_model_file(bundle, path := folder / "model.safetensors")
    return path


def noises():
    """Of several lengths, and with a loudness that changes."""
    random = np.random.default_rng(0)
    clips = [
        random.standard_normal((count, 800)) * random.random((count, 1)) for count in (30, 13, 21)
    ]
    return [0.1 * clip.ravel().astype(np.float32) for clip in clips]
