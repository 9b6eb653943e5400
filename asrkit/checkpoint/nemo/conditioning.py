"""NeMo's language-prompted transducers, such as Nemotron 3.5: their prompt, read and written."""

import re

from asrkit.checkpoint.nemo.config import OWN_SECTION, PROMPTED, Config, Section
from asrkit.checkpoint.nemo.tokenizer import NemoTokenizer
from asrkit.settings import TARGET, Count, Fraction, construct
from asrkit.text.aggregate import AggregateTokenizer
from asrkit.text.prompts.language import AUTO, Defaults, LanguageFormat, Languages, asked_language
from asrkit.text.sentencepiece import SentencePieceTokenizer

LANGUAGE_TAG = re.compile("<[a-z]{2,3}-[A-Z]{2}>")  # such a model writes one after each sentence


def translate(nemo: Section, own: Section) -> Config:
    """The sections `conditioning` and `prompt`, or none if the model has no prompt."""
    if not nemo.get("target").endswith(PROMPTED):
        return {}
    defaults = nemo.section("model_defaults")
    if not defaults.get("initialize_prompt_feature", False, bool):
        return {}
    size = defaults.get("num_prompts", 128, Count)
    languages = defaults.get("prompt_dictionary", kind=Languages)
    if not languages or max(languages.values()) >= size:
        defaults.refuse("prompt_dictionary", f"languages with indices below num_prompts, {size}")
    data = nemo.section("train_ds") if nemo.get("train_ds") else Section({}, "train_ds.")
    shares = {"langID": 0.0, "auto": 1.0}  # NeMo takes any other mode for `unified`
    mode = data.get("default_prompt_mode", kind=str | None)
    share = shares.get(mode, data.get("unified_auto_ratio", 0.5, Fraction))
    return {
        "conditioning": {
            TARGET: "asrkit.nn.LanguageConditioning",
            "auto_share": share if AUTO in languages else 0.0,
        },
        "prompt": {
            "format": "language",
            "size": size,
            "languages": languages,
            "defaults": own.get("prompt_defaults", {}, Defaults),
        },
    }


def with_language_tags(tokenizer: NemoTokenizer, *, written: bool) -> NemoTokenizer:
    """A copy whose language tags are text, or are control symbols, which decode to nothing."""
    if isinstance(tokenizer, AggregateTokenizer):
        parts = tokenizer.parts.items()
        return AggregateTokenizer({name: retyped(part, written) for name, part in parts})
    return retyped(tokenizer, written)


def retyped(tokenizer: SentencePieceTokenizer, written: bool) -> SentencePieceTokenizer:
    proto = tokenizer.proto()
    for piece in proto.pieces:
        if LANGUAGE_TAG.fullmatch(piece.piece):
            piece.type = piece.USER_DEFINED if written else piece.CONTROL
    return SentencePieceTokenizer(proto.SerializeToString())


def add_to_config(config: Config, own: Config) -> None:
    """Make the config of an exported transducer that of NeMo's class with a prompt."""
    prompt, auto_share = own["prompt"], own["conditioning"]["auto_share"]
    config[OWN_SECTION]["prompt_defaults"] = dict(prompt.get("defaults", {}))
    module, _, name = config["target"].rpartition(".")
    config["target"] = f"{module}_prompt.{name}{PROMPTED}"
    config["decoding"]["strip_lang_tags"] = True
    for section in ("model_defaults", "train_ds", "validation_ds"):
        config[section] |= {
            "initialize_prompt_feature": True,
            "num_prompts": prompt["size"],
            "prompt_dictionary": dict(prompt["languages"]),
        }
    data = {"use_lhotse": True, "lang_field": "target_lang"}  # only lhotse's loader has prompts
    config["train_ds"] |= data | {"unified_auto_ratio": auto_share}
    config["validation_ds"] |= data | {"default_prompt_mode": "langID"}


def transcribe_arguments(prompt: Config) -> str:
    """NeMo's `transcribe` knows no default language but `auto`, and only exact names."""
    layout = construct(LanguageFormat, prompt, "model.prompt", tokenizer=None)
    name = layout.find(asked_language(layout.defaults) or AUTO) or next(iter(layout.languages))
    return f", target_lang={name!r}"
