"""Open whatever a user gives as MODEL, through the extension point `ModelFormat`."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from asrkit.checkpoint import model_file, run_checkpoint
from asrkit.checkpoint.card import CARD, card_field
from asrkit.checkpoint.hub import TESTED_MODELS, Repository, is_repository_id
from asrkit.checkpoint.model_file import BEST_MODEL, BaseModel, ModelBundle
from asrkit.checkpoint.nemo import archive as nemo
from asrkit.checkpoint.run_models import LAST_CHECKPOINT, is_run_folder, model_of_run
from asrkit.checkpoint.transformers import folder as transformers
from asrkit.errors import UserError
from asrkit.files import expand_home
from asrkit.memory import is_out_of_memory, out_of_memory

KINDS = (
    "Give an asrkit .safetensors file, a run's .ckpt file or folder, a .nemo file, a Transformers "
    "folder, or a Hugging Face id."
)


class ModelFormat(Protocol):
    """A module with these functions. `export.formats.ExportFormat` is its saving side."""

    def recognizes(self, path: Path) -> bool:
        """Whether the file or folder claims to be of this format, whole or not."""

    def fetch(self, repository: Repository) -> Path | None:
        """Download what `load` needs, the weights last. None if the model is of another format."""

    def load(self, path: Path, *, trust_code: bool) -> ModelBundle:
        """The model on the CPU. Only with `trust_code` may it build classes outside asrkit."""


# In order of precedence. A .nemo file can hold two heads, where its Transformers copy has one.
FORMATS: list[ModelFormat] = [nemo, transformers, run_checkpoint, model_file]


def load_bundle(model: str | os.PathLike[str], *, trust_code: bool = False) -> ModelBundle:
    """Load a path in one of `FORMATS`, a run folder's best model, or a Hugging Face id."""
    if not (isinstance(model, str) and is_repository_id(model)):
        return load_path(Path(expand_home(model)), trust_code)
    path, base = fetch(model)
    bundle = load_path(path, trust_code)
    if base.license is None and bundle.base:
        base = replace(base, license=bundle.base.license)
    return replace(bundle, base=base)


def load_path(path: Path, trust_code: bool) -> ModelBundle:
    try:
        path = model_of_run(path) if is_run_folder(path) else path
        for model_format in FORMATS:
            if model_format.recognizes(path):
                return model_format.load(path, trust_code=trust_code)
    except (OSError, RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise UserError(f"{path}: {out_of_memory(error)}") from error
        if not isinstance(error, OSError):
            raise
        raise UserError(f"{error.filename or path}: {error.strerror or error}. {KINDS}") from error
    raise UserError(
        f"{path}: this folder holds no {BEST_MODEL}, {LAST_CHECKPOINT} or config.json. {KINDS}"
    )


def fetch(model: str) -> tuple[Path, BaseModel]:
    """A model that is whole in the cache is taken from there, with no network request."""
    name, _, revision = model.partition("@")
    with suppress(UserError):
        return fetch_from(Repository.cached(name, revision or None))
    try:
        return fetch_from(Repository.online(name, revision or None))
    except UserError as error:
        raise UserError(f"{model}: {error}") from error


def fetch_from(repository: Repository) -> tuple[Path, BaseModel]:
    # The card comes before the weights, so that a cache which has those has the licence too.
    card = repository.fetch(CARD) if CARD in repository.files else None
    licence = card_field(card, "license") if card else TESTED_MODELS.get(repository.name)
    for model_format in FORMATS:
        if path := model_format.fetch(repository):
            return path, BaseModel(repository.name, licence)
    raise UserError(
        "it holds no .nemo file, Transformers model or model of asrkit's. Give another MODEL."
    )


def is_transformers_folder(path: Path) -> bool:
    return transformers.recognizes(path) and not is_run_folder(path)
