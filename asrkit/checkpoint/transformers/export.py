"""The `ExportFormat` of a folder that Transformers loads as a Parakeet model with its processor."""

import json
import logging
from pathlib import Path
from typing import Any

from asrkit.checkpoint.build import with_defaults
from asrkit.checkpoint.card import CARD, model_card
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.checkpoint.nemo.weights import stored_weights
from asrkit.checkpoint.obstacles import (
    has_usual_filters,
    odd_durations,
    prompt_obstacles,
    tokenizer_kind_obstacles,
    uncommon_classes,
)
from asrkit.checkpoint.tensor_file import write_tensors
from asrkit.checkpoint.transformers import folder as names
from asrkit.checkpoint.transformers.config import CTC, RNNT, TDT, Config
from asrkit.checkpoint.transformers.export_tokenizer import tokenizer_json, tokenizer_obstacles
from asrkit.checkpoint.transformers.weights import transformers_name
from asrkit.files import atomic_folder
from asrkit.limits import MAX_SYMBOLS_PER_STEP
from asrkit.nn import LogMel
from asrkit.nn.lora import merged_weights
from asrkit.settings import flatten
from asrkit.text.tokenizer import as_sentencepiece

log = logging.getLogger(__name__)

reader = "Transformers"
head_sets: list[tuple[str, ...]] = [("transducer",), ("ctc",)]
ARCHITECTURES = {CTC: "ParakeetForCTC", RNNT: "ParakeetForRNNT", TDT: "ParakeetForTDT"}
# A processor that is not told the kind of model takes one with <blank> for a transducer.
BLANKS = {CTC: "<blk>", RNNT: "<blank>", TDT: "<blank>"}
PROCESSOR_RATE = 16000
USAGE = """
from transformers import pipeline

print(pipeline("automatic-speech-recognition", model=".")("call.wav")["text"])
"""


def obstacles(bundle: ModelBundle) -> list[str]:
    found, keys = uncommon_classes(bundle.config), flatten(with_defaults(bundle.config))
    allowed: dict[str, tuple[Any, ...]] = {
        "features.normalize": (True,),
        "features.reflect": (False,),
        "encoder.separable_subsampling": (True,),
        "encoder.causal_subsampling": (False,),
        "encoder.contexts": (None, [], [[-1, -1]]),
        "encoder.global_tokens": (0,),
        "encoder.convolution_norm": ("batch",),
        "encoder.convolution_lookahead": (None, keys.get("encoder.kernel", 0) // 2),
    }
    found += [
        f"{key} is {as_typed(keys[key])}, not {as_typed(values[0])}"
        for key, values in allowed.items()
        if keys.get(key, values[0]) not in values
    ]
    features, factor = bundle.model.features, keys.get("encoder.subsampling", 1)
    if type(features) is LogMel and not has_usual_filters(features):
        found.append("its window or its mel filters are not the usual ones")
    if features.output_dim % factor:
        found.append(f"features.mels is not a multiple of encoder.subsampling, {factor}")
    predictor, joint = (keys.get(f"transducer.{part}.dim") for part in ("predictor", "joint"))
    if predictor != joint:
        found.append(f"transducer.joint.dim is {joint}, not the predictor's width, {predictor}")
    found += tokenizer_kind_obstacles(bundle) or tokenizer_obstacles(
        as_sentencepiece(bundle.tokenizer), BLANKS[model_type(bundle)]
    )
    return found + odd_durations(bundle.model) + prompt_obstacles(bundle)


def as_typed(value: object) -> str:
    """`value` as a user would type it in an override."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def model_type(bundle: ModelBundle) -> str:
    transducer = bundle.model.transducer
    return CTC if transducer is None else TDT if transducer.joint.durations else RNNT


def save(bundle: ModelBundle, path: Path) -> None:
    kind, tokenizer, rate = model_type(bundle), bundle.tokenizer, bundle.model.sample_rate
    own, extractor = with_defaults(bundle.config), feature_extractor(bundle.model.features)
    processor = {"processor_class": "ParakeetProcessor"}
    files = {
        names.CONFIG: model_config(own, kind, len(tokenizer)),
        names.PROCESSOR: {
            **processor,
            "feature_extractor": extractor,
            "blank_token": BLANKS[kind],
            "decoder_type": kind.removeprefix("parakeet_"),
        },
        names.PREPROCESSOR: extractor | processor,  # where Transformers 4 looks
        names.TOKENIZER: tokenizer_json(as_sentencepiece(tokenizer), BLANKS[kind]),
        "tokenizer_config.json": {
            **processor,
            "tokenizer_class": "ParakeetTokenizer",
            "unk_token": tokenizer.pieces[tokenizer.unknown_id],
            "pad_token": BLANKS[kind],
            "clean_up_tokenization_spaces": False,
        },
    }
    if bundle.model.transducer is not None:
        durations = len(bundle.model.transducer.joint.durations)
        files["generation_config.json"] = generation_config(len(tokenizer), durations)
    weights = stored_weights(merged_weights(bundle.model), own, transformers_name)
    with atomic_folder(path) as folder:
        for name, content in files.items():
            (folder / name).write_bytes(json.dumps(content, indent=2, ensure_ascii=False).encode())
        (folder / CARD).write_bytes(model_card(bundle, "transformers", USAGE).encode())
        with (folder / names.WEIGHTS).open("wb") as file:
            write_tensors(file, weights, {"format": "pt"})
    if rate != PROCESSOR_RATE:
        log.warning(
            f"ParakeetProcessor assumes {PROCESSOR_RATE} Hz. Use the pipeline, or call the "
            f"processor with audio_kwargs={{'sampling_rate': {rate}}}."
        )


def feature_extractor(features: LogMel) -> Config:
    return {
        "feature_extractor_type": "ParakeetFeatureExtractor",
        "sampling_rate": features.sample_rate,
        "feature_size": features.output_dim,
        "win_length": len(features.window),
        "hop_length": features.hop,
        "n_fft": features.fft_size,
        "preemphasis": features.preemphasis,
        "padding_side": "right",
        "padding_value": 0.0,
        "return_attention_mask": True,
    }


def model_config(own: Config, kind: str, blank: int) -> Config:
    encoder = own["encoder"]
    config = {
        "architectures": [ARCHITECTURES[kind]],
        "model_type": kind,
        "dtype": "float32",
        "vocab_size": blank + 1,
        "pad_token_id": blank,
        "encoder_config": {
            "model_type": "parakeet_encoder",
            "num_mel_bins": own["features"]["mels"],
            "hidden_size": encoder["dim"],
            "num_hidden_layers": encoder["layers"],
            "num_attention_heads": encoder["heads"],
            "intermediate_size": encoder["dim"] * encoder["feed_forward_factor"],
            "conv_kernel_size": encoder["kernel"],
            "subsampling_factor": encoder["subsampling"],
            "subsampling_conv_channels": encoder["subsampling_channels"] or encoder["dim"],
            "scale_input": encoder["scale_input"],
            "attention_bias": encoder["bias"],
            "convolution_bias": encoder["bias"],
            "dropout": encoder["dropout"],
            "activation_dropout": encoder["dropout"],
            "attention_dropout": encoder["attention_dropout"],
            "layerdrop": encoder["stochastic_depth"] / 2,  # the mean over the blocks
        },
    }
    if kind != CTC:
        predictor, joint = own["transducer"]["predictor"], own["transducer"]["joint"]
        config |= {
            "blank_token_id": blank,
            "decoder_hidden_size": predictor["dim"],
            "num_decoder_layers": predictor["layers"],
            "hidden_act": joint["activation"],
            "max_symbols_per_step": MAX_SYMBOLS_PER_STEP,
        }
        if kind == TDT:
            config["durations"] = joint["durations"]
    return config


def generation_config(blank: int, durations: int) -> Config:
    config: Config = {
        "decoder_start_token_id": blank,
        "pad_token_id": blank,
        # Never emitted. Without an end token, a batch's finished utterances go on emitting.
        "eos_token_id": blank + 1,
    }
    if durations:  # their logits follow blank's
        config["suppress_tokens"] = [*range(blank + 1, blank + 1 + durations)]
    return config
