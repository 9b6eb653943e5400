"""Corpora on disk, their audio, and the batches made of them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asrkit.data.cuts import CutDataset
    from asrkit.types import Batch

__all__ = ["Batch", "CutDataset"]
_MODULES = {"Batch": "asrkit.types", "CutDataset": "asrkit.data.cuts"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that reading a manifest does not wait for torch and lhotse.
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
