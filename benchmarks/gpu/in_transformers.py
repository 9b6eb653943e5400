"""Transformers' sides: Parakeet with its own losses and its own `generate`."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional
from transformers import (
    GenerationConfig,
    ParakeetCTCConfig,
    ParakeetForCTC,
    ParakeetForRNNT,
    ParakeetRNNTConfig,
)

from asrkit.checkpoint.nemo.weights import stored_weights
from asrkit.checkpoint.transformers.weights import transformers_name
from asrkit.limits import MAX_SYMBOLS_PER_STEP
from asrkit.nn import LogMel
from asrkit.types import Padded
from benchmarks.gpu.sides import System
from benchmarks.gpu.workload import FRAME_SECONDS, SPREAD, Workload
from benchmarks.step import VOCABULARY, head_width

BLANK = VOCABULARY


def parakeet(work: Workload, head: str, attention: str) -> Any:
    sizes = work.encoder
    encoder = {
        "hidden_size": sizes["dim"],
        "num_hidden_layers": sizes["layers"],
        "num_attention_heads": sizes["heads"],
        "intermediate_size": 4 * sizes["dim"],
        "subsampling_conv_channels": sizes["subsampling_channels"],
        "layerdrop": 0.0,
    }
    common = {
        "encoder_config": encoder,
        "vocab_size": BLANK + 1,
        "pad_token_id": BLANK,
        "attn_implementation": attention,
    }
    with work.device:
        if head == "ctc":
            return ParakeetForCTC(ParakeetCTCConfig(**common))
        config = ParakeetRNNTConfig(
            blank_token_id=BLANK,
            decoder_hidden_size=head_width(sizes["dim"]),
            num_decoder_layers=1,
            max_symbols_per_step=MAX_SYMBOLS_PER_STEP,
            **common,
        )
        return ParakeetForRNNT(config)


def features(audio: Padded, frames: int | None = None) -> dict[str, Tensor]:
    """What its feature extractor would give, padded to `frames`."""
    mel = LogMel().to(audio.values.device).eval()(audio)
    if frames:
        mel = mel.with_values(functional.pad(mel.values, (0, 0, 0, frames - mel.values.shape[1])))
    return {"input_features": mel.values, "attention_mask": mel.mask()}


def training(work: Workload, head: str, *, attention: str, compiled: str | None) -> System:
    model = parakeet(work, head, attention).train()
    paths = f"{model.encoder.config._attn_implementation} attention"
    if compiled == "whole":
        model.encoder.compile(dynamic=False, mode="reduce-overhead")
        paths += ", the encoder compiled with CUDA graphs"
    elif compiled:
        for part in (model.encoder.subsampling, *model.encoder.layers):
            part.compile(dynamic=False)
        paths += ", compiled subsampler and blocks"
    # Tensor cores and SDPA want a multiple of 8 encoder frames, each of which is 8 feature frames.
    padded = {
        count: 64 * math.ceil((duration + SPREAD) / FRAME_SECONDS / 8)
        for count, duration in work.batches.values()
    }

    def on(audio: Padded, tokens: Padded) -> Callable[[], Tensor]:
        inputs = features(audio, padded[len(audio)] if compiled else None)
        if head == "transducer":
            inputs["decoder_input_ids"] = functional.pad(tokens.values, (1, 0), value=BLANK)
        return lambda: model(**inputs, labels=tokens.values).loss

    return System(model, on, paths)


def decoding(work: Workload) -> System:
    own = work.emitting_model().state_dict()
    weights = stored_weights(own, {"transducer": {"joint": {"dropout": 0}}}, transformers_name)
    model = parakeet(work, "transducer", "sdpa").eval()
    model.load_state_dict(weights)
    frequencies = model.encoder.encode_positions.inv_freq
    model.bfloat16()
    model.encoder.encode_positions.inv_freq = frequencies  # float32, as loading in bf16 leaves them
    # Without an end token, which is never emitted, a batch's finished utterances go on emitting.
    model.generation_config = GenerationConfig(
        decoder_start_token_id=BLANK, pad_token_id=BLANK, eos_token_id=BLANK + 1
    )

    def on(audio: Padded, _: Padded) -> Callable[[], int]:
        inputs = features(audio)
        inputs["input_features"] = inputs["input_features"].bfloat16()
        limit = MAX_SYMBOLS_PER_STEP * inputs["attention_mask"].shape[1]
        return lambda: int((model.generate(**inputs, max_length=limit).sequences != BLANK).sum())

    return System(model, on, f"{model.encoder.config._attn_implementation} attention")
