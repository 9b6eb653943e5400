"""Train, evaluate and run conformer transducer, CTC and attention speech recognisers.

run = asrkit.train(["experiment=digits", "data.train=train", "data.val=dev", "run_dir=digits"])
[result] = asrkit.load(run.best_model).transcribe(["a.wav"])
print(result.text)
"""

import importlib
from typing import TYPE_CHECKING, Any

from asrkit.errors import JobFailed, Preempted, UserError

if TYPE_CHECKING:
    from asrkit.inference.recognizer import load
    from asrkit.training.api import RunResult, build, finetune, train

__version__ = "0.1.0"
__all__ = ["JobFailed", "Preempted", "RunResult", "UserError", "build", "finetune", "load", "train"]


def __getattr__(name: str) -> Any:
    # On first use, so that `import asrkit` and `asrkit --help` do not wait for torch.
    if name == "load":
        return importlib.import_module("asrkit.inference.recognizer").load
    if name in __all__:
        return getattr(importlib.import_module("asrkit.training.api"), name)
    if name in ("data", "losses", "nn"):
        return importlib.import_module(f"asrkit.{name}")
    raise AttributeError(f"module 'asrkit' has no attribute {name!r}")
