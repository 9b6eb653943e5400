"""Audio inside Parquet files, which can only be decoded a row group at a time.

So a node unpacks each row group once, into its cache: the rows' bytes, then their offsets
from the last to the first.
"""

import io
import logging
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, BinaryIO

from asrkit.data.records import Cell, RowError
from asrkit.data.storage import remote
from asrkit.data.storage.cache import current_cache, entry_name
from asrkit.data.storage.paths import RemotePath, as_path, version_of
from asrkit.data.storage.spans import open_span
from asrkit.errors import UserError, first_line
from asrkit.urls import store_of

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

log = logging.getLogger(__name__)

MAGIC = b"PAR1"  # at the start and at the end
_OFFSET, _BOUNDS = struct.Struct("<q"), struct.Struct("<qq")
_TRAILER_BYTES = 8  # the length of the footer, and MAGIC
_ROWS_AT_ONCE = 4  # so that the decoded bytes stay in the CPU's cache
_FOOTERS_KEPT = 256
_serves_ranges: dict[str, bool] = {}  # by web server


@contextmanager
def open_parquet(path: str) -> Iterator["ParquetFile"]:
    """Of a file at a URL, only what is read is fetched. The file's faults raise `RowError`."""
    pyarrow = _pyarrow(path)
    try:
        with _open_bytes(path) as file:
            footer = _footer(path, version_of(as_path(path)))
            # Without a buffer, pyarrow asks for each column of a row group once, and whole.
            yield pyarrow.parquet.ParquetFile(file, metadata=footer, pre_buffer=False)
    except (OSError, pyarrow.ArrowException) as error:
        if getattr(error, "errno", None):
            raise
        _require_unchanged(path)
        cause = f"{path} is truncated or damaged, or is not Parquet ({first_line(error)})"
        raise RowError(f"{cause}. Copy it again.") from error


def cells_of(file: "ParquetFile", column: str, group: int) -> list[Cell]:
    """One for each row of the row group. `column` is dotted, as `audio.bytes`. No audio is read."""
    described = file.metadata.row_group(group)
    for chunk in map(described.column, range(described.num_columns)):
        if chunk.path_in_schema == column:
            size = chunk.total_uncompressed_size
            return [(column, group, row, size) for row in range(described.num_rows)]
    raise RowError(f"there is no column {column}. Check the file.")


def open_cell(path: str, cell: Cell) -> BinaryIO:
    file = open_row_group(path, cell)
    file.seek(-_BOUNDS.size - _OFFSET.size * cell[2], os.SEEK_END)
    end, start = _BOUNDS.unpack(file.read(_BOUNDS.size))
    return open_span(file, start, end)


def open_row_group(path: str, cell: Cell, *, ahead: bool = False) -> BinaryIO:
    column, group, _, size = cell
    write = partial(_unpack, path, column, group)
    return current_cache().open(cache_name(path, cell), size, write, ahead=ahead)


def cache_name(path: str, cell: Cell) -> str:
    return entry_name(".rows", path, version_of(as_path(path)), cell[:2])


def _unpack(path: str, column: str, group: int, out: BinaryIO) -> None:
    bounds = [0]
    for value in _values(path, column, group):
        bounds.append(bounds[-1] + out.write(value.as_buffer() or b""))
    _require_unchanged(path)
    out.write(b"".join(map(_OFFSET.pack, reversed(bounds))))


def _require_unchanged(path: str) -> None:
    if isinstance(location := as_path(path), RemotePath):
        remote.require_unchanged(path, location.entry())


def _values(path: str, column: str, group: int) -> Iterator[Any]:
    try:
        with open_parquet(path) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, [group], [column], use_threads=False):
                values = batch.column(0)
                yield from values.flatten()[0] if values.type.num_fields else values
    except FileNotFoundError:
        raise
    except OSError as error:  # or the cache would take it for a fault of its own
        raise RowError(f"cannot read {path} ({error.strerror}). Check its permissions.") from error


@lru_cache(_FOOTERS_KEPT)
def _footer(path: str, version: object) -> Any:
    """pyarrow itself would fetch the last 64 KiB, with whatever audio is in them."""
    with _open_bytes(path) as file:
        end = max(0, file.seek(0, os.SEEK_END) - _TRAILER_BYTES)
        file.seek(end)
        trailer = file.read(_TRAILER_BYTES)
        length = min(end, int.from_bytes(trailer[:4], "little")) if trailer[4:] == MAGIC else 0
        file.seek(end - length)
        return _pyarrow(path).parquet.read_metadata(io.BytesIO(file.read(length) + trailer))


def _open_bytes(path: str) -> Any:
    location = as_path(path)
    if isinstance(location, RemotePath) and _has_ranges(location):
        return _Ranges(path, location.entry())
    return location.open("rb")


def _has_ranges(file: RemotePath) -> bool:
    """From a web server that sends only whole files, each is copied to the cache."""

    def probe(filesystem: Any) -> bool:
        with filesystem.open(file.url, size=size, cache_type="none") as opened:
            try:
                opened.seek(size - 1)
                return len(opened.read(1)) == 1
            except ValueError:  # how fsspec says so, without downloading the file
                return False

    if not remote.is_web(file.url):
        return True
    size, store = file.entry().size, store_of(file.url)
    if size and store not in _serves_ranges:
        _serves_ranges[store] = remote.request(file.url, probe)
        if not _serves_ranges[store]:
            log.warning(
                f"{store} takes no range requests, so Parquet files are fetched whole, and again "
                "each time that they have left the cache."
            )
    return bool(size) and _serves_ranges[store]


class _Ranges(io.RawIOBase):
    """A file at a URL, of which each read is one request."""

    def __init__(self, url: str, entry: remote.Entry) -> None:
        self.url, self.entry, self.size, self.place = url, entry, entry.size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.place = offset + (0, self.place, self.size)[whence]
        return self.place

    def read(self, size: int = -1) -> bytes:
        start, end = self.place, self.size if size < 0 else min(self.place + size, self.size)
        if start >= end:
            return b""
        self.place = end
        return remote.read_range(self.url, start, end, self.entry)


def _pyarrow(path: str) -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(
            f"{path}: reading Parquet needs pyarrow. Run pip install 'asrkit[parquet]'."
        ) from error
    return pyarrow
