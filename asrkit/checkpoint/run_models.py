"""The files of a run folder that hold a model, and which of them the folder stands for."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from asrkit.checkpoint.model_file import BEST_MODEL, LAST_MODEL, reading, stored_step
from asrkit.checkpoint.run_checkpoint import DamagedCheckpoint, read_content
from asrkit.errors import UserError
from asrkit.plain_yaml import load_yaml

log = logging.getLogger(__name__)

LAST_CHECKPOINT, PREVIOUS_CHECKPOINT, TOP = "last.ckpt", "previous.ckpt", "top"
CONFIG, UNFINISHED = "config.yaml", "unfinished.txt"


def top_file(run_dir: Path, step: int) -> Path:
    return run_dir / TOP / f"step-{step:07d}.safetensors"


def top_files(run_dir: Path) -> list[Path]:
    return sorted((run_dir / TOP).glob("step-*.safetensors"))


def is_run_folder(path: Path) -> bool:
    names = BEST_MODEL, LAST_MODEL, LAST_CHECKPOINT
    return any((path / name).is_file() for name in names) or bool(top_files(path))


def model_of_run(run_dir: Path) -> Path:
    """The run's best model. Whatever is used in its place, or has not trained, is named."""
    if not (model := run_dir / BEST_MODEL).is_file():
        model = in_place_of_best(run_dir)
    if stored_step(model) == 0:
        if is_finetuning(run_dir):
            log.info(f"{model} is from step 0, so fine-tuning has not changed its weights.")
        else:
            log.warning(f"{model} is from step 0, before the run had trained.")
    if (run_dir / UNFINISHED).exists():
        log.warning(f"{run_dir} holds a run that trainer.max_time has stopped before its end.")
    return model


def in_place_of_best(run_dir: Path) -> Path:
    lacks, state, kept = f"{run_dir} has no {BEST_MODEL}", saved_state(run_dir), top_files(run_dir)
    if ranked := ranked_files(run_dir, state) if state else []:
        log.warning(f"{lacks}, so {ranked[0]} is used: the best of the models in {TOP}/.")
        return ranked[0]
    if kept:
        raise UserError(
            f"{lacks}, and no whole {LAST_CHECKPOINT} ranks the models in {TOP}/. Give one as "
            f"MODEL, such as {kept[-1]}; metrics.csv has their scores."
        )
    if not (last := run_dir / LAST_MODEL).is_file():
        last = run_dir / LAST_CHECKPOINT
        if state and not state["step"]:
            raise UserError(
                f"{run_dir}: this run has saved no trained model yet. Wait for its first "
                f"validation, or resume it. For the weights that it began with, give {last}."
            )
    log.warning(f"{lacks}, so its last model is used, which may be worse: {last}")
    return last


def saved_state(run_dir: Path) -> dict[str, Any] | None:
    """The training state in the run's latest whole checkpoint."""
    for path in (run_dir / LAST_CHECKPOINT, run_dir / PREVIOUS_CHECKPOINT):
        with suppress(FileNotFoundError, DamagedCheckpoint):
            content = read_content(path)
            with reading(path):
                return content["training"]
    return None


def ranked_files(run_dir: Path, state: dict[str, Any]) -> list[Path]:
    """The models in `top/`, best first."""
    steps = [entry["step"] for entry in state["validations"]["ranking"]]
    return [file for step in steps if (file := top_file(run_dir, step)).exists()]


def is_finetuning(run_dir: Path) -> bool:
    with suppress(OSError, TypeError, yaml.YAMLError):
        return "finetune" in load_yaml((run_dir / CONFIG).read_bytes())
    return False
