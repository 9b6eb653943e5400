"""Transformers' tensors are NeMo's, with the same shapes, under other names."""

import re
from typing import Any

from asrkit.checkpoint.nemo.weights import nemo_name

FROM_NEMO = {
    r"pre_encode\.conv": "subsampling.layers",
    r"pre_encode\.out": "subsampling.linear",
    r"linear_\{\}": "{}_proj",
    r"linear_out": "o_proj",
    r"linear_pos": "relative_k_proj",
    r"pos_bias_": "bias_",
    r"batch_norm": "norm",
    r"^decoder\.decoder_layers\.0": "ctc_head",
    r"prediction\.embed": "embedding",
    r"prediction\.dec_rnn\.lstm": "lstm",
    r"joint\.enc": "encoder_projector",
    r"joint\.pred": "decoder.decoder_projector",
    r"joint_net\.\d": "head",
}


def transformers_name(name: str, config: dict[str, Any]) -> str | None:
    """As `nemo_name`. None for the window and the mel filters, which are not stored."""
    if name.startswith("features."):
        return None
    name = nemo_name(name, config)
    for pattern, replacement in FROM_NEMO.items():
        name = re.sub(pattern, replacement, name)
    return name
