"""All that a transcript depends on, as a key under which to keep it."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from asrkit import __version__
from asrkit.data.records import Utterance
from asrkit.data.source_files import audio_files
from asrkit.data.storage.paths import as_path, version_of
from asrkit.data.storage.shards import in_threads
from asrkit.text.prompts.prompter import Prompter
from asrkit.urls import is_url

if TYPE_CHECKING:
    from asrkit.inference.recognizer import Recognizer


@dataclass(frozen=True)
class Keys:
    """A row's text and place are not in its key, nor are the batch size and the devices."""

    settings: str  # with which every key starts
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

    def __call__(self, rows: Sequence[Utterance]) -> list[str]:
        sources = [*map(audio_files, rows)]
        files = [*{file for own in sources for file in own}]
        each = in_threads if any(map(is_url, files)) else map
        versions = dict(zip(files, each(file_version, files), strict=True))
        return [
            self.settings + digest((self.inputs(row), [versions[file] for file in own]))
            for row, own in zip(rows, sources, strict=True)
        ]

    def inputs(self, row: Utterance) -> tuple[object, ...]:
        place = row.direct_audio, row.member, row.cell, row.cut, row.features
        part = row.offset, row.duration, row.to_end, row.channels, row.speed
        return place, part, self.prompter.prompts([row.fields])


def file_version(path: str) -> tuple[int, object] | None:
    """What changes with the file's content, if there is such a file."""
    with suppress(OSError, ValueError):
        if (file := as_path(path)).is_file():
            return version_of(file)
    return None


def digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()
