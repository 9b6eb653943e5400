"""Write a `.nemo` file that NeMo's `restore_from` loads."""

import io
import logging
import os
import tarfile
import unicodedata
from pathlib import Path
from typing import BinaryIO

import torch
import yaml
from torch import Tensor

from asrkit.checkpoint.build import with_defaults
from asrkit.checkpoint.card import CARD
from asrkit.checkpoint.export_card import model_card
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.checkpoint.nemo.archive import CONFIG, WEIGHTS
from asrkit.checkpoint.nemo.export_config import TOKENIZER_FILES, nemo_config
from asrkit.checkpoint.nemo.weights import nemo_name, stored_weights
from asrkit.errors import UserError
from asrkit.files import atomic_folder, atomic_write, make_folder
from asrkit.nn.lora import merged_weights
from asrkit.text.sentencepiece import WORD_START, SentencePieceTokenizer

log = logging.getLogger(__name__)

SUFFIX, IN_A_FOLDER = ".nemo", "model.nemo"
USAGE = """
from nemo.collections.asr.models import ASRModel

model = ASRModel.restore_from({name!r})
print(model.transcribe(["call.wav"])[0].text)
"""


def write_nemo(bundle: ModelBundle, path: Path) -> None:
    """To the file `path` if it is named so, else to a folder with the card beside the file."""
    is_file = path.suffix == SUFFIX
    card = model_card(bundle, "nemo", USAGE.format(name=path.name if is_file else IN_A_FOLDER))
    if not is_file:
        with atomic_folder(path) as folder, (folder / IN_A_FOLDER).open("wb") as file:
            write_archive(bundle, card, file)
            (folder / CARD).write_bytes(card.encode())
    elif path.exists():
        raise UserError(f"{path}: this exists already. Give a new name.")
    else:
        make_folder(path.parent)
        with atomic_write(path) as target:
            write_archive(bundle, card, target)
    warn_of_other_text(bundle)


def warn_of_other_text(bundle: ModelBundle) -> None:
    if bundle.model.features.reflect:
        log.warning(
            "This model mirrors the audio at its edges, as NeMo did before 2.5. Later versions "
            "add silence there, so their text may differ a little."
        )
    tokenizer = bundle.tokenizer
    marks = [
        piece[1:]
        for piece in tokenizer.pieces
        if piece[0] == WORD_START and len(piece) > 1 and unicodedata.category(piece[1])[0] == "P"
    ]
    if marks and not tokenizer.attaches_punctuation:
        log.warning(
            f"This model can start a word with punctuation ({' '.join(marks[:5])}). NeMo drops the "
            "space before it, so its text will differ there."
        )


def write_archive(bundle: ModelBundle, card: str, file: BinaryIO) -> None:
    weights = stored_weights(merged_weights(bundle.model), with_defaults(bundle.config), nemo_name)
    write_weights(weights, file)
    config = yaml.safe_dump(nemo_config(bundle), sort_keys=False, allow_unicode=True)
    members = {CONFIG: config.encode(), CARD: card.encode(), **tokenizer_files(bundle.tokenizer)}
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, content in members.items():
            tar.addfile(header(name, len(content)), io.BytesIO(content))


def write_weights(weights: dict[str, Tensor], file: BinaryIO) -> None:
    """As a tar's first member. `tarfile` wants its size first, and so a copy of it all."""
    file.seek(tarfile.BLOCKSIZE)
    try:
        torch.save(weights, file)
    except RuntimeError as error:  # on a full disk, from closing the archive that it left open
        raise error.__context__ or error from None
    size = file.tell() - tarfile.BLOCKSIZE
    file.write(bytes(-size % tarfile.BLOCKSIZE))
    file.seek(0)
    file.write(header(WEIGHTS, size).tobuf(tarfile.GNU_FORMAT))  # one block, whatever the size
    file.seek(0, os.SEEK_END)


def header(name: str, size: int) -> tarfile.TarInfo:
    member = tarfile.TarInfo(f"./{name}")
    member.size = size
    return member


def tokenizer_files(tokenizer: SentencePieceTokenizer) -> dict[str, bytes]:
    """NeMo takes the ids from the model, and only requires the two lists to exist."""
    pieces = tokenizer.proto().pieces
    contents = {
        "model_path": tokenizer.serialized,
        "vocab_path": "".join(f"{piece.piece}\n" for piece in pieces).encode(),
        "spe_tokenizer_vocab": "".join(f"{x.piece}\t{x.score:g}\n" for x in pieces).encode(),
    }
    return {TOKENIZER_FILES[key]: content for key, content in contents.items()}
