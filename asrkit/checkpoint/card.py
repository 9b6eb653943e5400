"""What a model card, the README.md of a model, says of its licence and its base model."""

import re
from pathlib import Path

import yaml

from asrkit.checkpoint.model_file import BaseModel
from asrkit.checkpoint.nemo.archive import LOADER

CARD = "README.md"
_METADATA = re.compile(r"\A\s*---\s*\n(.*?)\n---", re.DOTALL)


def card_field(card: Path, key: str) -> str | None:
    """None where the card does not say. A card is never a reason to refuse a model."""
    try:
        found = _METADATA.match(card.read_text("utf-8-sig", "replace"))
        metadata = found and yaml.load(found[1], LOADER)
    except (OSError, ValueError, yaml.YAMLError):
        return None
    value = metadata.get(key) if isinstance(metadata, dict) else None
    if isinstance(value, list) and len(value) == 1:
        [value] = value
    return value if isinstance(value, str) else None


def base_in_folder(folder: Path) -> BaseModel:
    name = card_field(folder / CARD, "base_model") or folder.resolve().name
    return BaseModel(name, card_field(folder / CARD, "license"))
