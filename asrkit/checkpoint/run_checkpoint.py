"""`last.ckpt`: a packed model, and the state that its run needs to continue."""

import pickle
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from asrkit.checkpoint.model_file import ModelBundle, check_version, damaged
from asrkit.errors import UserError, first_line
from asrkit.files import atomic_write

FORMAT_VERSION = 1
VERSION_KEY = "asrkit_checkpoint_version"


@dataclass(frozen=True)
class RunCheckpoint:
    bundle: ModelBundle
    training: dict[str, Any]  # tensors and plain values only, so that loading runs no code


def write_run_checkpoint(checkpoint: RunCheckpoint, path: Path) -> None:
    header, tensors = checkpoint.bundle.pack()
    content = {
        VERSION_KEY: FORMAT_VERSION,
        "header": header,
        "tensors": tensors,
        "training": checkpoint.training,
    }
    with atomic_write(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # on a full disk, from closing the archive that it left open
            raise error.__context__ or error from None


def read_run_checkpoint(path: Path, *, trust_code: bool) -> RunCheckpoint:
    foreign = UserError(
        f"{path}: this checkpoint was not written by asrkit. Give one that `asrkit train` made, "
        "such as RUN_DIR/last.ckpt."
    )
    if not zipfile.is_zipfile(path):
        raise damaged(path, "it is not a whole zip archive")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise foreign from error
    except (RuntimeError, EOFError, ValueError) as error:
        raise damaged(path, first_line(error)) from error
    if not isinstance(content, dict) or VERSION_KEY not in content:
        raise foreign
    try:
        check_version(content[VERSION_KEY], FORMAT_VERSION)
        header, tensors, training = content["header"], content["tensors"], content["training"]
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except KeyError as error:
        raise damaged(path, f"it has no {error}") from error
    except ValueError as error:
        raise damaged(path, first_line(error)) from error
    bundle = ModelBundle.unpack(header, tensors, path, trust_code=trust_code)
    return RunCheckpoint(replace(bundle, step=training.get("step")), training)
