"""A run's folder, and the rule that keeps one run from overwriting another."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml

from asrkit.checkpoint.load import BEST_MODEL, LAST_CHECKPOINT, LAST_MODEL, TOP
from asrkit.config.resume import comparable, may_change, with_later_keys
from asrkit.errors import UserError
from asrkit.files import PARTIAL_SUFFIX, write_text
from asrkit.locks import locked
from asrkit.settings import flatten

UNSET = "unset"
ELSEWHERE = "Give this run another run_dir."


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.log = path / "train.log"
        self.metrics = path / "metrics.csv"
        self.tensorboard = path / "tensorboard"
        self.checkpoint = path / LAST_CHECKPOINT
        self.best_model = path / BEST_MODEL
        self.last_model = path / LAST_MODEL
        self.top = path / TOP
        self.interpolations = path / "interpolations.json"
        self.loggers = path / "loggers.json"

    def changes(self, config: Mapping[str, Any]) -> dict[str, str]:
        """How `config` differs from the run that is here, if it may resume it. Writes nothing."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path}: this is a file, not a folder. {ELSEWHERE}")
        results = [self.best_model, self.last_model, self.top, self.metrics, self.interpolations]
        if not self.config.exists():
            self.refuse_any([*results, self.checkpoint], f"no {self.config.name} says whose it is")
            return {}
        before, after = flatten(comparable(self.stored_config())), flatten(comparable(config))
        differences = {
            key: f"{key} was {before.get(key, UNSET)}, is now {after.get(key, UNSET)}"
            for key in {**before, **after}
            if before.get(key, UNSET) != after.get(key, UNSET) and key != "run_dir"
        }
        if refused := [text for key, text in differences.items() if not may_change(key)]:
            more = f"; and {len(refused) - 5} more" if len(refused) > 5 else ""
            raise UserError(
                f"{self.path} holds a different run: {'; '.join(refused[:5])}{more}. "
                "Undo that to resume it, or give this run another run_dir."
            )
        if not self.checkpoint.exists():
            self.refuse_any(results, f"its run cannot resume without {self.checkpoint.name}")
        return differences

    def refuse_any(self, paths: list[Path], reason: str) -> None:
        for path in paths:
            if path.exists():
                raise UserError(f"{path} would be overwritten: {reason}. {ELSEWHERE}")

    def stored_config(self) -> dict[str, Any]:
        try:
            config = yaml.safe_load(self.config.read_bytes())
        except (OSError, yaml.YAMLError):
            config = None
        if not isinstance(config, dict) or not {"run_dir", "model"} <= config.keys():
            raise UserError(f"{self.config}: this is not the config of an asrkit run. {ELSEWHERE}")
        return with_later_keys(config)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out of a folder that has one, and out of a new one from its `claim`."""
        with ExitStack() as self.locks:
            self.is_locked = False
            if self.checkpoint.exists():
                self.take_lock()
            yield

    def take_lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.locks.enter_context(locked(self.path / ".lock", timeout=0))
            self.is_locked = True
        except TimeoutError as error:
            raise UserError(
                f"{self.path}: another process is training here. {ELSEWHERE}"
            ) from error
        except OSError as error:
            raise UserError(
                f"{self.path}: cannot write here ({error.strerror}). {ELSEWHERE}"
            ) from error

    def claim(self, config: Mapping[str, Any]) -> None:
        """Make the folder this run's. Nothing is written before."""
        if not self.is_locked:
            self.take_lock()
            self.refuse_any([self.checkpoint], "another run came and went while this one started")
        for folder in (self.path, self.top):
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
        write_text(self.config, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def read_json(path: Path, default: Any) -> Any:
    """One of the run folder's small JSON files, without which a run can still resume."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else default
    except ValueError as error:
        raise UserError(f"{path}: it is damaged ({error}). Delete it.") from error
