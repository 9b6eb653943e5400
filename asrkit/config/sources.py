"""Config files of the user's own, which are checked before Hydra reads them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from asrkit.config.interpolation import check_growth
from asrkit.errors import UserError
from asrkit.plain_yaml import LARGEST_FILE, check_yaml

PACKAGE = Path(__file__).parents[1]
# A wheel holds the configs inside the package; a checkout, beside it.
CONFIGS = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"


def find_config(folder: str | Path, name: str) -> Path | None:
    names = [name] if name.endswith((".yaml", ".yml")) else [f"{name}.yaml", f"{name}.yml"]
    return next(filter(os.path.isfile, (Path(folder, name) for name in names)), None)


def read_config(path: Path) -> Any:
    """The file's plain values, unresolved."""
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        check_yaml(text := content.decode())
        check_growth(values := OmegaConf.to_container(OmegaConf.create(text)))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: the config is not in UTF-8. Save it as UTF-8.") from error
    except (OSError, ValueError, RecursionError, yaml.YAMLError, OmegaConfBaseException) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        cause = cause.split(" full_key:")[0]
        raise UserError(f"{path}: cannot read this config ({cause}). Correct it.") from error
    except AssertionError:  # OmegaConf's answer to a file that holds one number
        values = None
    if not isinstance(values, dict | list):
        raise UserError(f"{path}: this config holds no keys. Write lines of KEY: VALUE.")
    return values


class FileConfigSource(file_config_source.FileConfigSource):
    """It has the name of Hydra's, or a launcher's job could not register its plugins again."""

    def _normalize_file_name(self, filename: str) -> str:  # type: ignore[override]
        """Hydra itself finds no `.yml` file."""
        found = find_config(self.path, filename)
        return str(found.absolute()) if found else super()._normalize_file_name(filename)

    def load_config(self, config_path: str) -> ConfigResult:
        if Path(self.path) != CONFIGS and (path := find_config(self.path, config_path)):
            read_config(path)
        return super().load_config(config_path)


@contextmanager
def checked_files() -> Iterator[None]:
    Plugins.instance()  # which registers Hydra's own
    sources = SourcesRegistry.instance().types
    before, sources["file"] = sources["file"], FileConfigSource
    try:
        yield
    finally:
        sources["file"] = before
