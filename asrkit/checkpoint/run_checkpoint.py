"""`last.ckpt`: a packed model, and the state that its run needs to continue.

A LoRA run stores its base as the model, and the adapters in `training["lora"]`. Version 1 stored
the merged model, and the base a second time beside the adapters.
"""

import pickle
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from asrkit.checkpoint.model_file import ModelBundle, check_version, damaged
from asrkit.checkpoint.tensor_file import SMALLEST_MAPPED
from asrkit.errors import UserError, first_line
from asrkit.files import atomic_write
from asrkit.nn.lora import adapters, merged

FORMAT_VERSION = 2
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
        "training": checkpoint.training | {"lora": adapters(checkpoint.bundle.model)},
    }
    with atomic_write(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # on a full disk, from closing the archive that it left open
            raise error.__context__ or error from None


def read_run_checkpoint(path: Path, *, trust_code: bool, to_resume: bool = False) -> RunCheckpoint:
    """`to_resume` leaves LoRA's adapters unmerged, since merging cannot be undone exactly."""
    # A resumed run replaces this file, and on NFS that would end the other nodes' maps of it.
    version, header, tensors, training = read_content(
        path, mapped=not to_resume and path.stat().st_size >= SMALLEST_MAPPED
    )
    try:
        lora, step = training.get("lora", {}), training.get("step")
        if version == 1 and to_resume:
            for name, layer in lora.items():
                tensors[f"{name}.weight"] = layer.pop("weight")
        bundle = ModelBundle.unpack(header, tensors, path, trust_code=trust_code)
        if version > 1 and not to_resume:
            for name, adapter in lora.items():
                weight = bundle.model.get_parameter(f"{name}.weight").detach()
                weight.copy_(merged(weight, **adapter))
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise damaged(path, first_line(error)) from error
    return RunCheckpoint(replace(bundle, step=step), training)


def read_content(path: Path, *, mapped: bool) -> tuple[int, str, dict[str, Any], dict[str, Any]]:
    foreign = UserError(
        f"{path}: this checkpoint was not written by asrkit. Give one that `asrkit train` made, "
        "such as RUN_DIR/last.ckpt."
    )
    if not zipfile.is_zipfile(path):
        raise damaged(path, "it is not a whole zip archive")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        raise foreign from error
    except (RuntimeError, EOFError, ValueError) as error:
        raise damaged(path, first_line(error)) from error
    if not isinstance(content, dict) or VERSION_KEY not in content:
        raise foreign
    try:
        check_version(content[VERSION_KEY], FORMAT_VERSION)
        return content[VERSION_KEY], content["header"], content["tensors"], content["training"]
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except KeyError as error:
        raise damaged(path, f"it has no {error}") from error
    except ValueError as error:
        raise damaged(path, first_line(error)) from error
