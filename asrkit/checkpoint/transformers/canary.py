"""Transformers' Canary: Parakeet's encoder, and NeMo's decoder with its channels reordered."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from asrkit.checkpoint.foreign_config import Section
from asrkit.checkpoint.nemo.canary import SHORTEST_AUDIO, special_tokens, take_tied
from asrkit.checkpoint.nemo.weights import translate_weights
from asrkit.checkpoint.transformers.config import BOOKKEEPING, Config, acoustic_part
from asrkit.checkpoint.transformers.weights import transformers_name
from asrkit.errors import UserError
from asrkit.settings import Count
from asrkit.text.prompts.canary import CanaryFormat
from asrkit.text.prompts.format import PromptError
from asrkit.text.tokenizer import Tokenizer

# The format does not store this. It was made for canary-1b-v2, which NeMo gives up to 40 s whole.
LONGEST_UTTERANCE = 40.0
# That model's, for a folder without a card. Transformers caches none, and accepts only these.
LANGUAGES = "bg cs da de el en es et fi fr hr hu it lt lv mt nl pl pt ro ru sk sl sv uk"
ENCODER_DEFAULTS = {"num_hidden_layers": 32, "num_mel_bins": 128, "scale_input": False}
EMBEDDING, OUTPUT = "model.decoder.embed_tokens.weight", "proj_out.weight"
LAYERS = {
    "embedding": "embed_tokens",
    "embedding_norm": "embedding_layernorm",
    "norm": "norm",
    "self_attention.norm": "input_layernorm",
    "self_attention.query_key_value": "self_attn.{q,k,v}_proj",
    "self_attention.output": "self_attn.o_proj",
    "cross_attention.norm": "post_attention_layernorm",
    "cross_attention.query": "encoder_attn.q_proj",
    "cross_attention.key_value": "encoder_attn.{k,v}_proj",
    "cross_attention.output": "encoder_attn.o_proj",
    "feed_forward.norm": "final_layernorm",
    "feed_forward.expand": "mlp.fc1",
    "feed_forward.output": "mlp.fc2",
}
# The tensors that have the residual stream's channels on their first axis, and on their second.
WRITES = re.compile(r"attention\..*(norm|output)\.\w+")
READS = re.compile(r"attention\.(embedding|.*\.(query_key_value|query|expand))\.weight")


def vocabulary_size(model: Section) -> int:
    return model.get("vocab_size", 16384, Count)


def translate(
    model: Section, extractor: Section, tokenizer: Tokenizer, languages: Sequence[str]
) -> Config:
    """asrkit's model config. `languages` are those that the model's card names."""
    config = acoustic_part(model, extractor, ENCODER_DEFAULTS)
    layout = CanaryFormat(tokenizer, "canary2")
    named = set(languages) & set(layout.languages) or LANGUAGES.split()
    trained = [code for code in layout.languages if code in named] or None
    try:
        tokens = special_tokens(tokenizer)
        layout.prompt({"source_lang": (layout.languages or ["en"])[0]})
    except (ValueError, PromptError) as error:
        raise UserError(
            f"its tokenizer is not a Canary's ({str(error).partition(', ')[0]}). Put the model's "
            "own tokenizer.json there."
        ) from error
    if model.get("eos_token_id", 3) != (end := tokens["end_token"]):
        model.refuse("eos_token_id", f"that of {tokenizer.pieces[end]}, {end}")
    stored = Section(model.get("decoder_config") or {}, "decoder_config.")
    config["attention"] = decoder(stored, config["encoder"]["dim"], len(tokenizer)) | tokens
    config["prompt"] = {"format": "canary2", "defaults": {}}
    config["prompt"] |= {"source_langs": trained, "target_langs": trained}
    model.only(tie_word_embeddings=(True,))
    model.finish(*BOOKKEEPING)
    return config


def decoder(stored: Section, dim: int, size: int) -> Config:
    """Transformers has no layer between the encoder's width, `dim`, and another."""
    heads = stored.get("num_attention_heads", 8, Count)
    for key, default, needed, what in (
        ("vocab_size", 16384, size, "the model's vocab_size"),
        ("hidden_size", 1024, dim, "the encoder's hidden_size"),
        ("num_key_value_heads", 8, heads, "num_attention_heads"),
        ("head_dim", 128, dim // heads, "hidden_size over num_attention_heads"),
    ):
        if stored.get(key, default) not in (needed, None):
            stored.refuse(key, f"{what}, {needed}")
    factor, remainder = divmod(stored.get("intermediate_size", 4096, Count), dim)
    if remainder:
        stored.refuse("intermediate_size", f"a multiple of hidden_size, {dim}")
    stored.only(hidden_act=("relu",), attention_bias=(True,))
    config = {
        "_target_": "asrkit.nn.AttentionDecoder",
        "dim": dim,
        "layers": stored.get("num_hidden_layers", 8, Count),
        "heads": heads,
        "feed_forward_factor": factor,
        "attention_dropout": stored.get("attention_dropout", 0.0, float | None) or 0.0,
        "max_length": stored.get("max_position_embeddings", 1024, Count),
        "spare_rows": 0,
        "shortest_audio": SHORTEST_AUDIO,
    }
    stored.finish(*BOOKKEEPING)
    return config


def stored_name(name: str, config: Config) -> str | None:
    """As `transformers_name`."""
    if name == "attention.output_bias":
        return "proj_out.bias"
    if found := re.fullmatch(r"attention\.(?:blocks\.(\d+)\.)?(.+)\.(\w+)", name):
        block = f"layers.{found[1]}." if found[1] else ""
        return f"model.decoder.{block}{LAYERS[found[2]]}.{found[3]}"
    theirs = transformers_name(name, config)
    return theirs and f"model.{theirs}"


def weights_of(stored: dict[str, Tensor], config: Config, size: int) -> dict[str, Tensor]:
    """Move the tensors out of `stored`, under asrkit's names.

    Transformers' positions have all the sines and then all the cosines, where NeMo's and asrkit's
    alternate. Reordering every channel of the decoder's residual stream likewise makes up for it.
    """
    dim = config["attention"]["dim"]
    if OUTPUT in stored:  # `save_pretrained` leaves it out
        take_tied(stored, OUTPUT, EMBEDDING, (size, dim))
    weights = translate_weights(stored, config, size, stored_name)
    order = torch.arange(dim).view(2, -1).T.flatten()
    for name, tensor in weights.items():
        if WRITES.fullmatch(name):
            weights[name] = tensor[order]
        elif READS.fullmatch(name):
            weights[name] = tensor[:, order]
    return weights
