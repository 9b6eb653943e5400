"""The folder of each job of a `--multirun` sweep, which it finds again when it is resumed."""

import copy
import hashlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, cast

from hydra.core.override_parser.types import Sweep
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from asrkit.config.composition import parse
from asrkit.config.interpolation import literal
from asrkit.config.overrides import PATH_KEYS, keep_literal_paths, override_key
from asrkit.config.resume import may_change
from asrkit.errors import UserError

LONGEST_FOLDER_NAME = 200  # bytes; filesystems allow 255
SWEEP_FOLDER = "${asrkit.sweep_folder:}"  # Hydra resolves it before any job has started


def sweep_folder(escaped: bool = False, *, _root_: DictConfig) -> str:
    keep_literal_paths(config := copy.deepcopy(_root_), ["run_dir"])
    return literal(config.run_dir) if escaped else config.run_dir


OmegaConf.register_new_resolver("asrkit.sweep_folder", sweep_folder, replace=True)


def submitit_folder(given: Mapping[str, Any]) -> list[str]:
    """Hydra resolves a launcher's keys twice, so a `${` in run_dir must be escaped for those."""
    key, launcher = "hydra.launcher.submitit_folder", str(given.get("hydra/launcher"))
    if "${" in str(given.get("run_dir")) and launcher.startswith("submitit") and key not in given:
        return [f"{key}=${{asrkit.sweep_folder:true}}/.submitit/%j"]
    return []


def unnamed_keys(overrides: list[str]) -> set[str]:
    """Paths and the keys that a resume may change stay out of a job's name, unless swept."""
    given = parse(overrides)
    if isinstance(given.get("run_dir"), Sweep):
        raise UserError("run_dir cannot be swept: each job gets a folder inside it. Give one.")
    fixed = {key for key, value in given.items() if not isinstance(value, Sweep)}
    return {key for key in fixed if key in PATH_KEYS or may_change(key)}


def as_written(overrides: ListConfig) -> list[str]:
    """Hydra keeps a job's overrides in its config, where reading one would resolve it."""
    return cast(list[str], OmegaConf.to_container(overrides))


def interpolated(overrides: ListConfig) -> list[str]:
    """Each override resolved, but for a path whose `${x}` is part of its name."""
    words = as_written(overrides)
    for number in range(len(words)):
        with suppress(InterpolationResolutionError):
            words[number] = overrides[number]
    return words


def job_folder(overrides: Iterable[str], unnamed: Collection[str]) -> str:
    """One path component that tells the job with these `overrides` from every other."""
    named = [word.lstrip("+") for word in overrides if override_key(word) not in unnamed]
    exact = ",".join(sorted(named)) or "default"
    name = exact.replace("/", "_").replace("'", "")
    if name == exact and len(name.encode()) <= LONGEST_FOLDER_NAME:
        return name
    shortened = name.encode()[:LONGEST_FOLDER_NAME].decode(errors="ignore")
    return f"{shortened}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"
