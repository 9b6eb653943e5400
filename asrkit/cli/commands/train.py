"""`asrkit train`: a Hydra application. Its help text is in `configs/train.yaml`.

`asrkit finetune` is the same application with another config.
"""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from asrkit.checkpoint.hub import is_repository_id
from asrkit.config.composition import CONFIGS, clear_config_errors, resolve
from asrkit.config.overrides import MODEL_KEY, PATH_KEYS, join_expanded, mend_override, override_key
from asrkit.config.resume import CONTINUABLE_KEYS
from asrkit.distributed.launch import Job, launch
from asrkit.errors import UserError
from asrkit.logs import log_to_stderr

if TYPE_CHECKING:
    from asrkit.distributed.collectives import Ranks

REQUIRED = {"data.train": "DATA", "data.val": "DATA", "run_dir": "DIR", "finetune.model": "MODEL"}
TOKENIZER_TRAINING_KEYS = {"tokenizer.kind", "tokenizer.size", "tokenizer.pieces"}
FOR_ONE_VOCABULARY = {"finetune.new_pieces": "extend", "finetune.max_unknown_share": "keep"}
# asrkit makes the run folder itself, once it has accepted the command. Here and not in
# train.yaml, so that it holds for a config that does not start from that one.
HYDRA_WRITES_NOTHING = [
    *("hydra/hydra_logging=none", "hydra/job_logging=none", "hydra.output_subdir=null"),
    *("hydra.run.dir=.", "hydra.sweep.dir=${run_dir}", "hydra.sweep.subdir=."),
]
LONGEST_FOLDER_NAME = 200  # bytes; filesystems allow 255


def main(arguments: list[str], command: str = "train") -> int:
    sweeping = "-m" in arguments or "--multirun" in arguments
    with clear_config_errors(command):
        flags, overrides = split_arguments(arguments)
        overrides = [
            mend_override(override, sweeping=sweeping) for override in join_expanded(overrides)
        ]
        parsed = OverridesParser.create().parse_overrides(overrides)
        keys = {override.key_or_group for override in parsed}
        fixed = {override.key_or_group for override in parsed if not override.is_sweep_override()}
        refuse_idle_overrides(
            {override.key_or_group: override.value() for override in parsed},
            from_defaults=not any(flag.startswith(("--config-name", "-cn")) for flag in flags),
        )
        # A length given here replaces the config's; both would end the run at the earlier.
        for given, other in (("max_steps", "max_epochs"), ("max_epochs", "max_steps")):
            if f"trainer.{given}" in keys and f"trainer.{other}" not in keys:
                overrides.insert(0, f"trainer.{other}=null")
                fixed.add(f"trainer.{other}")
        refusals: list[UserError] = []

        @hydra.main(str(CONFIGS), command, version_base="1.3")
        def job(config: DictConfig) -> None:
            try:
                run_job(config, command, unnamed=fixed & (PATH_KEYS | CONTINUABLE_KEYS))
            except UserError as error:
                if HydraConfig.get().mode == RunMode.MULTIRUN:
                    raise
                refusals.append(error)  # Hydra would add a line naming the job

        with hydra_arguments([f"asrkit {command}", *HYDRA_WRITES_NOTHING, *overrides, *flags]):
            job()
    if refusals:
        raise refusals[0]
    return 0


def refuse_idle_overrides(given: dict[str, Any], from_defaults: bool) -> None:
    """Those that only the command line shows, since the config has a value for each key anyway."""
    if isinstance(run_dir := given.get("run_dir"), ChoiceSweep):
        raise UserError("run_dir cannot be swept: each job gets a folder inside it. Give one.")
    if isinstance(run_dir, str) and Path(run_dir).is_file():
        raise UserError(f"{run_dir}: this is a file, not a folder. Give this run another run_dir.")
    if given.get("tokenizer.path") and (idle := given.keys() & TOKENIZER_TRAINING_KEYS):
        raise UserError(f"{min(idle)} has no effect beside tokenizer.path. Leave one out.")
    if MODEL_KEY in given:
        vocabulary = given.get("vocabulary", "keep")
        for key in given:
            needed = "replace" if key.startswith("tokenizer.") else FOR_ONE_VOCABULARY.get(key)
            if needed and isinstance(vocabulary, str) and vocabulary != needed and from_defaults:
                raise UserError(f"{key} has no effect without vocabulary={needed}. Leave it out.")
    if given.get("heads") == "ctc" and "predictor" in given:
        raise UserError("predictor has no effect beside heads=ctc. Leave it out.")
    if given.get("tokenizer.kind") == "char" and "tokenizer.size" in given:
        raise UserError("tokenizer.size has no effect beside tokenizer.kind=char. Leave it out.")


def split_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Hydra's flags and the overrides, which its own parser takes only as one unbroken run."""
    flags: list[str] = []
    overrides: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        follows_flag = previous.startswith("-") and "=" not in previous
        is_value = follows_flag and (override_key(argument) is None and argument[:1] != "~")
        (flags if argument.startswith("-") or is_value else overrides).append(argument)
    return flags, overrides


@contextmanager
def hydra_arguments(arguments: list[str]) -> Iterator[None]:
    """Hydra reads `sys.argv`, and lets an error out only if asked through the environment."""
    command_line, sys.argv = sys.argv, arguments
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    finally:
        sys.argv = command_line


def run_job(config: DictConfig, command: str, unnamed: set[str]) -> None:
    log_to_stderr()  # again, since a launcher may have moved this job to a new process
    missing = OmegaConf.missing_keys(config)
    if needed := [
        f"{key}={REQUIRED.get(key, 'VALUE')}".removeprefix("finetune.model=")
        for key in sorted(missing)
    ]:
        raise UserError(f"The command needs {' '.join(needed)}. See `asrkit {command} --help`.")
    raw = resolve(config)
    make_paths_absolute(raw)
    hydra_config = HydraConfig.get()
    if (choices := hydra_config.runtime.choices).get("experiment"):
        given = {override_key(override) or "" for override in hydra_config.overrides.task}
        drop_keys_of_absent_head(raw, choices.get("heads"), given)
    if hydra_config.mode == RunMode.MULTIRUN:
        named = [o for o in hydra_config.overrides.task if override_key(o) not in unnamed]
        raw["run_dir"] = str(Path(raw["run_dir"]) / folder_name(named))
    folders = [x.path for x in hydra_config.runtime.config_sources if x.provider == "command-line"]
    job = Job(
        partial(train_on_rank, raw, folders), log_to_stderr, "asrkit.training.run", resumable=True
    )
    if code := launch(job, raw.get("trainer")):
        raise SystemExit(code)  # its ranks have said why


def drop_keys_of_absent_head(config: dict[str, Any], heads: str | None, given: set[str]) -> None:
    """A recipe is applied after `heads`, and tunes both. What the user has `given` stays."""
    if heads == "ctc" and not any(key.startswith("model.transducer") for key in given):
        config["model"]["transducer"] = None
    if heads in ("transducer", "tdt"):
        for key in ("intermediate_ctc", "consistency"):
            if f"loss.{key}" not in given:
                config["loss"].pop(key, None)


def train_on_rank(config: dict[str, Any], config_folders: list[str], ranks: "Ranks") -> int:
    from asrkit.training.run import train  # late, so that --help and a misspelt key answer at once

    sys.path += config_folders  # a class of the user's own may lie beside the config that names it
    train(config, ranks)
    return 0


def make_paths_absolute(config: dict[str, Any]) -> None:
    """So that the same run is known again from another working directory."""

    def absolute(value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [absolute(item, key) for item in value]
        if (
            not isinstance(value, str)
            or not value
            or (key == MODEL_KEY and is_repository_id(value))
        ):
            return value
        return os.path.abspath(os.path.expanduser(value))  # noqa: PTH100, PTH111 (keeps symlinks)

    for key in PATH_KEYS:
        *groups, name = key.split(".")
        section: Any = config
        for group in groups:
            section = section.get(group) if isinstance(section, dict) else None
        if isinstance(section, dict) and name in section:
            section[name] = absolute(section[name], key)


def folder_name(overrides: list[str]) -> str:
    """One path component that tells a sweep's job from every other."""
    exact = ",".join(sorted(override.lstrip("+") for override in overrides)) or "default"
    name = exact.replace("/", "_").replace("'", "")
    if name == exact and len(name.encode()) <= LONGEST_FOLDER_NAME:
        return name
    shortened = name.encode()[:LONGEST_FOLDER_NAME].decode(errors="ignore")
    return f"{shortened}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"
