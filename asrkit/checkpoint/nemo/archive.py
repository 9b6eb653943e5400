"""NeMo's `ModelFormat`: a `.nemo` file is a tar, perhaps gzipped, that is read in place."""

import io
import logging
import pickle
import posixpath
import re
import shutil
import tarfile
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import torch
import yaml
from torch import Tensor

from asrkit.checkpoint.build import model_with_weights
from asrkit.checkpoint.foreign_config import FETCH_AGAIN, damaged
from asrkit.checkpoint.hub import TESTED_MODELS, Repository
from asrkit.checkpoint.model_file import BaseModel, ModelBundle, refuse_expanded_tensors
from asrkit.checkpoint.nemo import canary, conditioning
from asrkit.checkpoint.nemo.config import CANARY, OWN_SECTION, Section, translate
from asrkit.checkpoint.nemo.tokenizer import has_characters, read_tokenizer
from asrkit.checkpoint.nemo.weights import add_unknown_token, nemo_name, translate_weights
from asrkit.errors import UserError, first_line
from asrkit.limits import MAX_SYMBOLS_PER_STEP
from asrkit.memory import is_out_of_memory
from asrkit.plain_yaml import FAST_LOADER, load_yaml
from asrkit.plain_yaml import LARGEST_FILE as LARGEST_CONFIG
from asrkit.settings import construct, flatten
from asrkit.text.sentencepiece import LARGEST_FILE, SentencePieceTokenizer

log = logging.getLogger(__name__)

CONFIG, WEIGHTS, IN_A_FOLDER = "model_config.yaml", "model_weights.ckpt", "model.nemo"
MAX_MEMBERS, MAX_COMPRESSION = 1000, 50
PADDING = 2**24  # bytes; weights hardly compress, but the rest of a small archive does


def recognizes(path: Path) -> bool:
    if path.is_dir():
        return (path / IN_A_FOLDER).is_file()
    with path.open("rb") as file:
        return path.name.endswith((".nemo", ".tgz", ".tar.gz")) or file.read(262)[257:] == b"ustar"


def fetch(repository: Repository) -> Path | None:
    if repository.name in TESTED_MODELS and "model.safetensors" in repository.files:
        return None
    found = sorted(name for name in repository.files if name.endswith(".nemo"))
    if (namesake := f"{repository.name.partition('/')[2]}.nemo") in found:
        return repository.fetch(namesake)
    if len(found) > 1:
        raise UserError(
            f"it holds several models: {', '.join(found)}. Fetch one with `hf download "
            f"{repository.name} FILE`, and give its path."
        )
    return repository.fetch(found[0]) if found else None


def load(path: Path, *, trust_code: bool) -> ModelBundle:
    path = path / IN_A_FOLDER if path.is_dir() else path
    limit = MAX_COMPRESSION * path.stat().st_size + PADDING

    class Member(tarfile.TarInfo):
        def _proc_member(self, tar: tarfile.TarFile) -> Any:
            """tarfile's hook for subclasses. It reads a long name or a pax header whole."""
            _refuse_expanding(self.offset + self.size, limit)
            return super()._proc_member(tar)  # type: ignore[misc]

    try:
        with tarfile.open(path, tarinfo=Member) as tar:
            return _read(_Archive(tar, limit), path)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"{path}: its config, tokenizer and weights do not make a model: {first_line(error)}. "
            "Save it again from NeMo."
        ) from error
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        raise damaged(f"{path}: it is truncated, damaged or not a .nemo file", error) from error


def _read(archive: "_Archive", path: Path) -> ModelBundle:
    nemo = Section(archive.config(), "")
    config, dropped = translate(nemo)
    tokenizer = read_tokenizer(nemo, archive.tokenizer)
    own = Section(nemo.get(OWN_SECTION) or {}, f"{OWN_SECTION}.")
    if is_canary := nemo.get("target").endswith(CANARY):
        config |= canary.translate(nemo, own, tokenizer)
        if canary.TIMESTAMPS_WEIGHTS in archive.members:
            dropped.append(canary.TIMESTAMPS_MODEL)
    if prompted := conditioning.translate(nemo, own):
        config |= prompted
        tokenizer = conditioning.with_language_tags(tokenizer, written=False)
    refuse_expanded_tensors(weights := archive.weights())
    not_finite = [name for name, x in weights.items() if not _is_finite(x)]
    if is_canary:
        canary.take_implied_tensors(weights, config["attention"], len(tokenizer))
    weights = translate_weights(weights, config, len(tokenizer) - has_characters(nemo), nemo_name)
    if not_finite:
        raise ValueError(f"tensor {not_finite[0]} is not finite")
    if has_characters(nemo):
        add_unknown_token(weights, tokenizer.unknown_id)
    model = model_with_weights(config, len(tokenizer), weights, trust_code=False)
    limit = flatten(nemo.values).get("decoding.greedy.max_symbols")
    if isinstance(limit, int) and limit < MAX_SYMBOLS_PER_STEP:
        log.warning(
            f"{path}: decoding.greedy.max_symbols is {limit}, but asrkit's search allows "
            f"{MAX_SYMBOLS_PER_STEP} tokens a frame, so its text may differ from NeMo's."
        )
    if is_canary:
        canary.warn_of_length_penalty(nemo, path)
    # NeMo drops the space before punctuation, except in a Canary's text.
    if own.get("attaches_punctuation", not is_canary, bool):
        tokenizer = tokenizer.attaching_punctuation()
    stored = own.get("base", {"name": path.stem})  # NeMo's own files name no licence
    base = construct(BaseModel, stored, f"{OWN_SECTION}.base") if stored else None
    return ModelBundle(
        model.eval(), tokenizer, config, _longest_utterance(nemo), dropped, base=base, path=path
    )


def _refuse_expanding(size: int, limit: int) -> None:
    if size > limit:
        raise UserError(
            f"it expands to over {limit // 2**20:,} MiB, more than {MAX_COMPRESSION} times its "
            "size, which no model does. Get the model from a source that you trust."
        )


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.is_meta and bool(tensor.sum(dtype=torch.float32).isfinite())


def _longest_utterance(nemo: Section) -> float | None:
    data = nemo.values.get("train_ds")
    seconds = data.get("max_duration") if isinstance(data, dict) else None
    return seconds if isinstance(seconds, int | float) and 1 <= seconds <= 3600 else None


class _Archive:
    def __init__(self, tar: tarfile.TarFile, limit: int) -> None:
        self.tar, self.limit = tar, limit
        self.members = {}
        for number, member in enumerate(tar):
            if number == MAX_MEMBERS:
                raise UserError(f"it has over {MAX_MEMBERS} members, so it is not a model.")
            _refuse_expanding(member.offset + member.size, limit)  # a pax header may give the size
            if member.isfile():
                self.members[posixpath.normpath(member.name)] = member

    def open(self, name: str, what: str, limit: int | None = None) -> IO[bytes]:
        # Old files name their tokenizer by the path that it had where they were made.
        member = self.members.get(posixpath.basename(name))
        if member is None:
            raise UserError(f"its {what}, {name}, is not in the archive. {FETCH_AGAIN}")
        if limit is not None and member.size > limit:
            raise UserError(f"its {what} is over {limit // 2**20} MiB, which no model's is.")
        file = self.tar.extractfile(member)
        assert file is not None
        return file

    def config(self) -> Any:
        try:
            return load_yaml(self.open(CONFIG, "config", LARGEST_CONFIG).read(), FAST_LOADER)
        except yaml.YAMLError as error:
            raise damaged(f"its {CONFIG} is not plain YAML", error) from error

    def tokenizer(self, name: str) -> SentencePieceTokenizer:
        try:
            serialized = self.open(name, "tokenizer", LARGEST_FILE).read()
            return SentencePieceTokenizer.from_foreign(serialized)
        except ValueError as error:
            raise damaged(f"its tokenizer, {name}, is damaged", error) from error

    def weights(self) -> dict[str, Tensor]:
        file = self.open(WEIGHTS, "weights")
        if not isinstance(self.tar.fileobj, io.BufferedReader):
            # torch seeks back and forth, and each step back would decompress from the start.
            compressed, file = file, io.BytesIO()
            shutil.copyfileobj(compressed, file)
        try:
            if zipfile.is_zipfile(file):  # torch inflates each member to the size that it claims
                members = zipfile.ZipFile(file).infolist()
                _refuse_expanding(sum(member.file_size for member in members), self.limit)
            file.seek(0)
            with warnings.catch_warnings(action="ignore"):  # about pickle protocols
                content = torch.load(file, "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            raise UserError(
                f"its {WEIGHTS} is a pickle of more than tensors{f' ({named[1]})' if named else ''}"
                ", and loading that would run code. Nothing has been run. Get the model from a "
                "source that you trust."
            ) from error
        except Exception as error:  # a pickle can make torch's own functions raise anything
            if isinstance(error, UserError) or is_out_of_memory(error):
                raise
            raise damaged(f"its {WEIGHTS} is damaged", error) from error
        if not isinstance(content, dict) or not all(
            isinstance(name, str) and isinstance(x, Tensor) for name, x in content.items()
        ):
            raise UserError(f"its {WEIGHTS} is not a table of tensors. Save it again from NeMo.")
        return content
