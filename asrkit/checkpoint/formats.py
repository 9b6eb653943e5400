"""The formats that a MODEL can have."""

from contextlib import suppress
from pathlib import Path
from typing import Protocol

from safetensors import SafetensorError

from asrkit.checkpoint.hub import TRIED_MODELS, Repository
from asrkit.checkpoint.model_file import HEADER_KEY, ModelBundle, read_model_file
from asrkit.checkpoint.nemo.archive import read_nemo
from asrkit.checkpoint.nemo.export import IN_A_FOLDER, write_nemo
from asrkit.checkpoint.nemo.export_config import nemo_obstacles
from asrkit.checkpoint.run_checkpoint import read_run_checkpoint
from asrkit.checkpoint.tensor_file import read_metadata
from asrkit.checkpoint.transformers.export import transformers_obstacles, write_transformers
from asrkit.checkpoint.transformers.folder import (
    CONFIG,
    TOKENIZER,
    WEIGHTS,
    Files,
    read_transformers,
)
from asrkit.errors import UserError

BEST_MODEL = "best.safetensors"
LAST_MODEL = "last.safetensors"
LAST_CHECKPOINT = "last.ckpt"


class ModelFormat(Protocol):
    def recognizes(self, path: Path) -> bool:
        """Whether the file or folder claims to be of this format, whole or not."""

    def fetch(self, repository: Repository) -> Path | None:
        """Download what `load` needs, the weights last. None if the model is of another format."""

    def load(self, path: Path, *, trust_code: bool) -> ModelBundle: ...


class ExportFormat(Protocol):
    """The saving side of a format, where that is offered."""

    @property
    def most_heads(self) -> int: ...

    def obstacles(self, bundle: ModelBundle) -> list[str]:
        """All that keeps the format from holding the model, each in a few words."""

    def save(self, bundle: ModelBundle, path: Path) -> None:
        """Write a model that has no obstacles. Nothing appears at `path` unless it is whole."""


class Nemo:
    most_heads = 2

    def recognizes(self, path: Path) -> bool:
        if path.is_dir():
            return (path / IN_A_FOLDER).is_file() and not is_run_folder(path)
        is_named = path.name.endswith((".nemo", ".tgz", ".tar.gz"))
        return is_named or first_bytes(path)[257:262] == b"ustar"

    def fetch(self, repository: Repository) -> Path | None:
        if repository.name in TRIED_MODELS and WEIGHTS in repository.files:
            return None
        namesake = f"{repository.name.partition('/')[2]}.nemo"
        if namesake in repository.files:
            return repository.fetch(namesake)
        found = sorted(name for name in repository.files if name.endswith(".nemo"))
        if len(found) > 1:
            raise UserError(
                f"it holds several models: {', '.join(found)}. Fetch one with `hf download "
                f"{repository.name} FILE`, and give its path."
            )
        return repository.fetch(found[0]) if found else None

    def load(self, path: Path, *, trust_code: bool) -> ModelBundle:
        return read_nemo(path / IN_A_FOLDER if path.is_dir() else path)

    def obstacles(self, bundle: ModelBundle) -> list[str]:
        return nemo_obstacles(bundle)

    def save(self, bundle: ModelBundle, path: Path) -> None:
        write_nemo(bundle, path)


class Transformers:
    most_heads = 1

    def recognizes(self, path: Path) -> bool:
        return (path / CONFIG).is_file() and not is_run_folder(path)

    def fetch(self, repository: Repository) -> Path | None:
        if CONFIG not in repository.files or repository.files & {BEST_MODEL, LAST_MODEL}:
            return None
        files = Files(repository.files, repository.fetch)
        kind = files.json(CONFIG, "its config").get("model_type")
        if kind is None or str(kind).startswith("nemo-conformer"):  # as an ONNX export has it
            return None
        if repository.snapshot:  # nothing will be downloaded, and `load` checks the rest
            files.feature_extractor()
            files.require(TOKENIZER, "its tokenizer")
        else:
            files.describe()
        for shard in files.shards():
            repository.fetch(shard)
        return repository.fetch(CONFIG).parent

    def load(self, path: Path, *, trust_code: bool) -> ModelBundle:
        return read_transformers(path)

    def obstacles(self, bundle: ModelBundle) -> list[str]:
        return transformers_obstacles(bundle)

    def save(self, bundle: ModelBundle, path: Path) -> None:
        write_transformers(bundle, path)


class Checkpoint:
    """A run's `last.ckpt`."""

    def recognizes(self, path: Path) -> bool:
        return not path.is_dir() and first_bytes(path).startswith(b"PK\x03\x04")

    def fetch(self, repository: Repository) -> Path | None:
        return None  # it is for resuming, and nobody publishes it

    def load(self, path: Path, *, trust_code: bool) -> ModelBundle:
        return read_run_checkpoint(path, trust_code=trust_code).bundle


class Asrkit:
    """asrkit's own model file. It takes any file that the others leave, and says what is wrong."""

    def recognizes(self, path: Path) -> bool:
        return not path.is_dir()

    def fetch(self, repository: Repository) -> Path | None:
        for name in (BEST_MODEL, WEIGHTS, LAST_MODEL):
            if name not in repository.files:
                continue
            # Other libraries use one of these names, and a cache may lack the rest of their files.
            with suppress(SafetensorError):
                if HEADER_KEY in read_metadata(path := repository.fetch(name)):
                    return path
        return None

    def load(self, path: Path, *, trust_code: bool) -> ModelBundle:
        return read_model_file(path, trust_code=trust_code)


# In order of precedence. A .nemo file can hold two heads, where its Transformers copy has one.
FORMATS: tuple[ModelFormat, ...] = (Nemo(), Transformers(), Checkpoint(), Asrkit())


def is_run_folder(path: Path) -> bool:
    return any((path / name).exists() for name in (BEST_MODEL, LAST_MODEL, LAST_CHECKPOINT))


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)
