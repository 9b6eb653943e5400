"""A corpus with random access, packed so that its size costs little memory."""

import functools
import hashlib
import json
import os.path
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Protocol, Self, SupportsIndex

import numpy as np

from asrkit.data.records import Utterance

COLUMNS = np.dtype(
    [
        ("end", "<i8"),  # of the row in the blob
        ("duration", "<f8"),
        ("offset", "<f8"),
        ("characters", "<i4"),
        ("shard", "<i4"),  # the number of the tar that holds its audio, or NO_SHARD
        ("id_hash", "S8"),
        ("audio_hash", "S8"),
    ]
)
NO_SHARD = -1
_pack_columns = struct.Struct("<qddii8s8s").pack
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Blob(Protocol):
    def __getitem__(self, span: slice, /) -> bytes: ...


@dataclass(frozen=True, eq=False)
class Corpus:
    """Loader workers share its arrays, whereas each would copy a list of Python objects."""

    path: str  # as the user gave it
    columns: np.ndarray  # (N,) of COLUMNS: what planning and checking need of every row
    blob: Blob  # each utterance as a JSON array; a large corpus's stays on disk
    fingerprint: str  # of the durations and texts, wherever the audio lives
    alphabet_rows: list[int]  # a few rows that hold every character between them

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def durations(self) -> np.ndarray:
        return self.columns["duration"]

    def __getitem__(self, row: SupportsIndex) -> Utterance:
        row = range(len(self))[row]  # checks the bounds, and counts a negative row from the end
        ends = self.columns["end"]
        packed = self.blob[int(ends[row - 1]) if row else 0 : int(ends[row])]
        fields = json.loads(packed.decode(errors="surrogatepass"))
        return Utterance._make(tuple(field) if type(field) is list else field for field in fields)

    def __iter__(self) -> Iterator[Utterance]:
        return (self[row] for row in range(len(self)))

    def texts(self) -> Iterator[str]:
        return (utterance.text for utterance in self)

    @classmethod
    def pack(cls, path: str, utterances: Iterable[Utterance], blob_file: IO[bytes]) -> Self:
        """Write the rows to `blob_file`. The result's blob is empty, for the caller to supply."""
        columns, digest, end = bytearray(), hashlib.sha256(), 0
        alphabet: set[str] = set()
        alphabet_rows: list[int] = []
        shards: dict[str, int] = {}
        real_folder = functools.lru_cache(4096)(os.path.realpath)
        for row, utterance in enumerate(utterances):
            text, member = utterance.text, utterance.member
            # File names may be any bytes.
            end += blob_file.write(_to_json(utterance).encode(errors="surrogatepass"))
            folder, _, name = utterance.audio.rpartition("/")
            columns += _pack_columns(
                end,
                utterance.duration,
                utterance.offset,
                len(text),
                shards.setdefault(utterance.audio, len(shards)) if member else NO_SHARD,
                short_hash(utterance.unique_id),
                short_hash(f"{real_folder(folder)}/{name}{member}{utterance.channels or (0,)}"),
            )
            digest.update(f"{utterance.duration:.2f} {text}\n".encode())
            if not alphabet.issuperset(text):
                alphabet.update(text)
                alphabet_rows.append(row)
        return cls(path, np.frombuffer(columns, COLUMNS), b"", digest.hexdigest(), alphabet_rows)


def short_hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
