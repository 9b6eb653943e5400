"""All that a transcript depends on, as a key under which to keep it."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from asrkit import __version__
from asrkit.data.records import Utterance
from asrkit.data.storage.paths import as_path, version_of
from asrkit.text.prompts.prompter import Prompter

if TYPE_CHECKING:
    from asrkit.inference.recognizer import Recognizer


@dataclass(frozen=True)
class Keys:
    """A row's text and place are not in its key, nor are the batch size and the devices."""

    settings: str
    prompter: Prompter

    @classmethod
    def of(cls, recognizer: "Recognizer") -> Self:
        bundle, decoding = recognizer.bundle, recognizer.decoding
        files = [bundle.path, decoding.lm, decoding.boost]
        if bundle.path and bundle.path.suffix == ".json":  # the index of sharded weights
            files += sorted(bundle.path.parent.glob("*.safetensors"))
        versions = [file_version(str(file)) for file in files if file]
        model = bundle.config, bundle.tokenizer.serialized, bundle.step, versions
        precision = recognizer.precision, recognizer.weight_type, recognizer.tf32
        settings = __version__, model, decoding, recognizer.method.timed, precision
        return cls(digest(settings), recognizer.prompter)

    def __call__(self, row: Utterance) -> str:
        place = row.audio, row.member, row.cell, row.cut, row.features
        part = row.offset, row.duration, row.to_end, row.channels, row.speed
        return digest((self.settings, place, part, self.prompter.prompts([row.fields])))


def file_version(path: str) -> str | None:
    """What changes with the file's content. None for a command, and for a file that is gone."""
    with suppress(OSError, ValueError):
        return digest(version_of(as_path(path)))
    return None


def digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=12).hexdigest()
