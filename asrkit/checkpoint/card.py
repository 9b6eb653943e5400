"""Model cards: read a model's licence, languages and base model, and credit them in an export."""

import re
from pathlib import Path
from typing import Any

import yaml

from asrkit import __version__
from asrkit.checkpoint.hub import TESTED_MODELS
from asrkit.checkpoint.model_file import BaseModel, ModelBundle
from asrkit.heads import heads_of
from asrkit.plain_yaml import FAST_LOADER, LARGEST_FILE, load_yaml

CARD, TASK = "README.md", "automatic-speech-recognition"
_METADATA = re.compile(r"\A\s*---[^\S\n]*\n(.*?)\n---", re.DOTALL)
_IN_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+$")


def card_values(card: Path, key: str) -> list[Any]:
    """What the card's metadata has under a key. A bad card is never a reason to refuse a model."""
    try:
        with card.open(encoding="utf-8-sig", errors="replace") as file:
            found = _METADATA.match(file.read(LARGEST_FILE))
        metadata = found and load_yaml(found[1], FAST_LOADER)
    except (OSError, yaml.YAMLError):
        return []
    value = metadata.get(key) if isinstance(metadata, dict) else None
    return value if isinstance(value, list) else [value]


def card_field(card: Path, key: str) -> str | None:
    values = card_values(card, key)
    return values[0] if len(values) == 1 and isinstance(values[0], str) else None


def card_languages(card: Path) -> list[str]:
    codes = ("no" if x is False else x for x in card_values(card, "language"))  # Norwegian, in YAML
    return [code for code in codes if isinstance(code, str)]


def base_in_folder(folder: Path) -> BaseModel | None:
    """The published model in a Transformers folder. None if asrkit trained it from scratch."""
    card, folder = folder / CARD, folder.resolve()
    if cached := _IN_HUB_CACHE.search(folder.as_posix()):
        name: str | None = "/".join(cached.groups())
    else:
        is_export = card_field(card, "tags") == "asrkit"
        name = card_field(card, "base_model") or (None if is_export else folder.name)
    return BaseModel(name, card_field(card, "license") or TESTED_MODELS.get(name)) if name else None


def model_card(bundle: ModelBundle, library: str, usage: str) -> str:
    """An export's README.md, with Hugging Face's metadata. `usage` is Python that runs it."""
    metadata = {"library_name": library, "pipeline_tag": TASK, "tags": ["asrkit"]}
    model, base = bundle.model, bundle.base
    title = " and ".join(head.title for head in heads_of(model).values())
    size = sum(parameter.numel() for parameter in model.parameters())
    paragraphs = [
        f"# {title[0].upper()}{title[1:]} speech recogniser",
        f"It has {size / 1e6:.1f} M parameters and {len(bundle.tokenizer):,} tokens, and takes one "
        f"channel of audio at {model.sample_rate} Hz. asrkit {__version__} exported it.",
    ]
    if prompt := bundle.config.get("prompt"):
        paragraphs.append(about_the_prompt(prompt))
    if base is not None:
        metadata |= {"base_model": base.name} | ({"license": base.license} if base.license else {})
        change = "fine-tuned" if bundle.step else "derived"
        paragraphs.append(f"It was {change} from {as_code(base.name)}.")
        if base.license is None:
            paragraphs.append("That model's licence was not recorded. Look it up before sharing.")
        elif base.license == "other":  # Hugging Face's word for any that it does not list
            paragraphs.append("That model has a licence of its own. Read its card before sharing.")
        else:
            paragraphs.append(f"That model's licence is {as_code(base.license)}.")
    paragraphs.append(f"In this folder:\n\n```python\n{usage.strip()}\n```")
    return f"---\n{yaml.safe_dump(metadata)}---\n\n" + "\n\n".join(paragraphs) + "\n"


def about_the_prompt(prompt: dict[str, Any]) -> str:
    """Languages are named only where the model records them."""
    sentences = [f"It takes a prompt in the {as_code(prompt['format'])} format."]
    for key, kind in (("source_langs", "Source"), ("target_langs", "Target")):
        if prompt.get(key):
            sentences.append(f"{kind} languages: {', '.join(map(as_code, prompt[key]))}.")
    return " ".join(sentences)


def as_code(text: str) -> str:
    """Quote `text`, so that nothing in it is read as Markdown or HTML."""
    return "`" + " ".join(text.replace("`", "'").split()) + "`"
