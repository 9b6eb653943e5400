"""The user's own config files: the keys that they set, and faults that Hydra would pass over."""

import logging
from collections.abc import Mapping
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.types import RunMode

from asrkit.config.composition import GROUPS
from asrkit.config.interpolation import unresolved
from asrkit.config.run import SECTIONS
from asrkit.config.sources import CONFIGS, checked_files, find_config, read_config
from asrkit.errors import UserError

log = logging.getLogger(__name__)

NOT_THE_USERS = ("hydra", "main", "schema")  # providers of configs; "main" is asrkit


def own_keys(sources: list[dict[str, str]], name: str, overrides: list[str]) -> frozenset[str]:
    """With the groups that their defaults lists choose from. `sources` are Hydra's, as it ran."""
    if not (own := [source for source in sources if source["provider"] not in NOT_THE_USERS]):
        return frozenset()
    search_path, keys = create_config_search_path(str(CONFIGS)), set()
    for source in own:
        search_path.append(source["provider"], f"{source['schema']}://{source['path']}")
    with checked_files():
        loader = ConfigLoaderImpl(search_path)
        for default in loader.compute_defaults_list(name, overrides, RunMode.RUN).defaults:
            file: Any = loader.repository.load_config(str(default.config_path))
            if file.provider not in NOT_THE_USERS:
                keys |= {f"{default.package}.{key}".lstrip(".") for key in unresolved(file.config)}
                keys |= {getattr(x, "group", "").lstrip("/") for x in file.defaults_list}
    return frozenset(key for key in keys if key and not key.startswith("hydra"))


def check_own_config(flags: list[str], given: Mapping[str, Any], command: str) -> None:
    options, _ = get_args_parser().parse_known_args(flags)
    if not (folder := options.config_dir):
        return
    name = options.config_name
    chosen = [f"{group}/{given[group]}" for group in GROUPS if isinstance(given.get(group), str)]
    for each in filter(None, [name, *chosen]):
        own, ours = find_config(folder, each), find_config(CONFIGS, each)
        if own and ours and not own.samefile(ours):
            log.warning(f"{own} is not read, since asrkit has a config of that name. Rename it.")
        elif own and each == name:
            keys = set(map(str, read_config(own)))
            if "defaults" not in keys and (missing := SECTIONS - keys):
                raise UserError(
                    f"{own}: this config has no defaults list, so it lacks the keys of "
                    f"{', '.join(sorted(missing))}. Begin it with `defaults: [{command}, _self_]`."
                )
