"""What a model card, the README.md of a model, says of its licence and its base model."""

import re
from pathlib import Path

import yaml

from asrkit.checkpoint.hub import TRIED_MODELS
from asrkit.checkpoint.model_file import BaseModel
from asrkit.checkpoint.nemo.archive import LOADER

CARD = "README.md"
_METADATA = re.compile(r"\A\s*---\s*\n(.*?)\n---", re.DOTALL)
_IN_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+$")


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


def base_in_folder(folder: Path) -> BaseModel | None:
    """None for asrkit's export of a model that was trained from scratch."""
    card, folder = folder / CARD, folder.resolve()
    if cached := _IN_HUB_CACHE.search(folder.as_posix()):
        name: str | None = "/".join(cached.groups())
    else:
        is_export = card_field(card, "tags") == "asrkit"
        name = card_field(card, "base_model") or (None if is_export else folder.name)
    return BaseModel(name, card_field(card, "license") or TRIED_MODELS.get(name)) if name else None
