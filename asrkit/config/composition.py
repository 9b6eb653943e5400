"""Where the configs are, and Hydra's errors as messages that a user can act on."""

import re
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from statistics import mode
from typing import Any, cast

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.defaults_list import _create_defaults_tree_impl
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from asrkit.config.interpolation import check_growth
from asrkit.config.overrides import fix_override, is_override, keep_literal_paths, override_key
from asrkit.config.sources import CONFIGS, checked_files
from asrkit.errors import UserError, did_you_mean, first_line
from asrkit.settings import flatten, unknown_key

GROUPS = {
    folder.name: sorted(path.stem for path in folder.glob("*.yaml"))
    for folder in sorted(CONFIGS.iterdir())
    if folder.is_dir()
}
# The groups that add keys to a section of another name.
GROUPS_OF_SECTION = {"model": ["encoder", "predictor", "features"], "loss": ["heads"]}
ARCHITECTURE = {"model", "size", "encoder", "predictor", "heads", "experiment"}
HYDRA_LOCK = threading.Lock()  # its parser and its singletons are shared by all threads


def compose_with_hydra_node(name: str, overrides: list[str]) -> DictConfig:
    """`hydra.compose` needs GlobalHydra, which the caller's own Hydra app may be holding."""
    with HYDRA_LOCK, checked_files():
        if not OmegaConf.has_resolver("now"):
            setup_globals()
        version_base = VersionBase.instance().version_base
        try:
            loader = ConfigLoaderImpl(create_config_search_path(str(CONFIGS)))
            return loader.load_configuration(name, overrides, RunMode.RUN)
        finally:
            VersionBase.instance().version_base = version_base  # loading sets one that was unset


def compose(name: str, overrides: list[str]) -> DictConfig:
    """The file `name` of `configs/` under `overrides`, which are in Hydra's own grammar."""
    config = compose_with_hydra_node(name, overrides)
    with open_dict(config):
        del config["hydra"]
    return config


@cache
def defaults(name: str) -> dict[str, Any]:
    """The config `name`, unresolved. Callers share the result, so they must not change it."""
    return cast(dict[str, Any], OmegaConf.to_container(compose(name, [])))


def parse(overrides: list[str]) -> dict[str, Any]:
    """Each override's value by its key."""
    with HYDRA_LOCK:
        parsed = OverridesParser.create().parse_overrides(overrides)
    return {x.key_or_group: None if x.is_delete() else x.value() for x in parsed}


def resolve(config: DictConfig) -> dict[str, Any]:
    check_growth(OmegaConf.to_container(config))
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))


def split_overrides(arguments: list[str], name: str) -> tuple[list[str], dict[str, Any]]:
    """The arguments that are not KEY=VALUE, and the config `name` under those that are."""
    takes_path = ("-o", "--output", "--model", "--write-good", "--report")
    rest: list[str] = []
    overrides: list[str] = []
    for previous, word in zip(["", *arguments], arguments, strict=False):
        (overrides if is_override(word) and previous not in takes_path else rest).append(word)
    with clear_config_errors(name):
        composed = compose(name, [fix_override(override) for override in overrides])
        keep_literal_paths(composed, {override_key(override) for override in overrides})
        config = resolve(composed)
    may_add = any(override.startswith("+") for override in overrides)
    if may_add and (added := config.keys() - defaults(name).keys()):
        raise explain_unknown_key(min(added), name)
    return rest, config


@contextmanager
def clear_config_errors(name: str) -> Iterator[None]:
    """Raise whatever goes wrong in composing the config `name` as a UserError."""
    try:
        yield
    except OverrideParseException as error:
        raise UserError(
            f"Cannot read the argument {error.override} ({first_line(error)}). Write KEY=VALUE, "
            "with quotes inside the shell's own around an unusual value: 'KEY=\"VALUE\"'."
        ) from error
    except MissingConfigException as error:
        raise UserError(explain_missing_file(error)) from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        if unknown := re.match(r"Could not override '([^']+)'", str(error)):
            raise explain_unknown_key(unknown[1], name) from error
        cause = re.sub(r"\s+", " ", f"{error} {error.__cause__ or ''}").split(" full_key:")[0]
        raise UserError(f"The config cannot be put together: {cause.strip()}") from error
    except (ValueError, TypeError, RecursionError) as error:  # Hydra has no classes for these
        if str(error).startswith("Config group override"):
            cause = first_line(error)
            raise UserError(f"A group takes a name, as in size=tiny ({cause}).") from error
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        following = [x for x in frames if x.f_code is _create_defaults_tree_impl.__code__]
        if following and isinstance(error, RecursionError):
            looping = mode(frame.f_locals["root"].node.get_config_path() for frame in following)
            raise UserError(
                f"The config {looping} includes itself, through its defaults list. Take it out of "
                f"that list, which usually is [{name}, _self_]."
            ) from error
        if not frames[-1].f_globals.get("__name__", "").startswith("hydra."):
            raise  # from the job, which Hydra calls
        raise UserError(f"The config cannot be put together: {first_line(error)}.") from error


def explain_missing_file(error: MissingConfigException) -> str:
    group, _, choice = (error.missing_cfg_file or "").rpartition("/")
    if error.options:
        hint = did_you_mean(choice, error.options)
        return f"There is no {group}={choice}.{hint} Choices: {', '.join(error.options)}."
    return f"There is no config {error.missing_cfg_file}. Name its folder with --config-dir."


def explain_unknown_key(key: str, name: str) -> UserError:
    """The error for a `key` that the config `name` lacks, under the choices made in its groups."""
    keys, section = list(flatten(defaults(name))), key.partition(".")[0]
    if any(f"{known}.".startswith(f"{key}.") for known in keys):
        return UserError(f"{key} has no effect with the groups chosen. Leave it out.")
    if name == "finetune" and section in ARCHITECTURE:
        settable = ", ".join(known for known in keys if known.startswith("model."))
        cause = f"{key} cannot be set: the architecture comes from MODEL."
        return UserError(f"{cause} These can: finetune.add_head, {settable}.")
    groups = {"train": [*GROUPS], "finetune": [*GROUPS.keys() - ARCHITECTURE]}.get(name, [])
    if key in groups:
        return UserError(
            f"{key}= chooses from a group that the config's defaults list lacks. Leave it out, or "
            f"begin the config with `defaults: [{name}, _self_]`."
        )
    own_groups = GROUPS_OF_SECTION.get(section, [section] if section != "experiment" else [])
    for group in (group for group in own_groups if group in groups):
        if choices := [x for x in GROUPS[group] if key in flatten(defaults(f"{group}/{x}"))]:
            needed = f"{group}={'|'.join(choices)}"
            return UserError(f"{key} has no effect without {needed}. Leave it out.")
    return unknown_key(key, keys + sorted(groups))
