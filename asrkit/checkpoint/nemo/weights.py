"""NeMo's tensors under asrkit's names, and back. Each has a place, and each place a tensor."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from asrkit.checkpoint.build import build_meta_model
from asrkit.heads import token_tables

NEVER = -10_000.0  # the bias of a token that is never emitted; fp16 can hold it
IN_A_BLOCK = {
    r"(first|last)_feed_forward\.norm": r"norm_\1_feed_forward",
    r"first_feed_forward": "feed_forward1",
    r"last_feed_forward": "feed_forward2",
    r"(?<=\d)\.expand": ".linear1",
    r"(?<=\d)\.output": ".linear2",
    r"attention\.norm": "norm_self_att",
    r"attention\.query_key_value": "self_attn.linear_{}",
    r"attention\.content_bias": "self_attn.pos_bias_u",
    r"attention\.position_bias": "self_attn.pos_bias_v",
    r"attention\.position": "self_attn.linear_pos",
    r"attention\.output": "self_attn.linear_out",
    r"convolution\.norm": "norm_conv",
    r"convolution\.expand": "conv.pointwise_conv1",
    r"convolution\.depthwise": "conv.depthwise_conv",
    r"convolution\.inner_norm": "conv.batch_norm",
    r"convolution\.output": "conv.pointwise_conv2",
    r"(?<=\d)\.norm\.": ".norm_out.",
    r"blocks": "layers",
}
IN_A_DECODER_BLOCK = {
    "self_attention.norm": "layer_norm_1",
    "self_attention.query_key_value": "first_sub_layer.{query,key,value}_net",
    "self_attention.output": "first_sub_layer.out_projection",
    "cross_attention.norm": "layer_norm_2",
    "cross_attention.query": "second_sub_layer.query_net",
    "cross_attention.key_value": "second_sub_layer.{key,value}_net",
    "cross_attention.output": "second_sub_layer.out_projection",
    "feed_forward.norm": "layer_norm_3",
    "feed_forward.expand": "third_sub_layer.dense_in",
    "feed_forward.output": "third_sub_layer.dense_out",
}
ELSEWHERE = {
    "attention.project": "encoder_decoder_proj",
    "attention.embedding": "transf_decoder._embedding.token_embedding",
    "attention.embedding_norm": "transf_decoder._embedding.layer_norm",
    "attention.norm": "transf_decoder._decoder.final_layer_norm",
    "attention.output_bias": "log_softmax.mlp.layer0.bias",
    "features.window": "preprocessor.featurizer.window",
    "features.filters": "preprocessor.featurizer.fb",
    "encoder.subsample.project": "encoder.pre_encode.out",
    "conditioning.expand": "prompt_kernel.0",
    "conditioning.output": "prompt_kernel.2",
    "transducer.predictor.embedding": "decoder.prediction.embed",
    "transducer.predictor.lstm": "decoder.prediction.dec_rnn.lstm",
    "transducer.joint.project_encoder": "joint.enc",
    "transducer.joint.project_predictor": "joint.pred",
}
# Linear layers here, and convolutions of kernel one in NeMo.
POINTWISE = ("convolution.expand.weight", "convolution.output.weight", "ctc.output.weight")
StoredName = Callable[[str, dict[str, Any]], str | None]


def translate_weights(
    nemo: dict[str, Tensor], config: dict[str, Any], vocabulary_size: int, stored_name: StoredName
) -> dict[str, Tensor]:
    """Move the tensors out of `nemo`, under asrkit's names. A ValueError uses the stored names.

    `stored_name` is `nemo_name` or its like, and gives None for a buffer that the config implies.
    """
    expected = build_meta_model(config, vocabulary_size).state_dict()
    weights = {}
    for name, like in expected.items():
        if (theirs := stored_name(name, config)) is None:
            weights[name] = like
            continue
        parts = parts_of(theirs)
        shape = (len(like) // len(parts), *like.shape[1:])
        if name == "features.filters":
            weights[name] = take(nemo, theirs, shape[::-1]).T
        else:
            taken = [take(nemo, part, shape) for part in parts]
            weights[name] = torch.cat(taken) if len(taken) > 1 else taken[0]
    # Batch norm's count of batches serves only a kind of average that NeMo does not use.
    if extra := sorted(name for name in nemo if not name.endswith(".num_batches_tracked")):
        more = f" or {len(extra) - 1} more" if extra[1:] else ""
        raise ValueError(f"nothing takes tensor {extra[0]}{more}")
    return weights


def stored_weights(
    weights: dict[str, Tensor], config: dict[str, Any], stored_name: StoredName
) -> dict[str, Tensor]:
    """The reverse of `translate_weights`, as views that take no memory of their own."""
    stored = {}
    for name, tensor in weights.items():
        if (theirs := stored_name(name, config)) is None:
            continue
        if name == "features.filters":
            tensor = tensor.T[None]
        elif name.endswith(POINTWISE):
            tensor = tensor[..., None]
        elif name.endswith("convolution.depthwise.weight"):
            tensor = tensor.squeeze(2)
        elif name.endswith(".running_mean"):
            stored[theirs.replace("running_mean", "num_batches_tracked")] = torch.tensor(0)
        parts = parts_of(theirs)
        stored.update(zip(parts, tensor.chunk(len(parts)), strict=True))
    return stored


def parts_of(stored_name: str) -> list[str]:
    """The tensors that are joined into one: those listed in braces, or for {} q, k and v."""
    if not (found := re.fullmatch(r"(.*)\{(.*)\}(.*)", stored_name)):
        return [stored_name]
    return [found[1] + part + found[3] for part in (found[2] or "q,k,v").split(",")]


def nemo_name(name: str, config: dict[str, Any]) -> str:
    """NeMo's name for a tensor, with braces where several of its tensors make one."""
    if name.startswith("encoder.blocks"):
        for pattern, replacement in IN_A_BLOCK.items():
            name = re.sub(pattern, replacement, name)
        return name
    if stage := re.fullmatch(r"encoder\.subsample\.stages\.(\d)(?:\.(\d))?\.(\w+)", name):
        # NeMo numbers the convolutions and their ReLUs in one row.
        place = 3 * int(stage[1]) - 1 + int(stage[2]) if stage[2] else 2 * int(stage[1])
        return f"encoder.pre_encode.conv.{place}.{stage[3]}"
    layer, _, part = name.rpartition(".")
    if block := re.fullmatch(r"attention\.blocks\.(\d+)\.(.+)", layer):
        return f"transf_decoder._decoder.layers.{block[1]}.{IN_A_DECODER_BLOCK[block[2]]}.{part}"
    if layer == "transducer.joint.output":  # after the activation, and after any dropout
        return f"joint.joint_net.{2 if config['transducer']['joint']['dropout'] else 1}.{part}"
    if layer == "ctc.output":
        return f"{'ctc_decoder' if 'transducer' in config else 'decoder'}.decoder_layers.0.{part}"
    return ELSEWHERE.get(name) or f"{ELSEWHERE[layer]}.{part}"


def take(nemo: dict[str, Tensor], name: str, shape: tuple[int, ...]) -> Tensor:
    if name not in nemo:
        raise ValueError(f"tensor {name} is missing")
    found = tuple((tensor := nemo.pop(name)).shape)
    # A convolution and a linear layer differ in axes of size one.
    if [size for size in found if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(f"tensor {name} has shape {found}, where {shape} is needed")
    if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_meta:
        raise ValueError(f"tensor {name} does not hold plain floating-point numbers")
    return tensor.reshape(shape)


def add_unknown_token(weights: dict[str, Tensor], place: int) -> None:
    """Give a character model, which has no unknown token, one that it never emits."""
    for name in weights.keys() & token_tables():
        table = weights[name]
        row = torch.full_like(table[:1], NEVER if name.endswith("bias") else 0.0)
        weights[name] = torch.cat([table[:place], row, table[place:]])
