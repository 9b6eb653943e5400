"""Open whatever a user gives as MODEL."""

import os
from pathlib import Path

from asrkit.checkpoint.model_file import ModelBundle, read_model_file
from asrkit.checkpoint.run_checkpoint import read_run_checkpoint
from asrkit.errors import UserError

BEST_MODEL = "best.safetensors"
LAST_MODEL = "last.safetensors"
LAST_CHECKPOINT = "last.ckpt"
KINDS = "Give an asrkit .safetensors file, a run's .ckpt file or a run folder."


def load_bundle(model: str | os.PathLike[str], *, trust_code: bool = False) -> ModelBundle:
    path = Path(model).expanduser()
    try:
        if path.is_dir():
            path = best_in_run_folder(path)
        with path.open("rb") as file:
            is_zip = file.read(4) == b"PK\x03\x04"
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. {KINDS}") from error
    if path.suffix == ".nemo":
        raise UserError(f"{path}: this release cannot import NeMo's files. {KINDS}")
    if is_zip:
        return read_run_checkpoint(path, trust_code=trust_code).bundle
    return read_model_file(path, trust_code=trust_code)


def best_in_run_folder(folder: Path) -> Path:
    """A run that has never validated has no best model; its latest stands in."""
    for name in (BEST_MODEL, LAST_MODEL, LAST_CHECKPOINT):
        if (folder / name).exists():
            return folder / name
    raise UserError(f"{folder}: this folder holds no {BEST_MODEL} or {LAST_CHECKPOINT}. {KINDS}")
