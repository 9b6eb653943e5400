"""`asrkit train`: a Hydra application. Its help text is in `configs/train.yaml`.

`asrkit finetune` is the same application with another config.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

import asrkit
from asrkit.config.composition import clear_config_errors, parse
from asrkit.config.given import Given, with_values
from asrkit.config.interpolation import all_literal
from asrkit.config.overrides import PATH_KEYS, fix_overrides, override_key
from asrkit.config.own import check_own_config, own_keys
from asrkit.config.rules import refuse_keys_without_effect, replaced_lengths
from asrkit.config.run import Command, Composed, run_config
from asrkit.config.sources import CONFIGS, checked_files
from asrkit.config.sweep import (
    SWEEP_FOLDER,
    as_written,
    interpolated,
    job_folder,
    submitit_folder,
    unnamed_keys,
)
from asrkit.distributed.environment import is_command_line
from asrkit.errors import JobFailed, Preempted, UserError
from asrkit.logs import log_to_stderr

log = logging.getLogger(__name__)

# asrkit makes the run folder itself, once it has accepted the command. Here and not in
# train.yaml, so that it holds for a config that does not start from that one.
HYDRA_WRITES_NOTHING = [
    *("hydra/hydra_logging=none", "hydra/job_logging=none", "hydra.output_subdir=null"),
    *("hydra.run.dir=.", f"hydra.sweep.dir={SWEEP_FOLDER}", "hydra.sweep.subdir=."),
]


def main(arguments: list[str], command: Command = "train") -> int:
    sweeping = "-m" in arguments or "--multirun" in arguments
    with clear_config_errors(command), checked_files():
        flags, overrides = split_arguments(arguments)
        overrides = fix_overrides(overrides, sweeping=sweeping)
        given = parse(overrides)
        check_own_config(flags, given, command)
        # A config of the user's own may have chosen another vocabulary.
        is_ours = not any(flag.startswith(("--config-name", "-cn")) for flag in flags)
        refuse_keys_without_effect(given, command if is_ours else None)
        overrides = [*replaced_lengths(given), *overrides]
        unnamed = unnamed_keys(overrides)
        if {"--cfg", "-c"} & {
            flag.partition("=")[0] for flag in flags
        } and "experiment" not in given:
            log.info(
                "Some keys that are not given will follow the corpus. A run prints those as it "
                "starts, also with trainer.fast_dev_run=true."
            )
        refusals: list[Exception] = []

        @hydra.main(str(CONFIGS), command, version_base="1.3")
        def job(config: DictConfig) -> None:
            try:
                run_job(config, command, unnamed)
            except Preempted as error:
                refusals.append(error)
                raise SystemExit(Preempted.CODE) from error  # or Hydra would start the next job
            except (UserError, JobFailed) as error:
                if HydraConfig.get().mode == RunMode.MULTIRUN:
                    raise
                refusals.append(error)  # Hydra would add a line naming the job

        ours = [*HYDRA_WRITES_NOTHING, *submitit_folder(given)]
        with hydra_arguments([f"asrkit {command}", *ours, *overrides, *flags]):
            try:
                job()
            except SystemExit:
                if not refusals:
                    raise
    if refusals:
        raise refusals[0]
    return 0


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


def run_job(config: DictConfig, command: Command, unnamed: set[str]) -> None:
    log_to_stderr()  # again, since a launcher may have moved this job to a new process
    is_command_line.set(True)
    hydra_config = HydraConfig.get()
    # Unresolved, since a folder's name may hold `${`.
    sources: Any = OmegaConf.to_container(hydra_config.runtime.config_sources)
    # A class of the user's own may lie beside the config that names it.
    sys.path += [source["path"] for source in sources if source["provider"] == "command-line"]
    words: Any = hydra_config.overrides.task
    given = {override_key(word) or "" for word in as_written(words)}
    own = own_keys(sources, str(hydra_config.job.config_name), as_written(words))
    overrides = Composed(config, given, dict(hydra_config.runtime.choices), own)
    if hydra_config.mode == RunMode.MULTIRUN:
        resolved = run_config(command, overrides)
        folder = job_folder(interpolated(words), unnamed)
        resolved["run_dir"] = str(Path(resolved["run_dir"]) / folder)
        # A key that refers to another must still follow it when the corpus decides that one.
        aliases = Given.of(command, overrides).aliases
        references = {key: f"${{{x}}}" for key, x in aliases.items() if x not in PATH_KEYS}
        job = with_values(all_literal(resolved), references)
        overrides = overrides._replace(config=DictConfig(job))
    if command == "train":
        asrkit.train(overrides)
    else:
        asrkit.finetune(None, overrides)
