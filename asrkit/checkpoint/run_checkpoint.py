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
from torch.utils.serialization import config as serialization

from asrkit.checkpoint.hub import Repository
from asrkit.checkpoint.model_file import DAMAGE, ModelBundle, check_version, reading
from asrkit.checkpoint.tensor_file import SMALLEST_MAPPED, torch_save
from asrkit.errors import UserError, first_line
from asrkit.files import atomic_write, link_file
from asrkit.memory import is_out_of_memory
from asrkit.nn.lora import adapters, merged

FORMAT_VERSION = 2
VERSION_KEY = "asrkit_checkpoint_version"


class DamagedCheckpoint(UserError):
    """Its bytes are not those that were written."""


@dataclass(frozen=True)
class RunCheckpoint:
    bundle: ModelBundle
    training: dict[str, Any]  # tensors and plain values only, so that loading runs no code


def write_run_checkpoint(
    checkpoint: RunCheckpoint, path: Path, previous: Path | None = None
) -> None:
    """The checkpoint at `path` lives on as `previous`, if it is whole."""
    bundle = checkpoint.bundle
    header, tensors = bundle.pack()
    content = {
        VERSION_KEY: FORMAT_VERSION,
        "header": header,
        "tensors": tensors,
        "training": checkpoint.training
        | {"lora": adapters(bundle.model), "new_tokens": [*bundle.new_tokens]},
    }
    with_checksums = serialization.patch("save.compute_crc32", True)  # type: ignore[attr-defined]
    with atomic_write(path) as file, with_checksums:
        torch_save(content, file)
        if previous and path.exists() and not damage_in(path):
            link_file(path, previous)  # not a rename, so that `path` is never absent


def recognizes(path: Path) -> bool:
    with suppress(IsADirectoryError), path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"  # `zipfile.is_zipfile` would miss a truncated one
    return False


def fetch(repository: Repository) -> Path | None:
    return None  # a checkpoint is for resuming, and nobody publishes one


def load(path: Path, *, trust_code: bool) -> ModelBundle:
    try:
        return unpack(read_content(path), path, trust_code=trust_code).bundle
    except DamagedCheckpoint as error:
        raise UserError(
            f"{error} Copy it again from where it was made, or give another of its run's models."
        ) from error


def unpack(
    content: dict[str, Any], path: Path, *, trust_code: bool, to_resume: bool = False
) -> RunCheckpoint:
    """`to_resume` leaves LoRA's adapters unmerged, since merging cannot be undone exactly."""
    with reading(path):
        version, tensors, training = content[VERSION_KEY], content["tensors"], content["training"]
        lora = training.get("lora", {})
        if version == 1 and to_resume:
            for name, layer in lora.items():
                tensors[f"{name}.weight"] = layer.pop("weight")
        bundle = ModelBundle.unpack(content["header"], tensors, path, trust_code=trust_code)
        if version > 1 and not to_resume:
            for name, adapter in lora.items():
                weight = bundle.model.get_parameter(f"{name}.weight").detach()
                weight.copy_(merged(weight, **adapter))
        bundle = replace(
            bundle, step=training.get("step"), new_tokens=training.get("new_tokens", ())
        )
        return RunCheckpoint(bundle, training)


def read_content(path: Path, *, may_map: bool = True) -> dict[str, Any]:
    content, is_mapped = None, may_map and path.stat().st_size >= SMALLEST_MAPPED
    if not (damage := damage_in(path)):
        try:
            with suppress(pickle.UnpicklingError):
                content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_mapped)
        except DAMAGE as error:  # in a header that torch's reader heeds, and zipfile does not
            if is_out_of_memory(error):
                raise
            damage = first_line(error)
    if damage:
        raise DamagedCheckpoint(f"{path} is truncated or damaged ({damage}).")
    with reading(path):
        if not (isinstance(content, dict) and VERSION_KEY in content):
            raise UserError(
                "this checkpoint was not written by asrkit. Give one that `asrkit train` made, "
                "such as RUN_DIR/last.ckpt."
            )
        check_version(content[VERSION_KEY], FORMAT_VERSION)
    return content


def damage_in(path: Path) -> str | None:
    """`torch.load` does not compare the zip archive's checksums."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                for member in archive.infolist():
                    # torch leaves a tensor's memory unset if its member is flagged as a folder.
                    if member.compress_type != zipfile.ZIP_STORED or member.external_attr & 0x10:
                        return f"the header of {member.filename} is not as torch writes it"
                bad = archive.testzip()
        except (zipfile.BadZipFile, OSError, OverflowError, *DAMAGE):
            return "it is not a whole zip archive"
    return bad and f"{bad} fails its checksum"
