"""An attention head and its prompt as NeMo's `EncDecMultiTaskModel`: the reverse of `canary.py`."""

import logging

from torch import Tensor
from torch.nn import functional

from asrkit.checkpoint.build import with_defaults
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.checkpoint.nemo import canary
from asrkit.checkpoint.nemo.config import Config
from asrkit.checkpoint.nemo.weights import ELSEWHERE, NEVER
from asrkit.settings import TARGET
from asrkit.text.aggregate import SPECIAL, AggregateTokenizer
from asrkit.text.prompts.canary import END, PADDING, CanaryFormat
from asrkit.text.prompts.fields import LANGUAGES

log = logging.getLogger(__name__)

BIAS = ELSEWHERE["attention.output_bias"]
START = "<|startoftranscript|>"


def obstacles(bundle: ModelBundle) -> list[str]:
    if not isinstance(layout := bundle.prompter().format, CanaryFormat):
        return ["its attention head takes no canary or canary2 prompt, and NeMo's always does"]
    tokenizer, own = bundle.tokenizer, with_defaults(bundle.config)["attention"]
    special = tokenizer.pieces
    if isinstance(tokenizer, AggregateTokenizer):
        special = tokenizer.parts[SPECIAL].pieces if SPECIAL in tokenizer.parts else []
    if lacking := [token for token in (START, END, PADDING) if token not in special]:
        return [f"its special tokens lack {lacking[0]}"]
    found = [
        f"attention.{key} is not the id of {token}"
        for key, token in (("end_token", END), ("padding_token", PADDING))
        if own[key] != tokenizer.pieces.index(token)
    ]
    if any("${" in value or value == "???" for value in layout.defaults.values()):
        found.append("a config cannot hold its default prompt")
    return found


def default_slots(bundle: ModelBundle) -> dict[str, str]:
    """The default prompt in NeMo's form, in which a slot other than the context is a token.

    The languages stay bare: given only tokens, NeMo cannot choose an aggregate tokenizer's part.
    """
    layout = bundle.prompter().format
    assert isinstance(layout, CanaryFormat)
    slots = layout.completed({})
    tokens = layout.special_tokens(slots) | {name: slots[name] for name in LANGUAGES}
    return {name: tokens.get(name) or slots.get(name, "") for name in layout.slots}


def own_keys(bundle: ModelBundle) -> Config:
    """What NeMo has no key for, and `canary.translate` reads back."""
    own = with_defaults(bundle.config)
    languages = {key: own["prompt"].get(key) for key in ("source_langs", "target_langs")}
    copies = {key: None if x is None else [*x] for key, x in languages.items()}
    copies["takes_context"] = own["prompt"].get("takes_context", True)
    return copies | {"shortest_audio": own["attention"]["shortest_audio"]}


def nemo_config(bundle: ModelBundle) -> Config:
    own, width = with_defaults(bundle.config)["attention"], bundle.model.width
    dim, classes = own["dim"], len(bundle.tokenizer) + canary.spare_rows(bundle.tokenizer)
    delta = own["max_beam_delta"]
    return {
        "prompt_format": bundle.config["prompt"]["format"],
        "prompt_defaults": [{"role": "user", "slots": default_slots(bundle)}],
        "model_defaults": {"asr_enc_hidden": width, "lm_enc_hidden": dim, "lm_dec_hidden": dim},
        "transf_decoder": {
            TARGET: "nemo.collections.asr.modules.transformer.get_nemo_transformer",
            "model_name": None,
            "pretrained": False,
            "encoder": None,
            "pre_ln_final_layer_norm": True,
            "config_dict": {
                "max_sequence_length": own["max_length"],
                "num_token_types": 0,
                "learn_positional_encodings": False,
                "hidden_size": dim,
                "inner_size": dim * own["feed_forward_factor"],
                "num_layers": own["layers"],
                "num_attention_heads": own["heads"],
                "embedding_dropout": own["dropout"],
                "ffn_dropout": own["dropout"],
                "attn_layer_dropout": own["dropout"],
                "attn_score_dropout": own["attention_dropout"],
                "hidden_act": "relu",
                "pre_ln": True,
            },
        },
        "head": {
            TARGET: "nemo.collections.asr.parts.submodules.token_classifier.TokenClassifier",
            "num_layers": 1,
            "log_softmax": True,
            "hidden_size": dim,
            "num_classes": classes,
        },
        # A beam of 1 would be NeMo's usual choice, but that cannot give an empty text.
        "decoding": {
            "strategy": "greedy",
            "greedy": {"max_generation_delta": -1, "temperature": None, "n_samples": 1},
            "beam": {"beam_size": 1, "max_generation_delta": -1 if delta is None else delta},
        },
        "loss": {TARGET: canary.LOSS, "label_smoothing": 0.0, "pad_id": own["padding_token"]},
    }


def in_nemos_shape(weights: dict[str, Tensor], bundle: ModelBundle) -> dict[str, Tensor]:
    """`weights` with as many spare rows as NeMo builds, and the tensors that it stores twice."""
    tokenizer, length = bundle.tokenizer, with_defaults(bundle.config)["attention"]["max_length"]
    more = len(tokenizer) + canary.spare_rows(tokenizer) - len(weights[BIAS])
    # Negative padding cuts. A spare row is never a target, so no text depends on it.
    embedding = functional.pad(weights[canary.EMBEDDING], (0, 0, 0, more))
    bias = functional.pad(weights[BIAS], (0, more), value=NEVER)
    resized = {canary.EMBEDDING: embedding, BIAS: bias}
    return weights | resized | canary.implied_tensors(embedding, length)


def transcribe_arguments(bundle: ModelBundle) -> str:
    """For files, NeMo's `transcribe` ignores `prompt_defaults` and asks for English."""
    slots = default_slots(bundle)
    words = {name: slots[name] for name in LANGUAGES}
    words["pnc"] = "yes" if slots["pnc"] == "<|pnc|>" else "no"
    if "task" in slots:
        words["taskname"] = "asr" if slots["task"] == "<|transcribe|>" else "ast"
    return "".join(f", {name}={word!r}" for name, word in words.items())


def warn_of_differences(bundle: ModelBundle, *, attaches_punctuation: bool) -> None:
    if canary.TIMESTAMPS_MODEL in bundle.trained_with:
        log.warning(
            f"The source has {canary.TIMESTAMPS_MODEL}, which is left out. NeMo needs it for word "
            "times and to cut long audio, so keep the source for those."
        )
    if with_defaults(bundle.config)["attention"]["shortest_audio"] != canary.SHORTEST_AUDIO:
        log.warning(
            f"NeMo pads a clip of under {canary.SHORTEST_AUDIO:g} s with silence, which asrkit "
            "does not for this model, so the text of such clips may differ."
        )
    if attaches_punctuation:
        log.warning(
            "This model may write a space before punctuation, which asrkit drops and NeMo's "
            "Canary class keeps, so its text may differ there."
        )
