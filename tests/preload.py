"""What the forkserver of `tests.processes` imports once, so that no test's process has to."""

import gc
import importlib
import pkgutil

import lhotse  # noqa: F401
import pytest  # noqa: F401

import asrkit.cli.commands.train  # noqa: F401
import tests.helpers  # noqa: F401

for name in ("distributed", "inference", "evaluation", "training"):
    package = importlib.import_module(f"asrkit.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
gc.freeze()  # or a process's first full collection would visit, and so copy, all of that
