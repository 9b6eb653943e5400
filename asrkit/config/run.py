"""The config of a training run, from the command line's overrides or from Python's."""

import copy
import inspect
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import ConfigAttributeError, ConfigKeyError

from asrkit.checkpoint.hub import is_repository_id
from asrkit.config.composition import (
    CONFIGS,
    GROUPS,
    clear_config_errors,
    compose_with_hydra_node,
    defaults,
    explain_unknown_key,
    parse,
    resolve,
)
from asrkit.config.overrides import (
    MODEL_KEY,
    OPEN_SECTIONS,
    PATH_KEYS,
    fix_override,
    join_expanded,
    override_key,
    to_config_value,
)
from asrkit.errors import UserError
from asrkit.settings import TARGET, flatten, import_target

Overrides = Sequence[str] | Mapping[str, Any] | DictConfig

PLACEHOLDERS = {"data.train": "DATA", "data.val": "DATA", "run_dir": "DIR", MODEL_KEY: "MODEL"}
LENGTHS = {"trainer.max_steps": "trainer.max_epochs", "trainer.max_epochs": "trainer.max_steps"}
# Keys that have no effect beside another key with this value, where ... is any but null.
NO_EFFECT_BESIDE = {
    "tokenizer.kind": {"tokenizer.path": ...},
    "tokenizer.pieces": {"tokenizer.path": ...},
    "tokenizer.size": {"tokenizer.path": ..., "tokenizer.kind": "char"},
    "optim.name": {"optim._target_": ...},
    "schedule.name": {"schedule._target_": ...},
}
# Keys and sections that, in fine-tuning, have an effect with only one `vocabulary`.
NEEDS_VOCABULARY = {
    "finetune.max_unknown_share": "keep",
    "finetune.new_pieces": "extend",
    "tokenizer": "replace",
}


def run_config(
    command: Literal["train", "finetune"],
    overrides: Overrides,
    *,
    model: str | os.PathLike[str] | None = None,
    optional: Collection[str] = (),
) -> dict[str, Any]:
    """Compose and resolve a run's config. Its paths are absolute.

    Args:
        command: Whose defaults to start from.
        overrides: KEY=VALUE strings; a dict of the same dotted keys and groups; or a whole
            composed config, to which no defaults are added.
        model: The model to fine-tune.
        optional: Required keys that become None if they are missing.
    """
    with clear_config_errors(command):
        if isinstance(overrides, DictConfig):
            config = copy.deepcopy(overrides)
            given, choices = overrides_of_running_app()
        else:
            config, given, choices = compose_run(command, overrides)
        with read_write(config), open_dict(config):
            config.pop("hydra", None)
            if (command == "finetune" or model is not None) and "finetune" not in config:
                raise UserError("This config is for `train`. Start from the defaults `finetune`.")
            if model is not None:
                config.finetune.model = to_config_value(model, MODEL_KEY)
            for key in OmegaConf.missing_keys(config) & set(optional):
                OmegaConf.update(config, key, None)
        refuse_missing_keys(config, command)
        plain = resolve(config)
        if choices.get("experiment"):
            drop_keys_of_absent_heads(plain, choices.get("heads"), given)
        for name in OPEN_SECTIONS:
            if isinstance(plain.get(name), dict):
                settle_open_section(plain[name], name, given, command)
    make_paths_absolute(plain)
    if isinstance(run_dir := plain.get("run_dir"), str) and Path(run_dir).is_file():
        raise UserError(f"{run_dir}: this is a file, not a folder. Give this run another run_dir.")
    return plain


def compose_run(
    command: str, overrides: Sequence[str] | Mapping[str, Any]
) -> tuple[DictConfig, set[str], dict[str, Any]]:
    """The config, the keys that the user gave, and the choice made in each group."""
    values: dict[str, Any] = {}
    if isinstance(overrides, Mapping):
        # Only groups go through Hydra's grammar, so that other values keep their types.
        values = flatten(overrides)
        groups = {key: values.pop(key) for key in list(values) if key in GROUPS}
        overrides = [f"{key}={'null' if x is None else x}" for key, x in groups.items()]
    if not isinstance(overrides, list | tuple) or not all(isinstance(x, str) for x in overrides):
        raise UserError(
            f"The overrides cannot be {overrides!r}. Give a list such as ['experiment=an4', "
            "'seed=1'], or a dict such as {'experiment': 'an4', 'seed': 1}."
        )
    arguments = [fix_override(override) for override in join_expanded(list(overrides))]
    given = parse(arguments) | {key.lstrip("+"): value for key, value in values.items()}
    refuse_keys_without_effect(given, default_vocabulary="keep" if command == "finetune" else None)
    config = compose_with_hydra_node(command, [*replaced_lengths(given), *arguments])
    for written, value in values.items():
        key = written.lstrip("+")
        may_add = key != written or key.partition(".")[0] in OPEN_SECTIONS
        try:
            OmegaConf.update(config, key, to_config_value(value, key), force_add=may_add)
        except (ConfigAttributeError, ConfigKeyError) as error:
            raise UserError(explain_unknown_key(key, command)) from error
    return config, set(given), dict(config.hydra.runtime.choices)


def overrides_of_running_app() -> tuple[set[str], dict[str, Any]]:
    """The given keys and the choices of the Hydra app that is running, if it uses our configs."""
    if HydraConfig.initialized():
        app = HydraConfig.get()
        sources = {source.path for source in app.runtime.config_sources}
        if sources & {str(CONFIGS), "asrkit.configs", "asrkit/configs"}:
            return {override_key(x) or "" for x in app.overrides.task}, dict(app.runtime.choices)
    return set(), {}


def replaced_lengths(given: Mapping[str, Any]) -> list[str]:
    """A given length replaces the config's other one, since both would end at the earlier."""
    return [
        f"{other}=null"
        for key, other in LENGTHS.items()
        if given.get(key) is not None and other not in given
    ]


def refuse_keys_without_effect(given: Mapping[str, Any], default_vocabulary: str | None) -> None:
    """Only the overrides show these, since a composed config has a value for every key."""
    vocabulary = given.get("vocabulary", default_vocabulary)
    for key in given:
        for other, value in NO_EFFECT_BESIDE.get(key, {}).items():
            if given.get(other) and value in (..., given[other]):
                cause = other if value is ... else f"{other}={value}"
                raise UserError(f"{key} has no effect beside {cause}. Leave one out.")
        needed = NEEDS_VOCABULARY.get(key) or NEEDS_VOCABULARY.get(key.partition(".")[0])
        if needed and default_vocabulary and isinstance(vocabulary, str) and vocabulary != needed:
            raise UserError(f"{key} has no effect without vocabulary={needed}. Leave it out.")
        if key in GROUPS and key != "heads" and is_in_absent_head(key, given.get("heads")):
            raise UserError(f"{key} has no effect beside heads={given['heads']}. Leave it out.")


def is_in_absent_head(group: str, heads: Any) -> bool:
    """Whether the group's files fill a section that this choice of `heads` sets to null."""
    header = min((CONFIGS / group).glob("*.yaml")).read_text(encoding="utf-8").partition("\n")[0]
    return any(header.startswith(f"# @package model.{head}") for head in absent_heads(heads))


def absent_heads(heads: Any) -> list[str]:
    if heads not in GROUPS["heads"]:  # the user's own file, or a sweep
        return []
    return [name for name, x in defaults("train", f"heads={heads}")["model"].items() if x is None]


def refuse_missing_keys(config: DictConfig, command: str) -> None:
    if missing := sorted(OmegaConf.missing_keys(config)):
        needed = " ".join(f"{key}={PLACEHOLDERS.get(key, 'VALUE')}" for key in missing)
        needed = needed.replace(f"{MODEL_KEY}=", "")
        raise UserError(f"The command needs {needed}. See `asrkit {command} --help`.")


def drop_keys_of_absent_heads(config: dict[str, Any], heads: str | None, given: set[str]) -> None:
    """A recipe is applied after `heads` and tunes every head. What the user has given stays."""
    model, loss = config["model"], config["loss"]
    for head in absent_heads(heads):
        is_given = any(key.startswith(f"model.{head}") for key in given)
        if is_given or any(key.endswith(TARGET) for key in flatten(model.get(head) or {})):
            continue
        model[head] = None
        for key in defaults("train")["loss"].keys() - defaults("train", f"heads={heads}")["loss"]:
            if f"loss.{key}" not in given:
                loss.pop(key, None)


def settle_open_section(section: dict[str, Any], name: str, given: set[str], command: str) -> None:
    """Any key may be given in these sections, since a `_target_` has keys of its own."""
    added = [key for key in section if f"{name}.{key}" in given]
    if TARGET in section:
        if "name" in section and name != "logger":
            drop_inherited_keys(section, name, added)
    elif name == "logger":
        if added and len(added) == len(section):
            choices = "|".join(GROUPS.get(name, ()))
            raise UserError(f"logger.{added[0]} has no effect without logger={choices}.")
    elif section.get("name") in GROUPS[name]:
        known = OmegaConf.load(CONFIGS / name / f"{section['name']}.yaml")
        if unknown := [key for key in added if key not in known]:
            raise UserError(explain_unknown_key(f"{name}.{unknown[0]}", command))


def drop_inherited_keys(section: dict[str, Any], name: str, given: list[str]) -> None:
    """Drop the keys that came from asrkit's own files and that the `_target_` does not name."""
    del section["name"]
    parameters = inspect.signature(import_target(section[TARGET], name)).parameters
    ours: list[Any] = [OmegaConf.load(path) for path in CONFIGS.glob(f"{name}/*.yaml")]
    inheritable = {key for choice in ours for key in choice} - {"lr", *parameters, *given}
    recipes = [*CONFIGS.glob("*.yaml"), *CONFIGS.glob("experiment/*.yaml")]
    ours += [OmegaConf.select(OmegaConf.load(path), name, default={}) for path in recipes]
    for key in inheritable & section.keys():
        # A value that none of our files holds comes from the user's own.
        if any(key in choice and choice[key] == section[key] for choice in ours):
            del section[key]


def make_paths_absolute(config: dict[str, Any]) -> None:
    """The same run can then be recognised from another working directory."""

    def absolute(value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [absolute(item, key) for item in value]
        if not isinstance(value, str | Path) or not value:
            return value
        if key == MODEL_KEY and isinstance(value, str) and is_repository_id(value):
            return value
        return os.path.abspath(os.path.expanduser(value))  # noqa: PTH100, PTH111 (keeps symlinks)

    for key in PATH_KEYS:
        *groups, name = key.split(".")
        section: Any = config
        for group in groups:
            section = section.get(group) if isinstance(section, dict) else None
        if isinstance(section, dict) and name in section:
            section[name] = absolute(section[name], key)
