"""Transformers' configs as asrkit's. The defaults here are Transformers', for absent keys."""

import math
from typing import Any

from asrkit.checkpoint.foreign_config import Section
from asrkit.limits import MAX_SYMBOLS_PER_STEP
from asrkit.nn.features import Rate
from asrkit.settings import Count

CTC, RNNT, TDT, CANARY = MODEL_TYPES = ("parakeet_ctc", "parakeet_rnnt", "parakeet_tdt", "canary")
# What Transformers may write into any config. `dtype` need not be that of the tensors.
BOOKKEEPING = (
    *("architectures", "model_type", "transformers_version", "_name_or_path", "dtype"),
    *("torch_dtype", "initializer_range", "is_encoder_decoder", "use_cache", "return_dict"),
    *("output_attentions", "output_hidden_states", "chunk_size_feed_forward", "problem_type"),
    *("id2label", "label2id", "pad_token_id", "bos_token_id", "eos_token_id"),
    "decoder_start_token_id",
)
Config = dict[str, Any]


def model_type(model: Section) -> str:
    if (kind := model.get("model_type")) not in MODEL_TYPES:
        model.refuse("model_type", ", ".join(MODEL_TYPES))
    return kind


def acoustic_part(model: Section, extractor: Section, defaults: Config) -> Config:
    """The sections that come before a head. `defaults` are for the encoder's absent keys."""
    stored = Section(model.get("encoder_config") or {}, "encoder_config.")
    stored.values = defaults | stored.values
    config = {"features": features(extractor), "encoder": encoder(stored)}
    # The format stores no masking. These defaults are those of NeMo's FastConformer recipes.
    config["augment"] = {"_target_": "asrkit.nn.SpecAugment"}
    if stored.get("num_mel_bins", 80) != (mels := config["features"]["mels"]):
        stored.refuse("num_mel_bins", f"the feature extractor's feature_size, {mels}")
    stored.finish(*BOOKKEEPING, "layerdrop", "dropout_positions", "max_position_embeddings")
    return config


def translate(model: Section, extractor: Section) -> tuple[Config, int]:
    """A Parakeet's model config, and the size of the vocabulary without blank."""
    kind, config = model_type(model), acoustic_part(model, extractor, {})
    blank = model.get("vocab_size", 1025 if kind == CTC else 8193, Count) - 1
    key, default = ("pad_token_id", 1024) if kind == CTC else ("blank_token_id", 8192)
    if model.get(key, default) != blank:
        model.refuse(key, f"a blank that is the last of vocab_size, {blank}")
    if kind == CTC:
        config["ctc"] = {"_target_": "asrkit.nn.CtcHead"}
        model.finish(*BOOKKEEPING, "ctc_loss_reduction", "ctc_zero_infinity")
    else:
        config["transducer"] = transducer(model, kind)
        model.finish(*BOOKKEEPING)
    return config, blank


def features(extractor: Section) -> Config:
    extractor.one_of("feature_extractor_type", "ParakeetFeatureExtractor")
    rate = extractor.get("sampling_rate", 16000, Rate)
    window = extractor.get("win_length", 400, Count)
    if extractor.get("n_fft", 512) != (fft_size := 2 ** math.ceil(math.log2(window))):
        extractor.refuse("n_fft", f"the power of two that holds the window, {fft_size}")
    extractor.only(padding_side=("right",), padding_value=(0.0,))
    config = {
        "_target_": "asrkit.nn.LogMel",
        "sample_rate": rate,
        "mels": extractor.get("feature_size", 80, Count),
        "window_seconds": window / rate,
        "hop_seconds": extractor.get("hop_length", 160, Count) / rate,
        "preemphasis": extractor.get("preemphasis", 0.97, float | None) or 0.0,
        "normalize": True,
        "reflect": False,
    }
    extractor.finish("processor_class", "return_attention_mask")
    return config


def encoder(stored: Section) -> Config:
    dim = stored.get("hidden_size", 1024, Count)
    heads = stored.get("num_attention_heads", 8, Count)
    factor, remainder = divmod(stored.get("intermediate_size", 4096, Count), dim)
    if remainder:
        stored.refuse("intermediate_size", f"a multiple of hidden_size, {dim}")
    if stored.get("convolution_bias", True) != (bias := stored.get("attention_bias", True, bool)):
        stored.refuse("convolution_bias", f"one that equals attention_bias, {bias}")
    stored.only(
        hidden_act=("silu", "swish"),
        subsampler_hidden_act=("relu",),
        subsampling_conv_kernel_size=(3,),
        subsampling_conv_stride=(2,),
        num_key_value_heads=(heads,),
    )
    stored.get("activation_dropout")  # asrkit has one rate for it and for `dropout`
    return {
        "_target_": "asrkit.nn.ConformerEncoder",
        "dim": dim,
        "layers": stored.get("num_hidden_layers", 24, Count),
        "heads": heads,
        "feed_forward_factor": factor,
        "separable_subsampling": True,
        "subsampling": stored.one_of("subsampling_factor", 8, 2, 4, 16),
        "subsampling_channels": stored.get("subsampling_conv_channels", 256, Count),
        "kernel": stored.get("conv_kernel_size", 9, Count),
        "convolution_norm": "batch",
        "scale_input": stored.get("scale_input", True, bool),
        "bias": bias,
        "dropout": stored.get("dropout", 0.1, float),
        "attention_dropout": stored.get("attention_dropout", 0.1, float),
    }


def transducer(model: Section, kind: str) -> Config:
    dim, durations = model.get("decoder_hidden_size", 640, Count), None
    if kind == TDT:
        durations = model.get("durations", [0, 1, 2, 3, 4], list[int])
        model.get("max_symbols_per_step")  # for a TDT it only bounds the whole search
    else:
        model.one_of("max_symbols_per_step", MAX_SYMBOLS_PER_STEP)
    return {
        "predictor": {
            "_target_": "asrkit.nn.LstmPredictor",
            "dim": dim,
            "layers": model.get("num_decoder_layers", 2, Count),
        },
        "joint": {
            "_target_": "asrkit.nn.Joint",
            "dim": dim,
            "activation": model.one_of("hidden_act", "relu", "tanh", "sigmoid"),
            "dropout": 0.0,
            "durations": durations,
        },
    }
