"""The decoder and the prompt of NeMo's `EncDecMultiTaskModel`, as asrkit's.

As in `config.py`, each key of a module is translated, known not to matter, or refused.
"""

import logging
import reprlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asrkit.checkpoint.nemo.config import Config, Section
from asrkit.checkpoint.nemo.weights import ELSEWHERE, take
from asrkit.heads.attention import AttentionOptions
from asrkit.nn.decoder import sinusoids
from asrkit.settings import BelowOne, Count, CountOrZero, NonNegative, fits, flatten
from asrkit.text.aggregate import AggregateTokenizer
from asrkit.text.prompts.canary import END, PADDING, CanaryFormat
from asrkit.text.prompts.fields import prompt_fields
from asrkit.text.prompts.format import PromptError
from asrkit.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

EMBEDDING, OUTPUT = f"{ELSEWHERE['attention.embedding']}.weight", "log_softmax.mlp.layer0.weight"
POSITIONS = "transf_decoder._embedding.position_embedding.pos_enc"
LOSS = "nemo.collections.common.losses.smoothed_cross_entropy.SmoothedCrossEntropyLoss"
TIMESTAMPS_WEIGHTS = "timestamps_asr_model_weights.ckpt"  # a member of canary-1b-v2's archive
TIMESTAMPS_MODEL = "a separate CTC model for timestamps"  # its name in `trained_with`
SHORTEST_AUDIO = 1.0  # seconds, to which NeMo's `transcribe` pads a clip
BF16_ROUNDING = 2**-8  # of a sine, in a model that was once cast to bfloat16


def translate(nemo: Section, own: Section, tokenizer: Tokenizer) -> Config:
    """The sections `attention` and `prompt`. `own` is what asrkit's export left in the config."""
    tokens = special_tokens(tokenizer)
    if nemo.get("transf_encoder") is not None:
        nemo.section("transf_encoder").one_of("num_layers", 0)
    note_loss_options(nemo)
    attention = decoder(nemo) | {
        "spare_rows": spare_rows(tokenizer),
        **tokens,
        "shortest_audio": own.get("shortest_audio", SHORTEST_AUDIO, NonNegative),
        "max_beam_delta": beam_delta(nemo),
    }
    return {"attention": attention, "prompt": prompt(nemo, own, tokenizer)}


def special_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """The keys of `attention` that name a token."""
    for token in (END, PADDING):
        if token not in tokenizer.pieces:
            raise ValueError(f"its tokenizer has no {token}")
    pieces = tokenizer.pieces
    return {"end_token": pieces.index(END), "padding_token": pieces.index(PADDING)}


def beam_delta(nemo: Section) -> int | None:
    """NeMo takes a negative one for none."""
    delta = flatten(nemo.values).get("decoding.beam.max_generation_delta")
    return delta if fits(delta, CountOrZero) else None


def spare_rows(tokenizer: Tokenizer) -> int:
    """NeMo rounds the number of classes up to a multiple of 8."""
    return -len(tokenizer) % 8


def decoder(model: Section) -> Config:
    owner = model.section("transf_decoder", "get_nemo_transformer")
    owner.only(model_name=(None,), pretrained=(False, None), pre_ln_final_layer_norm=(True,))
    if owner.get("encoder", True):
        owner.refuse("encoder", "a decoder, for which it is false")
    nemo = owner.section("config_dict")
    owner.finish()
    dim = nemo.get("hidden_size", kind=Count)
    factor, remainder = divmod(nemo.get("inner_size", kind=Count), dim)
    if remainder:
        nemo.refuse("inner_size", "a multiple of hidden_size")
    if nemo.get("pre_ln") is not True:
        nemo.refuse("pre_ln", "True")
    if nemo.get("num_token_types") != 0:
        nemo.refuse("num_token_types", "0")
    nemo.only(hidden_act=("relu",), learn_positional_encodings=(False,))
    config = {
        "_target_": "asrkit.nn.AttentionDecoder",
        "dim": dim,
        "layers": nemo.get("num_layers", kind=Count),
        "heads": nemo.get("num_attention_heads", kind=Count),
        "feed_forward_factor": factor,
        "dropout": nemo.get("ffn_dropout", 0.0),
        "attention_dropout": nemo.get("attn_score_dropout", 0.0),
        "max_length": nemo.get("max_sequence_length", 512, Count),
    }
    nemo.training_only(embedding_dropout=config["dropout"], attn_layer_dropout=config["dropout"])
    # NeMo sets the first from the tokenizer, and reads neither of the others for a decoder here.
    nemo.finish("vocab_size", "pre_ln_final_layer_norm", "mask_future")
    head = model.section("head", "TokenClassifier")
    head.only(num_layers=(1,), log_softmax=(True,), hidden_size=(dim,))
    head.training_only(dropout=0.0)
    head.finish("num_classes", "activation", "use_transformer_init")  # one layer has no activation
    return config


def note_loss_options(nemo: Section) -> None:
    """Add to `dropped` those that differ from what fine-tuning takes unless it is told."""
    usual = AttentionOptions()
    loss = Section(nemo.get("loss") or {}, "loss.", nemo.dropped)
    smoothing = loss.get("label_smoothing", 0.0, BelowOne | None) or 0.0
    if smoothing != usual.label_smoothing:
        nemo.dropped.append(f"loss.label_smoothing={smoothing}")
    if (is_masked := bool(nemo.get("use_loss_mask_for_prompt"))) != usual.mask_prompt:
        nemo.dropped.append(f"loss.mask_prompt={str(is_masked).lower()}")
    loss.training_only(_target_=LOSS, predict_last_k=0, per_token_reduction=True)


def prompt(nemo: Section, own: Section, tokenizer: Tokenizer) -> Config:
    if (name := nemo.get("prompt_format")) not in ("canary", "canary2"):
        nemo.refuse("prompt_format", "canary or canary2")
    layout, languages = CanaryFormat(tokenizer, name), None
    if isinstance(tokenizer, AggregateTokenizer):
        # The special tokens name many more languages than the model can write.
        codes = (x for part in tokenizer.languages for x in (part, part.partition("-")[0]))
        languages = [x for x in dict.fromkeys(codes) if f"<|{x}|>" in tokenizer.special_ids]
        if not languages:
            nemo.section("tokenizer").refuse("langs", "languages that have a prompt token")
    return {
        "format": name,
        "source_langs": own.get("source_langs", languages, list[str] | None),
        "target_langs": own.get("target_langs", languages, list[str] | None),
        "defaults": defaults(nemo, layout),
        "takes_context": own.get("takes_context", True, bool),
    }


def defaults(model: Section, layout: CanaryFormat) -> dict[str, str]:
    """The slots of the user's turn. The other roles serve only NeMo's dialogues."""
    turns = model.get("prompt_defaults", kind=list[dict[str, Any]] | None) or []
    if not all(isinstance(turn, dict) for turn in turns):
        model.refuse("prompt_defaults", "a list of roles, each with its slots")
    slots = next((turn.get("slots") for turn in turns if turn.get("role") == "user"), None)
    nemo = Section(slots or {}, "prompt_defaults.slots.")
    found = prompt_fields({name: nemo.get(name, kind=str | int | None) for name in layout.slots})
    nemo.finish("taskname")
    found.pop("task", None)  # the two languages imply it
    try:
        layout.special_tokens(layout.completed(found))
    except PromptError as error:
        raise ValueError(f"in prompt_defaults, {str(error).partition('. ')[0]}") from error
    return found


def implied_tensors(embedding: Tensor, max_length: int) -> dict[str, Tensor]:
    """What NeMo stores, and asrkit shares or computes."""
    return {OUTPUT: embedding, POSITIONS: sinusoids(torch.arange(max_length), embedding.shape[1])}


def take_implied_tensors(weights: dict[str, Tensor], attention: Config, tokens: int) -> None:
    """Take them out of `weights`, having checked that they hold nothing of their own."""
    dim, length = attention["dim"], attention["max_length"]
    take_tied(weights, OUTPUT, EMBEDDING, (tokens + attention["spare_rows"], dim))
    positions = take(weights, POSITIONS, (length, dim))
    expected = implied_tensors(weights[EMBEDDING], length)[POSITIONS]
    if not torch.allclose(positions.float(), expected, rtol=0, atol=BF16_ROUNDING * dim**-0.5):
        raise ValueError(f"tensor {POSITIONS} is not the usual table of sinusoids")


def take_tied(
    weights: dict[str, Tensor], output: str, embedding: str, shape: tuple[int, int]
) -> None:
    """Take the output layer's weight out of `weights`, having checked that it is the embedding."""
    kept = weights[embedding] = take(weights, embedding, shape)
    copy = take(weights, output, shape)
    if not torch.allclose(copy.float(), kept.float(), rtol=0, atol=0, equal_nan=True):
        raise ValueError(f"tensor {output} differs from the token embedding, to which it is tied")


def warn_of_length_penalty(nemo: Section, path: Path) -> None:
    """NeMo never reads `len_pen`, which its example config has."""
    if penalty := flatten(nemo.values).get("decoding.beam.length_penalty"):
        log.warning(
            f"{path}: decoding.beam.length_penalty is {reprlib.repr(penalty)}, which asrkit does "
            "not take over, so the text of a beam search may differ from NeMo's."
        )
