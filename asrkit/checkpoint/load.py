"""Open whatever a user gives as MODEL."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from asrkit.checkpoint.card import CARD, card_field
from asrkit.checkpoint.formats import BEST_MODEL, FORMATS, LAST_CHECKPOINT, LAST_MODEL
from asrkit.checkpoint.hub import TRIED_MODELS, Repository, is_repository_id
from asrkit.checkpoint.model_file import BaseModel, ModelBundle
from asrkit.errors import UserError

TOP = "top"
KINDS = (
    "Give an asrkit .safetensors file, a run's .ckpt file or folder, a .nemo file, a Transformers "
    "folder, or a Hugging Face id."
)


def load_bundle(model: str | os.PathLike[str], *, trust_code: bool = False) -> ModelBundle:
    if not (isinstance(model, str) and is_repository_id(model)):
        return load_path(Path(model).expanduser(), trust_code)
    path, base = fetch(model)
    bundle = load_path(path, trust_code)
    if base.license is None and bundle.base:
        base = replace(base, license=bundle.base.license)
    return replace(bundle, base=base)


def load_path(path: Path, trust_code: bool) -> ModelBundle:
    try:
        for model_format in FORMATS:
            if model_format.recognizes(path):
                return model_format.load(path, trust_code=trust_code)
        return load_path(best_in_run_folder(path), trust_code)
    except OSError as error:
        raise UserError(f"{error.filename or path}: {error.strerror or error}. {KINDS}") from error


def fetch(model: str) -> tuple[Path, BaseModel]:
    """From the cache if the model is whole there, without a word to the network."""
    name, _, revision = model.partition("@")
    with suppress(UserError):
        return fetch_from(Repository.cached(name, revision or None))
    try:
        return fetch_from(Repository.online(name, revision or None))
    except UserError as error:
        raise UserError(f"{model}: {error}") from error


def fetch_from(repository: Repository) -> tuple[Path, BaseModel]:
    # Before the weights, so that a cache which has those has the licence too.
    card = repository.fetch(CARD) if CARD in repository.files else None
    licence = card_field(card, "license") if card else TRIED_MODELS.get(repository.name)
    for model_format in FORMATS:
        if path := model_format.fetch(repository):
            return path, BaseModel(repository.name, licence)
    raise UserError(
        "it holds no .nemo file, Transformers model or model of asrkit's. Give another MODEL."
    )


def best_in_run_folder(folder: Path) -> Path:
    """A run that has never validated has no best model; its latest stands in."""
    for name in (BEST_MODEL, LAST_MODEL, LAST_CHECKPOINT):
        if (folder / name).is_file():
            return folder / name
    raise UserError(
        f"{folder}: this folder holds no {BEST_MODEL}, {LAST_CHECKPOINT} or config.json. {KINDS}"
    )


def top_file(run_dir: Path, step: int) -> Path:
    return run_dir / TOP / f"step-{step:07d}.safetensors"
