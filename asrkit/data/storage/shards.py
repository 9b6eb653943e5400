"""A shard: a tar archive or a Parquet row group, whose rows are fetched together."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, TypeVar

from asrkit.data.records import Cell, RowError, Utterance
from asrkit.data.storage import parquet, tar
from asrkit.data.storage.paths import RemotePath, as_path, version_of
from asrkit.urls import is_url

Item = TypeVar("Item")
Result = TypeVar("Result")

REQUESTS_AT_ONCE = 16


class Shard(NamedTuple):
    file: str
    cell: Cell | None  # any of a Parquet row group

    @property
    def is_cached(self) -> bool:
        """Whether it is read through the node's cache, and not where it lies."""
        return bool(self.cell) or is_url(self.file) or tar.is_compressed(self.file)

    def size(self) -> int:
        """In bytes. It is 0 for a file that is missing, whose rows will say so."""
        with suppress(OSError):
            return self.cell[3] if self.cell else version_of(as_path(self.file))[0]
        return 0

    def cache_name(self) -> str:
        with suppress(OSError):
            return (
                parquet.cache_name(self.file, self.cell) if self.cell else tar.cache_name(self.file)
            )
        return ""

    def prefetch(self) -> None:
        if self.cell:
            parquet.open_row_group(self.file, self.cell, ahead=True).close()
        else:
            tar.open_archive(self.file, ahead=True).close()


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """For requests to a store, which take longer to arrive than to serve."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return [*pool.map(function, items)]


def fetch_audio_files(utterances: Iterable[Utterance]) -> None:
    """Bring the files at URLs that are not shards to the cache, side by side."""

    def fetch(url: str) -> None:
        with suppress(OSError, RowError):  # loading the row will report it
            RemotePath(url).open().close()

    plain = (x for x in utterances if not (x.member or x.cell or x.cut or x.is_command))
    urls = {x.audio for x in plain if is_url(x.audio)}
    if len(urls) > 1:
        in_threads(fetch, [*urls])
