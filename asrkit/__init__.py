"""Train, evaluate and run conformer transducer and CTC speech recognisers.

recognizer = asrkit.load("runs/digits")
[result] = recognizer.transcribe(["a.wav"])
print(result.text)
"""

import importlib
from typing import TYPE_CHECKING, Any

from asrkit.errors import UserError

if TYPE_CHECKING:
    from asrkit.inference.recognizer import load

__version__ = "0.1.0"
__all__ = ["UserError", "load"]


def __getattr__(name: str) -> Any:
    # On first use, so that `import asrkit` and `asrkit --help` do not wait for torch.
    if name == "load":
        return importlib.import_module("asrkit.inference.recognizer").load
    if name in ("losses", "nn"):
        return importlib.import_module(f"asrkit.{name}")
    raise AttributeError(f"module 'asrkit' has no attribute {name!r}")
