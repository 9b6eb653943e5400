"""NeMo's config as asrkit's. Each key of a module is translated, known not to matter, or refused.

The defaults here are NeMo's, for keys that a file leaves out.
"""

import math
import re
import reprlib
from typing import Any, Self

from asrkit.checkpoint import foreign_config
from asrkit.nn.conformer import OFFLINE_SHARE, ChunkContexts
from asrkit.nn.features import Rate, Seconds
from asrkit.settings import Count, NonNegative, fits, flatten

CANARY, PROMPTED = "EncDecMultiTaskModel", "WithPrompt"
MODELS = (
    *("EncDecCTCModel", "EncDecCTCModelBPE", "EncDecRNNTModel", "EncDecRNNTBPEModel"),
    *("EncDecHybridRNNTCTCModel", "EncDecHybridRNNTCTCBPEModel", CANARY),
    *(f"EncDecRNNTBPEModel{PROMPTED}", f"EncDecHybridRNNTCTCBPEModel{PROMPTED}"),
)
WITH_RIGHT_CONTEXT = "chunked_limited_with_rc"
FIRST_WITH_SILENT_EDGES = (2, 5)
OWN_SECTION = "asrkit"  # in an export: what NeMo has no key for. It keeps the section on saving.
OWN_LOSS_OPTIONS = {
    "ctc_loss_weight": 0.3,
    "fastemit_lambda": 0,
    "clamp": -1,
    "sigma": 0.02,
    "omega": 0.1,
}
Config = dict[str, Any]


class Section(foreign_config.Section):
    def section(self, key: str, *classes: str) -> Self:
        section = super().section(key)
        if classes:
            section.class_among("_target_", classes)
        return section

    def class_among(self, key: str, classes: tuple[str, ...]) -> None:
        package, _, name = str(self.get(key, kind=str)).rpartition(".")
        if not (f"{package}.".startswith("nemo.collections.asr.") and name in classes):
            self.refuse(key, f"NeMo's {', '.join(classes)}")


def translate(nemo: Section) -> tuple[Config, list[str]]:
    """asrkit's model config, and the training options that it does not carry."""
    nemo.class_among("target", MODELS)
    nemo.one_of("adapters", None, {})
    if nemo.get("interctc"):
        nemo.section("interctc").training_only(loss_weights=[])
    for key, value in flatten({"loss": nemo.get("loss"), "aux_ctc": nemo.get("aux_ctc")}).items():
        if value != OWN_LOSS_OPTIONS.get(key.rpartition(".")[2], value):
            nemo.dropped.append(f"{key}={reprlib.repr(value)}")
    preprocessor = nemo.section("preprocessor", "AudioToMelSpectrogramPreprocessor")
    config = {
        "features": features(preprocessor, str(nemo.get("nemo_version", "", str | float))),
        "encoder": encoder(nemo.section("encoder", "ConformerEncoder")),
    }
    if "chunk_contexts" in config["encoder"]:
        config["encoder"]["offline_share"] = offline_share(nemo)
    if nemo.get("spec_augment"):
        config["augment"] = augment(nemo.section("spec_augment", "SpectrogramAugmentation"))
    if nemo.get("target").endswith(CANARY):  # canary.py adds the decoder, given the tokenizer
        return config, nemo.dropped
    if "RNNT" not in nemo.get("target"):
        config["ctc"] = ctc(nemo)
        return config, nemo.dropped
    config["transducer"] = {"predictor": predictor(nemo), "joint": joint(nemo)}
    if "Hybrid" in nemo.get("target"):
        config["ctc"] = ctc(nemo.section("aux_ctc"))
    return config, nemo.dropped


def features(nemo: Section, version: str) -> Config:
    rate = nemo.get("sample_rate", 16000, Rate)

    def seconds(name: str, default: float) -> float:
        samples = nemo.get(f"n_window_{name}", kind=Count | None)
        given = nemo.get(f"window_{name}", default, Seconds | None)
        return (int(given * rate) if given else samples or 0) / rate

    window, hop = seconds("size", 0.02), seconds("stride", 0.01)
    nemo.one_of("n_fft", None, 2 ** math.ceil(math.log2(max(1, round(window * rate)))))
    nemo.only(
        log=(True,),
        log_zero_guard_type=("add",),
        log_zero_guard_value=(2**-24,),
        mag_power=(2.0,),
        frame_splicing=(1,),
        pad_value=(0,),
        **dict.fromkeys(["exact_pad", "stft_exact_pad", "stft_conv", "use_torchaudio"], (False,)),
    )
    nemo.training_only(nb_augmentation_prob=0.0)
    normalize = nemo.get("normalize", "per_feature")
    if normalize == "all_features" or isinstance(normalize, dict):  # any other word means none
        nemo.refuse("normalize", "per_feature or NA")
    release = tuple(map(int, re.findall(r"\d{1,9}", version)[:2]))
    config = {
        "_target_": "asrkit.nn.LogMel",
        "sample_rate": rate,
        "mels": nemo.get("features", 64),
        "window_seconds": window,
        "hop_seconds": hop,
        "preemphasis": nemo.get("preemph", 0.97) or 0.0,
        "dither": nemo.get("dither", 1e-5),
        "normalize": normalize == "per_feature",
        "reflect": release < FIRST_WITH_SILENT_EDGES,
    }
    # The first four shaped the window and the filters, which are among the weights.
    nemo.finish("window", "lowfreq", "highfreq", "mel_norm", "pad_to", "rng", "nb_max_freq")
    return config


def augment(nemo: Section) -> Config:
    config = {
        "_target_": "asrkit.nn.SpecAugment",
        "frequency_masks": nemo.get("freq_masks", 0),
        "frequency_width": nemo.get("freq_width", 10),
        "time_masks": nemo.get("time_masks", 0),
    }
    if isinstance(width := nemo.get("time_width", 10), float):
        config["time_width"] = width
    elif config["time_masks"]:
        nemo.dropped.append("a spec_augment.time_width in frames")
    nemo.training_only(rect_masks=0, mask_value=0.0)
    nemo.finish(
        "rect_time", "rect_freq", "rng", "use_vectorized_spec_augment", "use_numba_spec_augment"
    )
    return config


def encoder(nemo: Section) -> Config:
    dim, kernel = nemo.get("d_model", kind=Count), nemo.get("conv_kernel_size", 31, Count)
    nemo.only(feat_out=(-1, dim), reduction=(None,))
    # NeMo 3.0 stores this key and never reads it: its convolution is the usual one either way.
    if nemo.one_of("conv_context_style", "regular", "dcc") == "dcc":
        nemo.dropped.append("encoder.conv_context_style=dcc")
    nemo.training_only(stochastic_depth_drop_prob=0.0, dropout_emb=0.0)
    channels = nemo.get("subsampling_conv_channels", -1)
    sides = nemo.get("conv_context_size")
    if sides not in (None, "causal") and not (
        fits(sides, list[int]) and len(sides) == 2 and sum(sides) == kernel - 1
    ):
        nemo.refuse("conv_context_size", "causal, or two sides that add up to the kernel")
    config = {
        "_target_": "asrkit.nn.ConformerEncoder",
        "dim": dim,
        "layers": nemo.get("n_layers", kind=Count),
        "heads": nemo.get("n_heads", 4),
        "feed_forward_factor": nemo.get("ff_expansion_factor", 4),
        "separable_subsampling": nemo.one_of("subsampling", "striding", "dw_striding")
        != "striding",
        "subsampling": nemo.one_of("subsampling_factor", 4, 2, 8, 16),
        "subsampling_channels": None if channels == -1 else channels,
        "causal_subsampling": nemo.get("causal_downsampling", False),
        "kernel": kernel,
        "convolution_lookahead": 0 if sides == "causal" else sides and sides[1],
        "convolution_norm": nemo.one_of("conv_norm_type", "batch_norm", "layer_norm")[:5],
        "scale_input": nemo.get("xscaling", True),
        "bias": nemo.get("use_bias", True),
        "dropout": nemo.get("dropout", 0.1),
        "attention_dropout": nemo.get("dropout_att", 0.0),
        **attention(nemo),
    }
    nemo.training_only(dropout_pre_encoder=config["dropout"])
    nemo.finish(
        *("feat_in", "untie_biases", "pos_emb_max_len", "subsampling_conv_chunking_factor"),
        *("reduction_position", "reduction_factor", "att_chunk_context_size"),
        *("stochastic_depth_mode", "stochastic_depth_start_layer", "sync_max_audio_length"),
        *("use_pytorch_sdpa", "use_pytorch_sdpa_backends"),
    )
    return config


def attention(nemo: Section) -> Config:
    is_local = nemo.one_of("self_attention_model", "rel_pos", "rel_pos_local_attn") != "rel_pos"
    style = nemo.one_of("att_context_style", "regular", "chunked_limited", WITH_RIGHT_CONTEXT)
    nemo.seen |= {"global_tokens", "global_tokens_spacing", "global_attn_separate"}
    if style == WITH_RIGHT_CONTEXT:
        nemo.one_of("self_attention_model", "rel_pos")
        nemo.seen |= {"att_context_size", "att_context_probs"}  # NeMo starts with full attention
        choices = nemo.get("att_chunk_context_size", kind=ChunkContexts | None)
        return {"chunk_contexts": choices} if choices else {}
    contexts = nemo.get("att_context_size", kind=list[int] | list[list[int]] | None) or [-1, -1]
    contexts = [contexts] if isinstance(contexts[0], int) else contexts
    if is_local and (len(contexts) > 1 or len(set(contexts[0])) > 1 or min(contexts[0]) < 1):
        nemo.refuse("att_context_size", "local attention that sees as far each way")
    if len(set(nemo.get("att_context_probs", kind=list[float] | None) or ())) > 1:
        nemo.dropped.append("uneven encoder.att_context_probs")
    global_tokens = nemo.one_of("global_tokens", 0, 1) if is_local else 0
    if global_tokens:
        nemo.one_of("global_attn_separate", False)
    if contexts == [[-1, -1]]:
        return {}
    return {
        "contexts": contexts,
        "chunked": style != "regular" and not is_local,
        "global_tokens": global_tokens,
    }


def offline_share(model: Section) -> float:
    """Unified training weighs an offline and a streaming loss. Here a batch has one of them."""
    nemo = model.section("loss") if model.get("loss") else Section({}, "loss.")
    offline = nemo.get("offline_loss_weight", OFFLINE_SHARE, NonNegative)
    total = offline + nemo.get("streaming_loss_weight", 1 - OFFLINE_SHARE, NonNegative)
    return offline / total if total else OFFLINE_SHARE


def predictor(model: Section) -> Config:
    nemo = model.section("decoder", "RNNTDecoder")
    nemo.only(normalization_mode=(None,), blank_as_pad=(True,))
    nemo.training_only(random_state_sampling=False)
    net = nemo.section("prednet")
    dim = net.get("pred_hidden", kind=Count)
    net.one_of("rnn_hidden_size", -1, dim)
    config = {
        "_target_": "asrkit.nn.LstmPredictor",
        "dim": dim,
        "layers": net.get("pred_rnn_layers", kind=Count),
        "dropout": net.get("dropout", 0.0),
    }
    net.finish("t_max", "forget_gate_bias", "weights_init_scale", "hidden_hidden_bias_scale")
    nemo.finish("vocab_size")
    return config


def joint(model: Section) -> Config:
    nemo = model.section("joint", "RNNTJoint")
    decoding = model.section("decoding") if model.get("decoding") else Section({}, "decoding.")
    decoding.one_of("big_blank_durations", None, [])
    durations = decoding.get("durations", kind=list[int] | None) or []
    if nemo.get("num_extra_outputs", 0) != len(durations):
        nemo.refuse("num_extra_outputs", "one for each of a TDT's decoding.durations")
    nemo.training_only(masking_prob=-1.0)
    net = nemo.section("jointnet")
    config = {
        "_target_": "asrkit.nn.Joint",
        "dim": net.get("joint_hidden", kind=Count),
        "activation": net.one_of("activation", "relu", "tanh", "sigmoid"),
        "dropout": net.get("dropout", 0.0),
        "durations": durations or None,
    }
    net.finish("encoder_hidden", "pred_hidden")
    nemo.finish(
        *("num_classes", "vocabulary", "log_softmax", "preserve_memory"),
        *("fuse_loss_wer", "experimental_fuse_loss_wer", "fused_batch_size"),
    )
    return config


def ctc(owner: Section) -> Config:
    nemo = owner.section("decoder", "ConvASRDecoder")
    nemo.one_of("add_blank", True)
    nemo.finish("feat_in", "num_classes", "vocabulary", "init_mode")
    return {"_target_": "asrkit.nn.CtcHead"}
