"""What stands between a model and another library's format, whichever that is."""

from typing import Any

import torch

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.nn import LogMel
from asrkit.nn.model import SpeechModel
from asrkit.settings import TARGET, flatten
from asrkit.text.sentencepiece import SentencePieceTokenizer

# The parts that NeMo or Transformers have too. SpecAugment holds no weights, so any will do.
COMMON_CLASSES = {
    "features": "asrkit.nn.LogMel",
    "encoder": "asrkit.nn.ConformerEncoder",
    "transducer.predictor": "asrkit.nn.LstmPredictor",
    "transducer.joint": "asrkit.nn.Joint",
    "attention": "asrkit.nn.AttentionDecoder",
    "ctc": "asrkit.nn.CtcHead",
}


def uncommon_classes(config: dict[str, Any]) -> list[str]:
    keys = flatten(config)
    return [
        f"{part} is {target}, not {common}"
        for part, common in COMMON_CLASSES.items()
        if (target := keys.get(f"{part}.{TARGET}", common)) != common
    ]


def prompt_obstacles(bundle: ModelBundle) -> list[str]:
    """For a format that has no input for a prompt."""
    return ["it takes a prompt"] if bundle.config.get("prompt") else []


def tokenizer_kind_obstacles(bundle: ModelBundle) -> list[str]:
    """For a format that has room for one SentencePiece model."""
    if isinstance(bundle.tokenizer, SentencePieceTokenizer):
        return []
    return [f"its tokenizer is {bundle.tokenizer.kind}, not one SentencePiece model"]


def has_usual_filters(features: LogMel) -> bool:
    """A `.nemo` file brings its own window and mel filters, which need not be the usual ones."""
    usual = LogMel(
        sample_rate=features.sample_rate,
        mels=features.output_dim,
        window_seconds=len(features.window) / features.sample_rate,
        hop_seconds=features.hop / features.sample_rate,
    )
    pairs = (features.window, usual.window), (features.filters, usual.filters)
    return all(torch.allclose(own, expected, atol=1e-4) for own, expected in pairs)


def odd_durations(model: SpeechModel) -> list[str]:
    """Transformers and the ONNX runtimes take a duration's index for the frames to move on by."""
    durations = [*model.transducer.joint.durations] if model.transducer else []
    if durations == [*range(len(durations))]:
        return []
    return [f"its durations are {durations}, not 0, 1, 2 and so on"]
