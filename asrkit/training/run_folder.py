"""A run's folder, and the rule that keeps one run from overwriting another."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from asrkit.checkpoint.model_file import BEST_MODEL, LAST_MODEL
from asrkit.checkpoint.run_models import (
    CONFIG,
    LAST_CHECKPOINT,
    PREVIOUS_CHECKPOINT,
    TOP,
    UNFINISHED,
)
from asrkit.config.features import FROM_THE_DATA, is_precomputed
from asrkit.config.given import Given
from asrkit.config.overrides import PATH_KEYS
from asrkit.config.resume import (
    differences,
    may_change,
    with_corpus_defaults,
    with_later_keys,
    with_moved_paths,
    with_stored_values,
)
from asrkit.errors import UserError
from asrkit.files import PARTIAL_SUFFIX, link_file, write_text
from asrkit.locks import locked
from asrkit.plain_yaml import load_yaml
from asrkit.settings import flatten

log = logging.getLogger(__name__)

ELSEWHERE = "Give this run another run_dir."


class Settled(NamedTuple):
    config: dict[str, Any]  # with which the command may run in the folder
    changes: list[str]
    defaults: dict[str, Any] | None  # `Given.defaults`, or None if no run has begun here


class RunFolder:
    is_config_damaged = is_locked = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / CONFIG
        self.given = path / "given.json"
        self.log = path / "train.log"
        self.metrics = path / "metrics.csv"
        self.tensorboard = path / "tensorboard"
        self.checkpoint = path / LAST_CHECKPOINT
        self.previous_checkpoint = path / PREVIOUS_CHECKPOINT
        self.best_model = path / BEST_MODEL
        self.last_model = path / LAST_MODEL
        self.top = path / TOP
        self.interpolations = path / "interpolations.json"
        self.loggers = path / "loggers.json"
        self.unfinished = path / UNFINISHED
        self.lock = path / ".lock"

    def own_files(self) -> list[Path]:
        """As glob patterns."""
        return [
            *(self.config, self.given, self.log, self.metrics, self.unfinished, self.lock),
            *(self.checkpoint, self.previous_checkpoint, self.best_model, self.last_model),
            *(self.top, self.top / "step-*", self.tensorboard, self.tensorboard / "*events.*"),
            *(self.interpolations, self.loggers, self.path / "mlflow.db"),
        ]

    def settle(self, config: dict[str, Any], given: Given, saved: dict[str, Any] | None) -> Settled:
        """Writes nothing. `saved` is the config in the checkpoint, if there is one."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path}: this is a file, not a folder. {ELSEWHERE}")
        stored = self.stored_config(saved)
        if saved is None:
            if self.previous_checkpoint.exists():
                raise UserError(
                    f"{self.path} would be overwritten: it has no {LAST_CHECKPOINT}. To resume "
                    f"its run, give {PREVIOUS_CHECKPOINT} that name. Or give another run_dir."
                )
            results = [self.best_model, self.last_model, self.top, self.metrics]
            reason = f"no run can resume without {LAST_CHECKPOINT}"
            self.refuse_any([*results, self.interpolations], reason)
        if stored is None:
            return Settled(config, [], None)
        stored, earlier = with_moved_paths(stored, config), self.stored_given()
        config = with_corpus_defaults(config, stored, given, earlier)
        settled = with_stored_values(config, stored, given, earlier)
        changes = {
            key: f"{key} was {before}, is now {after}"
            for key, (before, after) in differences(stored, settled).items()
        }
        if refused := [text for key, text in changes.items() if not may_change(key)]:
            more = f"; and {len(refused) - 5} more" if len(refused) > 5 else ""
            raise UserError(
                f"{self.path} holds a different run: {'; '.join(refused[:5])}{more}. "
                "Undo that to resume it, or give this run another run_dir."
            )
        filled_in = FROM_THE_DATA if is_precomputed(config) else ()
        kept = {key: x for key, x in differences(settled, config).items() if key not in filled_in}
        if kept:
            values = (f"{key}={own} (default: {default})" for key, (own, default) in kept.items())
            log.warning(f"The run keeps its own values of keys not given: {', '.join(values)}.")
        return Settled(settled, [*changes.values()], earlier.defaults if earlier else {})

    def refuse_any(self, paths: list[Path], reason: str) -> None:
        for path in paths:
            if path.exists():
                raise UserError(f"{path} would be overwritten: {reason}. {ELSEWHERE}")

    def stored_config(self, saved: dict[str, Any] | None) -> dict[str, Any] | None:
        """That of `config.yaml`, or the checkpoint's if that file is lost or damaged."""
        try:
            config = load_yaml(self.config.read_bytes())
        except (OSError, ValueError, yaml.YAMLError):
            config = None
        is_a_runs = isinstance(config, dict) and {"run_dir", "model"} <= config.keys()
        if saved is None:
            if self.config.exists() and not is_a_runs:
                raise UserError(
                    f"{self.config}: this is not the config of an asrkit run. {ELSEWHERE}"
                )
            return with_later_keys(config)
        fixed = {key for key in flatten(saved) if not may_change(key)}
        if not (is_a_runs and fixed <= flatten(with_later_keys(config)).keys()):
            self.is_config_damaged = self.config.exists()
            log.warning(f"{self.config} is lost or damaged, so the checkpoint's config is used.")
            return with_later_keys(saved)
        if edited := fixed & differences(saved, config).keys() - PATH_KEYS:
            log.warning(
                f"{self.config} has been edited ({', '.join(sorted(edited))}), which changes "
                "neither the model nor the optimiser in the checkpoint."
            )
        return with_later_keys(config)

    def stored_given(self) -> Given | None:
        with suppress(OSError, ValueError, TypeError):
            return Given(**json.loads(self.given.read_bytes()))
        return None

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out of a folder that has one, and out of a new one from its `claim`."""
        with ExitStack() as self.locks:
            if self.checkpoint.exists():
                self.take_lock()
            yield

    def take_lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.locks.enter_context(locked(self.lock, timeout=0))
            self.is_locked = True
        except TimeoutError as error:
            raise UserError(
                f"{self.path}: another process is training here. {ELSEWHERE}"
            ) from error
        except OSError as error:
            raise UserError(
                f"{self.path}: cannot write here ({error.strerror}). {ELSEWHERE}"
            ) from error

    def claim(self, config: Mapping[str, Any], given: Given) -> None:
        """Make the folder this run's. Nothing is written before."""
        if not self.is_locked:
            self.take_lock()
            self.refuse_any([self.checkpoint], "another run came and went while this one started")
        for folder in (self.path, self.top):
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
        if self.is_config_damaged:
            log.warning(f"The damaged one is kept as {keep_copy(self.config).name}.")
        elif self.config.exists() and not self.log.exists():  # no run here has written it
            log.warning(
                f"{self.config} becomes the run's. Yours is kept as {keep_copy(self.config).name}."
            )
        write_text(self.given, json.dumps(asdict(given), indent=2) + "\n")
        write_text(self.config, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def keep_copy(path: Path) -> Path:
    """Of a file that is about to be replaced, as `metrics.1.csv` or the next free number."""
    copies = (path.with_suffix(f".{number}{path.suffix}") for number in count(1))
    link_file(path, copy := next(x for x in copies if not x.exists()))
    return copy


def read_json(path: Path, default: Any) -> Any:
    """One of the run folder's small JSON files, without which a run can still resume."""
    if not path.exists():
        return default
    with suppress(ValueError):
        if isinstance(content := json.loads(path.read_bytes()), type(default)):
            return content
    log.warning(f"{path} is damaged, and starts anew. It is kept as {keep_copy(path).name}.")
    path.unlink()
    return default
