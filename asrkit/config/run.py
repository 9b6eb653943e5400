"""The config of a training run, from the command line's overrides or from Python's."""

import copy
import inspect
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import ConfigAttributeError, ConfigKeyError

from asrkit.checkpoint.hub import is_repository_id
from asrkit.config.composition import (
    GROUPS,
    clear_config_errors,
    compose_with_hydra_node,
    explain_unknown_key,
    parse,
    resolve,
)
from asrkit.config.features import drop_audio_keys, is_precomputed, keep_only_choice
from asrkit.config.interpolation import check_growth
from asrkit.config.overrides import (
    MODEL_KEY,
    PATH_KEYS,
    fix_overrides,
    is_argument_of_target,
    keep_literal_paths,
    refuse_credentials,
    to_config_value,
)
from asrkit.config.rules import drop_absent_heads, refuse_keys_without_effect, replaced_lengths
from asrkit.config.sources import CONFIGS
from asrkit.errors import UserError
from asrkit.files import expand_home
from asrkit.settings import TARGET, check_path, flatten, import_target
from asrkit.urls import is_url


class Composed(NamedTuple):
    """A config that Hydra has composed, and that is not resolved yet."""

    config: DictConfig
    given: set[str]  # the keys that the user wrote
    choices: dict[str, Any]  # by group
    own: frozenset[str] = frozenset()  # the keys and groups that the user's config files set


Command = Literal["train", "finetune"]
Overrides = Sequence[str] | Mapping[str, Any] | DictConfig | Composed

PLACEHOLDERS = {"data.train": "DATA", "data.val": "DATA", "run_dir": "DIR", MODEL_KEY: "MODEL"}
# A mapping that has all of these is a whole config, such as a run's config.yaml.
SECTIONS = {"seed", "data", "tokenizer", "checkpoint", "trainer", "model", "loss", "schedule"}


def run_config(
    command: Command,
    overrides: Overrides,
    *,
    model: str | os.PathLike[str] | None = None,
    optional: Collection[str] = (),
) -> dict[str, Any]:
    """Compose and resolve a run's config. Its paths are absolute.

    Args:
        command: Whose defaults to start from.
        overrides: KEY=VALUE strings; a mapping of the same keys and groups, dotted or nested; or
            a whole config, to which no defaults are added.
        model: The model to fine-tune.
        optional: Required keys that become None if they are missing.
    """
    with clear_config_errors(command):
        config, given, choices, own = compose_run(command, overrides)
        with read_write(config), open_dict(config):
            config.pop("hydra", None)
            if model is not None:
                if "finetune" not in config:
                    raise UserError("This config is for `train`. Start from `finetune`'s instead.")
                check_path("model", model)
                config.finetune.model = to_config_value(model, MODEL_KEY)
            keep_literal_paths(config, {*given, MODEL_KEY})
            check_growth(OmegaConf.to_container(config))  # `missing_keys` resolves too
            for key in OmegaConf.missing_keys(config) & set(optional):
                OmegaConf.update(config, key, None)
        if missing := sorted(OmegaConf.missing_keys(config)):
            needed = " ".join(f"{key}={PLACEHOLDERS.get(key, 'VALUE')}" for key in missing)
            needed = needed.replace(f"{MODEL_KEY}=", "")
            raise UserError(f"The command needs {needed}. See `asrkit {command} --help`.")
        plain = resolve(config)
        if choices.get("experiment"):
            drop_absent_heads(plain, choices.get("heads"), given)
        if "finetune" in plain and choices.get("features"):
            keep_only_choice(plain, given | own)
        elif choices and "finetune" not in plain and is_precomputed(plain):
            drop_audio_keys(plain, given | own)
    for name in ("optim", "schedule"):
        if isinstance(plain.get(name), dict) and {TARGET, "name"} <= plain[name].keys():
            drop_inherited_keys(plain[name], name, given)
    for key, value in flatten(plain).items():
        refuse_credentials(key, value)
    make_paths_absolute(plain)
    if isinstance(run_dir := plain.get("run_dir"), str) and Path(run_dir).is_file():
        raise UserError(f"{run_dir}: this is a file, not a folder. Give this run another run_dir.")
    return plain


def compose_run(command: str, overrides: Overrides) -> Composed:
    if isinstance(overrides, Composed):
        return copy.deepcopy(overrides)
    if isinstance(overrides, DictConfig):
        if overrides.keys() >= SECTIONS:
            return Composed(copy.deepcopy(overrides), set(), {})
        overrides = resolve(overrides)
    values: dict[str, Any] = {}
    if isinstance(overrides, Mapping):
        if overrides.keys() >= SECTIONS:
            keep_literal_paths(config := DictConfig(to_config_value(overrides)), PATH_KEYS)
            return Composed(config, set(), {})
        # Only groups go through Hydra's grammar, so that the other values keep their types.
        values = flatten(overrides)
        groups = {key: to_config_value(values.pop(key), key) for key in [*values] if key in GROUPS}
        overrides = [f"{key}={'null' if x is None else x}" for key, x in groups.items()]
    if not isinstance(overrides, list | tuple) or not all(isinstance(x, str) for x in overrides):
        raise UserError(
            f"The overrides cannot be {overrides!r}. Give a list such as ['experiment=an4', "
            "'seed=1'], or a dict such as {'experiment': 'an4', 'seed': 1}."
        )
    arguments = fix_overrides(overrides)
    given = parse(arguments) | {key.lstrip("+"): value for key, value in values.items()}
    refuse_keys_without_effect(given, command)
    config = compose_with_hydra_node(command, [*replaced_lengths(given), *arguments])
    for written, value in values.items():
        key = written.lstrip("+")
        may_add = key != written or is_argument_of_target(key, given)
        try:
            OmegaConf.update(config, key, to_config_value(value, key), force_add=may_add)
        except (ConfigAttributeError, ConfigKeyError) as error:
            raise explain_unknown_key(key, command) from error
    return Composed(config, set(given), dict(config.hydra.runtime.choices))


def drop_inherited_keys(section: dict[str, Any], name: str, given: set[str]) -> None:
    """Drop the keys that came from asrkit's own files and that the `_target_` does not take."""
    del section["name"]
    parameters = dict(inspect.signature(import_target(section[TARGET], name)).parameters)
    if "eps" in parameters and isinstance(parameters["eps"].default, tuple):  # as Adafactor's
        del parameters["eps"]
    ours: list[Any] = [OmegaConf.load(path) for path in CONFIGS.glob(f"{name}/*.yaml")]
    for path in CONFIGS.glob("experiment/*.yaml"):
        ours.append(OmegaConf.select(OmegaConf.load(path), name, default={}))
    for key in section.keys() - {"lr", *parameters}:
        # A value that none of our files holds comes from a file of the user's.
        is_ours = any(key in file and file[key] == section[key] for file in ours)
        if is_ours and f"{name}.{key}" not in given:
            del section[key]


def make_paths_absolute(config: dict[str, Any]) -> None:
    """The same run can then be recognised from another working directory."""

    def absolute(value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [absolute(item, key) for item in value]
        if not isinstance(value, str | Path) or not value or is_url(str(value)):
            return value
        if key == MODEL_KEY and isinstance(value, str) and is_repository_id(value):
            return value
        return os.path.abspath(expand_home(value))  # noqa: PTH100 (keeps symlinks)

    for key in PATH_KEYS:
        *groups, name = key.split(".")
        section: Any = config
        for group in groups:
            section = section.get(group) if isinstance(section, dict) else None
        if isinstance(section, dict) and name in section:
            section[name] = absolute(section[name], key)
