"""Write a model's ONNX files, each compared with torch before the folder appears."""

import json
import logging
import shutil
from pathlib import Path

import torch

from asrkit.checkpoint.card import CARD, model_card
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.export import ONNX_ASR, SHERPA_ONNX
from asrkit.export.graphs import CTC_OUTPUTS, Decoder, DecoderJoint, Encoder, Joiner
from asrkit.export.onnx import BLANK
from asrkit.export.tracing import Exported
from asrkit.files import atomic_folder
from asrkit.limits import MAX_SYMBOLS_PER_STEP

log = logging.getLogger(__name__)

ENCODERS = {ONNX_ASR: "encoder-model", SHERPA_ONNX: "encoder"}
TOKENS = {ONNX_ASR: "vocab.txt", SHERPA_ONNX: "tokens.txt"}


@torch.no_grad()
def export(bundle: ModelBundle, path: Path, runtimes: list[str], *, int8: bool = False) -> None:
    """Write the folder `path`, for a model in which `Onnx.obstacles` finds none."""
    model, pieces = bundle.model.eval(), [*bundle.tokenizer.pieces, BLANK]
    suffix = ".int8.onnx" if int8 else ".onnx"
    for_sherpa: dict[str, object] = {
        "subsampling_factor": model.encoder.subsampling,
        "normalize_type": "per_feature" if model.features.normalize is True else "",
        "feat_dim": model.features.output_dim,
    }
    with atomic_folder(path) as folder:
        log.info("Exporting the encoder, which takes a few seconds for each of its blocks")
        encoder = Exported(Encoder(model), int8)
        if model.ctc is not None:
            about = for_sherpa | {"model_type": "EncDecCTCModelBPE"}
            about |= {"vocab_size": len(pieces), "subsampling_factor": 1}
            encoder.write(folder / f"model{suffix}", CTC_OUTPUTS, about)
        if (transducer := model.transducer) is not None:
            decoder = Decoder(transducer)
            about = for_sherpa | {
                "model_type": "EncDecRNNTBPEModel",
                "vocab_size": len(pieces) - 1,
                "pred_rnn_layers": decoder.layers,
                "pred_hidden": decoder.width,
                "url": "tdt" if transducer.joint.durations else "",  # sherpa-onnx's sign of one
            }
            first, *others = (folder / f"{ENCODERS[runtime]}{suffix}" for runtime in runtimes)
            encoder.write(first, ["outputs", "encoded_lengths"], about)
            for other in others:
                shutil.copyfile(first, other)  # a large model's two share one file of weights
            log.info("Exporting the predictor and the joint")
            if ONNX_ASR in runtimes:
                both = Exported(DecoderJoint(transducer), int8)
                both.write(folder / f"decoder_joint-model{suffix}")
            if SHERPA_ONNX in runtimes:
                Exported(decoder, int8).write(folder / f"decoder{suffix}")
                Exported(Joiner(transducer), int8).write(folder / f"joiner{suffix}")
        lines = "".join(f"{piece} {number}\n" for number, piece in enumerate(pieces))
        for runtime in runtimes:
            (folder / TOKENS[runtime]).write_bytes(lines.encode())
        if ONNX_ASR in runtimes:
            (folder / "config.json").write_text(json.dumps(onnx_asr_config(bundle), indent=2))
        card = model_card(bundle, runtimes[0], usage(bundle, runtimes[0], suffix))
        (folder / CARD).write_bytes(card.encode())


def usage(bundle: ModelBundle, runtime: str, suffix: str) -> str:
    if runtime == ONNX_ASR:
        kind = onnx_asr_config(bundle)["model_type"]
        quantization = ', quantization="int8"' if "int8" in suffix else ""
        load = f'onnx_asr.load_model("{kind}", "."{quantization})'
        return f'import onnx_asr\n\nmodel = {load}\nprint(model.recognize("call.wav"))'
    common = f'"tokens.txt", feature_dim={bundle.model.features.output_dim}'
    if bundle.model.transducer is None:
        load = f'from_nemo_ctc("model{suffix}", {common})'
    else:
        parts = ", ".join(f'"{part}{suffix}"' for part in ("encoder", "decoder", "joiner"))
        load = f'from_transducer(\n    {parts}, {common}, model_type="nemo_transducer"\n)'
    return f"import sherpa_onnx\n\nmodel = sherpa_onnx.OfflineRecognizer.{load}"


def onnx_asr_config(bundle: ModelBundle) -> dict[str, object]:
    transducer = bundle.model.transducer
    kind = "ctc" if transducer is None else "tdt" if transducer.joint.durations else "rnnt"
    return {
        "model_type": f"nemo-conformer-{kind}",
        "max_tokens_per_step": MAX_SYMBOLS_PER_STEP,
        "features_size": bundle.model.features.output_dim,
        "subsampling_factor": bundle.model.encoder.subsampling,
    }
