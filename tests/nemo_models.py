"""NeMo's reference checkpoints in asrkit's own modules. Only their options are covered."""

import io
import re
import tarfile

import torch
import yaml

from asrkit.checkpoint.build import build_model
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.text.tokenizer import Tokenizer

RENAMES = [
    (r"preprocessor\.featurizer\.window", "features.window"),
    (r"preprocessor\.featurizer\.fb", "features.filters"),
    (r"pre_encode\.out", "subsample.project"),
    (r"encoder\.layers", "encoder.blocks"),
    (r"norm_feed_forward(\d)", r"feed_forward\1.norm"),
    (r"feed_forward1", "first_feed_forward"),
    (r"feed_forward2", "last_feed_forward"),
    (r"linear1|pointwise_conv1", "expand"),
    (r"linear2|linear_out|pointwise_conv2|joint_net\.\d", "output"),
    (r"norm_self_att", "attention.norm"),
    (r"self_attn", "attention"),
    (r"linear_q", "query_key_value"),
    (r"linear_pos", "position"),
    (r"pos_bias_u", "content_bias"),
    (r"pos_bias_v", "position_bias"),
    (r"norm_conv", "convolution.norm"),
    (r"(?<=\d)\.conv\.", ".convolution."),
    (r"depthwise_conv", "depthwise"),
    (r"batch_norm", "inner_norm"),
    (r"norm_out", "norm"),
    (r"decoder\.prediction\.embed", "transducer.predictor.embedding"),
    (r"decoder\.prediction\.dec_rnn", "transducer.predictor"),
    (r"^joint\.enc", "joint.project_encoder"),
    (r"^joint\.pred", "joint.project_predictor"),
    (r"^joint", "transducer.joint"),
    (r"^(ctc_)?decoder\.decoder_layers\.0", "ctc.output"),
]
STAGES = {
    "striding": {"0": "0", "2": "1"},
    "dw_striding": {"0": "0", "2": "1.0", "3": "1.1", "5": "2.0", "6": "2.1"},
}


def load_nemo(path):
    with tarfile.open(path) as archive:
        nemo = yaml.safe_load(archive.extractfile("./model_config.yaml"))
        weights = archive.extractfile("./model_weights.ckpt").read()
        member = nemo["tokenizer"]["model_path"].removeprefix("nemo:")
        tokenizer = Tokenizer(archive.extractfile(f"./{member}").read())
    config = translate_config(nemo)
    model = build_model(config, len(tokenizer), trust_code=False)
    weights = torch.load(io.BytesIO(weights), weights_only=True)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    model.load_state_dict(translate_weights(weights, nemo["encoder"]["subsampling"], shapes))
    return ModelBundle(model.eval(), tokenizer, config)


def translate_config(nemo):
    encoder = nemo["encoder"]
    config = {
        "features": {"_target_": "asrkit.nn.LogMel", "mels": nemo["preprocessor"]["features"]},
        "encoder": {
            "_target_": "asrkit.nn.ConformerEncoder",
            "dim": encoder["d_model"],
            "layers": encoder["n_layers"],
            "heads": encoder["n_heads"],
            "subsampling": encoder["subsampling_factor"],
            "subsampling_channels": max(encoder["subsampling_conv_channels"], 0) or None,
            "separable_subsampling": encoder["subsampling"] == "dw_striding",
            "kernel": encoder["conv_kernel_size"],
            "scale_input": encoder["xscaling"],
            "bias": encoder.get("use_bias", True),
        },
    }
    if "joint" in nemo:
        predictor = nemo["decoder"]["prednet"]
        config["transducer"] = {
            "predictor": {
                "_target_": "asrkit.nn.LstmPredictor",
                "dim": predictor["pred_hidden"],
                "layers": predictor["pred_rnn_layers"],
            },
            "joint": {
                "_target_": "asrkit.nn.Joint",
                "dim": nemo["joint"]["jointnet"]["joint_hidden"],
                "durations": nemo["decoding"].get("durations") or None,
            },
        }
    if "aux_ctc" in nemo or "joint" not in nemo:
        config["ctc"] = {"_target_": "asrkit.nn.CtcHead"}
    return config


def translate_weights(weights, subsampling, shapes):
    translated = {}
    for name, tensor in weights.items():
        if re.search(r"linear_[kv]|num_batches_tracked", name):
            continue
        if "linear_q" in name:
            tensor = torch.cat([weights[name.replace("_q", f"_{part}")] for part in "qkv"])
        if name.endswith(".fb"):
            tensor = tensor[0].T
        if stage := re.search(r"pre_encode\.conv\.(\d)", name):
            name = name.replace(stage[0], f"subsample.stages.{STAGES[subsampling][stage[1]]}")
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        translated[name] = tensor.reshape(shapes[name])  # convolutions differ in axes of size one
    return translated
