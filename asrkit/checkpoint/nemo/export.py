"""The `ExportFormat` of a `.nemo` file that NeMo's `restore_from` loads."""

import io
import logging
import os
import tarfile
from pathlib import Path
from typing import Any, BinaryIO

import regex
import yaml
from torch import Tensor

from asrkit.checkpoint.build import with_defaults
from asrkit.checkpoint.card import CARD, model_card
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.checkpoint.nemo import conditioning, export_canary
from asrkit.checkpoint.nemo.archive import CONFIG, IN_A_FOLDER, WEIGHTS
from asrkit.checkpoint.nemo.export_config import MODELS, nemo_config
from asrkit.checkpoint.nemo.tokenizer import NemoTokenizer, tokenizer_members
from asrkit.checkpoint.nemo.weights import nemo_name, stored_weights
from asrkit.checkpoint.obstacles import prompt_obstacles, uncommon_classes
from asrkit.checkpoint.tensor_file import torch_save
from asrkit.errors import UserError
from asrkit.files import atomic_folder, atomic_write, make_folder
from asrkit.nn.lora import merged_weights
from asrkit.text.aggregate import AggregateTokenizer
from asrkit.text.sentencepiece import CLOSING_MARKS, WORD_START

log = logging.getLogger(__name__)

reader, head_sets = "NeMo", [*MODELS]
# A piece that shows a word to start with punctuation, or a mark that only ever starts one.
STARTS_A_WORD = regex.compile(rf"(?<=^{WORD_START})\p{{P}}+|^[\p{{Ps}}\p{{Pi}}¿¡]")
USAGE = """
from nemo.collections.asr.models import ASRModel

model = ASRModel.restore_from({name!r})
print(model.transcribe([{audio}]{prompt})[0].text)
"""
READ_AUDIO = """import soundfile

# With an aggregate tokenizer, NeMo 3.0 transcribes only arrays, and not with a CTC head.
samples, _ = soundfile.read("call.wav", dtype="float32")  # at the model's sample rate
"""


def obstacles(bundle: ModelBundle) -> list[str]:
    if found := uncommon_classes(bundle.config):
        return found
    if not isinstance(bundle.tokenizer, NemoTokenizer):
        return [f"its tokenizer is {bundle.tokenizer.kind}, not SentencePiece or an aggregate"]
    config = with_defaults(bundle.config)
    if config["features"]["normalize"] == "fixed":
        found.append("features.normalize is fixed, not true or false")
    if config["encoder"]["global_tokens"] and not is_local_attention(config["encoder"]):
        found.append(
            "encoder.global_tokens needs to be 1, with one context that sees as far each way"
        )
    if "attention" in bundle.model.heads:
        return found + export_canary.obstacles(bundle)
    if bundle.model.conditioning is None:
        found += prompt_obstacles(bundle)
    elif bundle.model.transducer is None:
        found.append("it takes a language prompt, which NeMo gives only to a transducer")
    elif odd := [name for name in config["prompt"]["languages"] if "${" in name or name == "???"]:
        found.append(f"a config cannot list its language {odd[0]!r}")
    # NeMo puts the pieces into its config, where OmegaConf gives these a meaning.
    if odd := [piece for piece in bundle.tokenizer.pieces if "${" in piece or piece == "???"]:
        found.append(f"a config cannot list its piece {odd[0]!r}")
    return found


def is_local_attention(own: dict[str, Any]) -> bool:
    [[left, right], *others] = own["contexts"]
    return own["global_tokens"] == 1 and left == right > 0 and not (others or own["chunked"])


def save(bundle: ModelBundle, path: Path) -> None:
    """Write `path` if it ends in .nemo, or else a folder with the file and its card."""
    is_file = path.suffix == ".nemo"
    card = model_card(bundle, "nemo", usage(bundle, path.name if is_file else IN_A_FOLDER))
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


def usage(bundle: ModelBundle, name: str) -> str:
    """Python that has NeMo transcribe a file with the export called `name`."""
    if "attention" in bundle.model.heads:
        prompt = export_canary.transcribe_arguments(bundle)
    elif bundle.model.conditioning is not None:
        prompt = conditioning.transcribe_arguments(bundle.config["prompt"])
    elif isinstance(bundle.tokenizer, AggregateTokenizer):
        return READ_AUDIO + USAGE.format(name=name, audio="samples", prompt="")
    else:
        prompt = ""
    return USAGE.format(name=name, audio='"call.wav"', prompt=prompt)


def warn_of_other_text(bundle: ModelBundle) -> None:
    if bundle.model.features.reflect:
        log.warning(
            "This model mirrors the audio at its edges, as NeMo did before 2.5. Later versions "
            "add silence there, so their text may differ a little."
        )
    tokenizer = bundle.tokenizer
    assert isinstance(tokenizer, NemoTokenizer)
    if "attention" in bundle.model.heads:
        attaches = tokenizer.attaches_punctuation
        export_canary.warn_of_differences(bundle, attaches_punctuation=attaches)
        return
    if isinstance(tokenizer, AggregateTokenizer) and bundle.model.ctc is not None:
        log.warning(
            "With an aggregate tokenizer, NeMo 3.0 cannot turn a CTC head's tokens into text. Its "
            "`transcribe` fails for that head, as it does for its own files."
        )
    marks = sorted({mark for piece in tokenizer.pieces for mark in STARTS_A_WORD.findall(piece)})
    if tokenizer.attaches_punctuation:
        marks = [mark for mark in marks if not CLOSING_MARKS.fullmatch(mark)]
    if marks:
        log.warning(
            f"This model can start a word with punctuation ({' '.join(marks[:5])}). NeMo drops the "
            "space before it, so its text will differ there."
        )


def write_archive(bundle: ModelBundle, card: str, file: BinaryIO) -> None:
    weights = stored_weights(merged_weights(bundle.model), with_defaults(bundle.config), nemo_name)
    if "attention" in bundle.model.heads:
        weights = export_canary.in_nemos_shape(weights, bundle)
    write_weights(weights, file)
    config = yaml.safe_dump(nemo_config(bundle), sort_keys=False, allow_unicode=True)
    tokenizer = bundle.tokenizer
    if bundle.model.conditioning is not None and isinstance(tokenizer, NemoTokenizer):
        tokenizer = conditioning.with_language_tags(tokenizer, written=True)
    members = {CONFIG: config.encode(), CARD: card.encode(), **tokenizer_members(tokenizer)}
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, content in members.items():
            tar.addfile(header(name, len(content)), io.BytesIO(content))


def write_weights(weights: dict[str, Tensor], file: BinaryIO) -> None:
    """Write a tar's first member by hand: `tarfile` wants its size first, and so a whole copy."""
    file.seek(tarfile.BLOCKSIZE)
    torch_save(weights, file)
    size = file.tell() - tarfile.BLOCKSIZE
    file.write(bytes(-size % tarfile.BLOCKSIZE))
    file.seek(0)
    file.write(header(WEIGHTS, size).tobuf(tarfile.GNU_FORMAT))  # one block, whatever the size
    file.seek(0, os.SEEK_END)


def header(name: str, size: int) -> tarfile.TarInfo:
    member = tarfile.TarInfo(f"./{name}")
    member.size = size
    return member
