"""A corpus with random access, packed so that its size costs little memory."""

import functools
import hashlib
import io
import marshal
import os.path
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO, Protocol, Self, SupportsIndex

import numpy as np

from asrkit.data.records import Problem, Skipped, Utterance
from asrkit.data.storage.shards import Shard, in_threads

COLUMNS = np.dtype(
    [
        ("end", "<i8"),  # of the row in the blob
        ("duration", "<f8"),
        ("offset", "<f8"),
        ("characters", "<i4"),
        ("shard", "<i4"),  # the number of its tar or Parquet row group, or NO_SHARD
        ("id_hash", "S8"),
        ("audio_hash", "S8"),
    ]
)
NO_SHARD = -1
_pack_columns = struct.Struct("<qddii8s8s").pack


class Blob(Protocol):
    def __getitem__(self, span: slice, /) -> bytes: ...


@dataclass(frozen=True, eq=False)
class Corpus:
    """Utterances packed in arrays, which loader workers share. Each would copy Python objects."""

    path: str  # as the user gave it
    columns: np.ndarray  # (N,) of COLUMNS: what planning and checking need of every row
    blob: Blob  # each utterance as a marshalled tuple; a large corpus's stays on disk
    fingerprint: str  # of the durations and texts alone; stored runs are resumed by it
    alphabet_rows: list[int]  # a few rows that hold every character between them
    skipped: int  # rows that were marked to be left out

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def durations(self) -> np.ndarray:
        return self.columns["duration"]

    @functools.cached_property
    def shards(self) -> list[Shard]:
        """By their numbers in the column `shard`."""
        numbers, rows = np.unique(self.columns["shard"], return_index=True)
        firsts = (self[row] for row in rows[numbers != NO_SHARD])
        return [Shard(utterance.audio, utterance.cell) for utterance in firsts]

    @functools.cached_property
    def shard_sizes(self) -> np.ndarray:
        return np.array(in_threads(Shard.size, self.shards), np.float64)

    def __getitem__(self, row: SupportsIndex) -> Utterance:
        row = range(len(self))[row]  # checks the bounds, and counts a negative row from the end
        ends = self.columns["end"]
        packed = self.blob[int(ends[row - 1]) if row else 0 : int(ends[row])]
        return Utterance._make(marshal.loads(packed))

    def __iter__(self) -> Iterator[Utterance]:
        return (self[row] for row in range(len(self)))

    @classmethod
    def of(cls, utterances: Iterable[Utterance]) -> Self:
        with io.BytesIO() as blob:
            return replace(cls.join("", [Block(utterances)], blob), blob=blob.getvalue())

    @classmethod
    def join(cls, path: str, blocks: Iterable["Block"], blob_file: IO[bytes]) -> Self:
        """Write the rows to `blob_file`. The result's blob is empty, for the caller to supply."""
        columns, digest, end, skipped = bytearray(), hashlib.sha256(), 0, 0
        first_rows: dict[str, int] = {}
        shards: dict[object, int] = {}
        for block in blocks:
            own = np.frombuffer(block.columns, COLUMNS)
            own["end"] += end
            numbers = [shards.setdefault(shard, len(shards)) for shard in block.shards]
            own["shard"] = np.array([*numbers, NO_SHARD])[own["shard"]]
            for character, row in block.first_rows.items():
                first_rows.setdefault(character, len(columns) // COLUMNS.itemsize + row)
            columns += block.columns
            end += blob_file.write(block.blob)
            digest.update(block.content)
            skipped += block.skipped
        alphabet_rows = sorted(set(first_rows.values()))
        summary = digest.hexdigest(), alphabet_rows, skipped
        return cls(path, np.frombuffer(columns, COLUMNS), b"", *summary)


class Block:
    """Consecutive rows of a corpus, packed on their own so that processes can share the work."""

    def __init__(self, items: Iterable[Utterance | Problem]) -> None:
        self.blob, self.columns, self.content = bytearray(), bytearray(), bytearray()
        self.problems: list[Problem] = []
        self.skipped = 0
        self.shards: dict[object, int] = {}
        self.first_rows: dict[str, int] = {}  # of each character
        alphabet: set[str] = set()
        known_ascii = b""  # bytes are searched far faster than a set
        real_folder = functools.cache(os.path.realpath)
        for row, item in enumerate(items):
            if isinstance(item, Problem):
                if isinstance(item, Skipped):
                    self.skipped += 1
                else:
                    self.problems.append(item)
                continue
            text, part = item.text, item.member or item.cell or item.cut or item.features
            shard = (item.audio, item.cell and item.cell[1]) if item.member or item.cell else None
            self.blob += marshal.dumps(item[:])  # in a fifth of JSON's time
            folder, _, name = item.audio.rpartition("/")
            self.columns += _pack_columns(
                len(self.blob),
                item.duration,
                item.offset,
                len(text),
                self.shards.setdefault(shard, len(self.shards)) if shard else NO_SHARD,
                short_hash(item.unique_id),
                short_hash(f"{real_folder(folder)}/{name}{part}{item.channels or (0,)}"),
            )
            self.content += f"{item.duration:.2f} {text}\n".encode()
            if text.encode().translate(None, known_ascii) and not alphabet.issuperset(text):
                self.first_rows |= dict.fromkeys(set(text) - alphabet, row)
                alphabet.update(text)
                known_ascii = bytes(byte for byte in range(128) if chr(byte) in alphabet)

    def __len__(self) -> int:
        return len(self.columns) // COLUMNS.itemsize


def short_hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
