"""asrkit's config as NeMo's: the reverse of `config.py`."""

import math
from dataclasses import asdict
from typing import Any

from asrkit.checkpoint.build import with_defaults
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.checkpoint.nemo import conditioning, export_canary
from asrkit.checkpoint.nemo.config import (
    CANARY,
    OWN_LOSS_OPTIONS,
    OWN_SECTION,
    WITH_RIGHT_CONTEXT,
    Config,
)
from asrkit.checkpoint.nemo.tokenizer import NemoTokenizer, tokenizer_config
from asrkit.limits import MAX_SYMBOLS_PER_STEP
from asrkit.nn import LogMel
from asrkit.settings import TARGET

MODULES = "nemo.collections.asr.modules"
MODELS: dict[tuple[str, ...], str] = {
    ("transducer", "ctc"): "hybrid_rnnt_ctc_bpe_models.EncDecHybridRNNTCTCBPEModel",
    ("transducer",): "rnnt_bpe_models.EncDecRNNTBPEModel",
    ("attention",): f"aed_multitask_models.{CANARY}",
    ("ctc",): "ctc_bpe_models.EncDecCTCModelBPE",
}
# A file's version is all that tells whether its model was trained on mirrored edges.
VERSION, LAST_WITH_MIRRORED_EDGES = "3.0.0", "2.4.1"


def nemo_config(bundle: ModelBundle) -> Config:
    """The content of model_config.yaml. Lists are copied, or YAML would write aliases."""
    model, own, pieces = bundle.model, with_defaults(bundle.config), bundle.tokenizer.pieces
    tokenizer = bundle.tokenizer
    assert isinstance(tokenizer, NemoTokenizer)
    is_canary = "attention" in model.heads
    config = {
        "target": f"nemo.collections.asr.models.{MODELS[tuple(model.heads)]}",
        "nemo_version": LAST_WITH_MIRRORED_EDGES if model.features.reflect else VERSION,
        OWN_SECTION: {
            "attaches_punctuation": tokenizer.attaches_punctuation,
            "base": bundle.base and asdict(bundle.base),
            **(export_canary.own_keys(bundle) if is_canary else {}),
        },
        "sample_rate": model.sample_rate,
        "tokenizer": tokenizer_config(tokenizer, is_canary=is_canary),
        "preprocessor": preprocessor(model.features),
        "encoder": encoder(own["encoder"], model.features.output_dim),
        **training(bundle, own),
    }
    if is_canary:
        return config | export_canary.nemo_config(bundle)
    ctc = {
        "decoder": {
            TARGET: f"{MODULES}.ConvASRDecoder",
            "feat_in": model.width,
            "num_classes": len(pieces),
            "vocabulary": [*pieces],
        },
        "decoding": {"strategy": "greedy_batch"},
    }
    if model.transducer is None:
        return config | ctc
    config |= transducer(own["transducer"], model.width, pieces)
    if model.ctc is not None:
        config["aux_ctc"] = {"ctc_loss_weight": OWN_LOSS_OPTIONS["ctc_loss_weight"], **ctc}
    if (share := own["encoder"].get("offline_share")) is not None:
        config["loss"] |= {"offline_loss_weight": share, "streaming_loss_weight": 1 - share}
    if model.conditioning is not None:
        conditioning.add_to_config(config, own)
    return config


def preprocessor(features: LogMel) -> Config:
    def seconds(samples: int) -> float:
        """NeMo multiplies by the rate and rounds down."""
        exact = samples / features.sample_rate
        return exact if int(exact * features.sample_rate) == samples else math.nextafter(exact, 1e9)

    return {
        TARGET: f"{MODULES}.AudioToMelSpectrogramPreprocessor",
        "sample_rate": features.sample_rate,
        "features": features.output_dim,
        "window": "hann",
        "window_size": seconds(len(features.window)),
        "window_stride": seconds(features.hop),
        "n_fft": features.fft_size,
        "preemph": features.preemphasis,
        "dither": features.dither,
        "normalize": "per_feature" if features.normalize else "NA",
        "pad_to": 0,
    }


def encoder(own: Config, mels: int) -> Config:
    lookahead = own["convolution_lookahead"]
    sides = None if lookahead is None else [own["kernel"] - 1 - lookahead, lookahead]
    return {
        TARGET: f"{MODULES}.ConformerEncoder",
        "feat_in": mels,
        "d_model": own["dim"],
        "n_layers": own["layers"],
        "n_heads": own["heads"],
        "ff_expansion_factor": own["feed_forward_factor"],
        "subsampling": "dw_striding" if own["separable_subsampling"] else "striding",
        "subsampling_factor": own["subsampling"],
        "subsampling_conv_channels": own["subsampling_channels"] or -1,
        "causal_downsampling": own["causal_subsampling"],
        "conv_kernel_size": own["kernel"],
        "conv_context_size": "causal" if lookahead == 0 else sides,
        "conv_norm_type": f"{own['convolution_norm']}_norm",
        "xscaling": own["scale_input"],
        "use_bias": own["bias"],
        "dropout": own["dropout"],
        "dropout_pre_encoder": own["dropout"],
        "dropout_emb": 0.0,
        "dropout_att": own["attention_dropout"],
        "stochastic_depth_drop_prob": own["stochastic_depth"],
        **attention(own),
    }


def attention(own: Config) -> Config:
    if choices := own.get("chunk_contexts"):
        return {
            "att_context_style": WITH_RIGHT_CONTEXT,
            "att_chunk_context_size": [[*sizes] for sizes in choices],
        }
    contexts = own["contexts"] or [[-1, -1]]
    chunked = own["chunked"] and any(right >= 0 for _, right in contexts)
    if chunked:  # a frame sees whole chunks, and NeMo wants the context to say so
        contexts = [
            [left - left % (right + 1) if min(left, right) >= 0 else left, right]
            for left, right in contexts
        ]
    return {
        "self_attention_model": "rel_pos_local_attn" if own["global_tokens"] else "rel_pos",
        "att_context_size": contexts if len(contexts) > 1 else contexts[0],
        "att_context_style": "chunked_limited" if chunked else "regular",
        "global_tokens": own["global_tokens"],
    }


def transducer(own: Config, width: int, pieces: list[str]) -> Config:
    predictor, joint = own["predictor"], own["joint"]
    durations = joint["durations"] or []
    config: dict[str, Any] = {
        "compute_eval_loss": False,
        "model_defaults": {
            "enc_hidden": width,
            "pred_hidden": predictor["dim"],
            "joint_hidden": joint["dim"],
        },
        "decoder": {
            TARGET: f"{MODULES}.RNNTDecoder",
            "blank_as_pad": True,
            "vocab_size": len(pieces),
            "prednet": {
                "pred_hidden": predictor["dim"],
                "pred_rnn_layers": predictor["layers"],
                "dropout": predictor["dropout"],
            },
        },
        "joint": {
            TARGET: f"{MODULES}.RNNTJoint",
            "num_classes": len(pieces),
            "num_extra_outputs": len(durations),
            "fuse_loss_wer": True,
            "fused_batch_size": 4,
            "jointnet": {
                "encoder_hidden": width,
                "pred_hidden": predictor["dim"],
                "joint_hidden": joint["dim"],
                "activation": joint["activation"],
                "dropout": joint["dropout"],
            },
            "vocabulary": [*pieces],
        },
        "decoding": {"strategy": "greedy_batch", "greedy": {"max_symbols": MAX_SYMBOLS_PER_STEP}},
        "loss": {"loss_name": "default"},
    }
    if durations:
        options = {key: OWN_LOSS_OPTIONS[key] for key in ("sigma", "omega")}
        defaults = config["model_defaults"]
        defaults["tdt_durations"], defaults["num_tdt_durations"] = [*durations], len(durations)
        config["decoding"] |= {"model_type": "tdt", "durations": [*durations]}
        config["loss"] = {"loss_name": "tdt", "tdt_kwargs": {"durations": [*durations], **options}}
    return config


def training(bundle: ModelBundle, own: Config) -> Config:
    """What fine-tuning in NeMo starts from. Its `transcribe` reads `validation_ds` too."""
    data = {"manifest_filepath": None, "sample_rate": bundle.model.sample_rate, "batch_size": 16}
    if "attention" in bundle.model.heads:  # NeMo's Canary reads its data only through lhotse
        data |= {"use_lhotse": True, "text_field": "text", "lang_field": "target_lang"}
    config = {
        "train_ds": data | {"shuffle": True, "max_duration": bundle.longest_training_utterance},
        "validation_ds": data | {"shuffle": False},
    }
    masks = own.get("augment") or {}
    if masks.get(TARGET) == "asrkit.nn.SpecAugment":
        config["spec_augment"] = {
            TARGET: f"{MODULES}.SpectrogramAugmentation",
            "freq_masks": masks["frequency_masks"],
            "freq_width": masks["frequency_width"],
            "time_masks": masks["time_masks"],
            "time_width": float(masks["time_width"]),  # an integer would count frames
        }
    return config
