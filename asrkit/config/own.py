"""What is wrong with `--config-dir` and `--config-name` that Hydra would pass over."""

import logging
from collections.abc import Mapping
from typing import Any

from hydra._internal.utils import get_args_parser

from asrkit.config.composition import GROUPS
from asrkit.config.run import SECTIONS
from asrkit.config.sources import CONFIGS, find_config, read_config
from asrkit.errors import UserError

log = logging.getLogger(__name__)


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
