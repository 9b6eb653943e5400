"""The `ModelFormat` of `last.ckpt`: a packed model, and the state that its run needs to resume.

A LoRA run stores its base as the model, and the adapters in `training["lora"]`. Version 1 stored
the merged model, and the base a second time beside the adapters.
"""

import pickle
import zipfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from asrkit.checkpoint.hub import Repository
from asrkit.checkpoint.model_file import ModelBundle, check_version, reading
from asrkit.checkpoint.tensor_file import SMALLEST_MAPPED, torch_save
from asrkit.errors import UserError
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
        torch_save(content, file)


def recognizes(path: Path) -> bool:
    with suppress(IsADirectoryError), path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"  # `zipfile.is_zipfile` would miss a truncated one
    return False


def fetch(repository: Repository) -> Path | None:
    return None  # a checkpoint is for resuming, and nobody publishes one


def load(path: Path, *, trust_code: bool) -> ModelBundle:
    return read_run_checkpoint(path, trust_code=trust_code).bundle


def read_run_checkpoint(path: Path, *, trust_code: bool, to_resume: bool = False) -> RunCheckpoint:
    """`to_resume` leaves LoRA's adapters unmerged, since merging cannot be undone exactly."""
    with reading(path):
        # A resumed run replaces this file, and on NFS that would end the other nodes' maps of it.
        content = read_content(path, not to_resume and path.stat().st_size >= SMALLEST_MAPPED)
        check_version(version := content[VERSION_KEY], FORMAT_VERSION)
        tensors, training = content["tensors"], content["training"]
        lora = training.get("lora", {})
        if version == 1 and to_resume:
            for name, layer in lora.items():
                tensors[f"{name}.weight"] = layer.pop("weight")
        bundle = ModelBundle.unpack(content["header"], tensors, path, trust_code=trust_code)
        if version > 1 and not to_resume:
            for name, adapter in lora.items():
                weight = bundle.model.get_parameter(f"{name}.weight").detach()
                weight.copy_(merged(weight, **adapter))
        return RunCheckpoint(replace(bundle, step=training.get("step")), training)


def read_content(path: Path, is_mapped: bool) -> dict[str, Any]:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not a whole zip archive")
    with suppress(pickle.UnpicklingError):
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_mapped)
        if isinstance(content, dict) and VERSION_KEY in content:
            return content
    raise UserError(
        "this checkpoint was not written by asrkit. Give one that `asrkit train` made, such as "
        "RUN_DIR/last.ckpt."
    )
