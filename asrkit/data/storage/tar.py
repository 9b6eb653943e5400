"""Tar shards: their members, each of which is read where it lies."""

import gzip
import os
import tarfile
import zlib
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import BinaryIO

from asrkit.data.records import Member, RowError
from asrkit.data.storage.cache import current_cache, entry_name
from asrkit.data.storage.paths import RemotePath, as_path, version_of
from asrkit.data.storage.spans import open_span
from asrkit.errors import first_line
from asrkit.urls import is_url

COMPRESSED_SUFFIXES = (".tar.gz", ".tgz")
TAR_SUFFIXES = (".tar", *COMPRESSED_SUFFIXES)
ARCHIVES_CACHED = 8  # listings that a reader keeps; a manifest names one shard after another
UNLISTED = -1  # a member's start and size, until its archive has been fetched
_LISTINGS_KEPT = 256  # by a loader: the shards of two windows of the plan
_FREE_BYTES, _BYTES_PER_BYTE = 64 * 2**20, 200  # how far a compressed archive may expand
_METADATA = ("json", "nodata", "nometa")  # follows each cut's audio in a Shar archive


def is_tar(path: str) -> bool:
    return as_path(path).name.lower().endswith(TAR_SUFFIXES)


@lru_cache(_LISTINGS_KEPT)  # asked for each row that is loaded
def is_compressed(archive: str) -> bool:
    return as_path(archive).name.lower().endswith(COMPRESSED_SUFFIXES)


def cache_name(archive: str) -> str:
    """Its entry in the node's cache, if it is compressed or at a URL."""
    path = as_path(archive)
    if isinstance(path, RemotePath) and not is_compressed(archive):
        return path.cache_name()
    return entry_name(".tar", archive, version_of(path))


def open_archive(archive: str, *, ahead: bool = False) -> BinaryIO:
    """Its uncompressed bytes, in a local file."""
    path = as_path(archive)
    if is_compressed(archive):
        size, write = version_of(path)[0], partial(_decompress, archive)
        return current_cache().open(cache_name(archive), size, write, ahead=ahead)
    return path.open("rb", ahead=ahead) if isinstance(path, RemotePath) else path.open("rb")


def open_member(archive: str, member: Member) -> BinaryIO:
    name, start, size = member
    if start == UNLISTED:
        members = _by_name_and_stem(archive, version_of(as_path(archive)))
        if not (found := members.get(name) or members.get(name.rpartition(".")[0])):
            raise missing_member(name, archive)
        _, start, size = found
    file = open_archive(archive)
    if os.fstat(file.fileno()).st_size < start + size:
        file.close()
        raise RowError(f"{archive} is truncated. Copy it again.")
    return open_span(file, start, start + size)


def unlisted_member(archive: str, name: str) -> Member | None:
    """In an archive at a URL, which is not fetched just to be listed. None for a local one.

    Reading it takes the member of that name, or else the one that has another suffix.
    """
    return (name, UNLISTED, UNLISTED) if is_url(archive) else None


def list_members(archive: str) -> dict[str, Member]:
    """Its files by name, as far as it goes. An unreadable archive raises `RowError`."""
    return {member[0]: member for member in read_listing(archive)[0]}


def read_listing(archive: str) -> tuple[list[Member], bool]:
    """Its files in order, and whether the mark of its end follows them."""
    members: list[Member] = []
    try:
        with open_archive(archive) as file, tarfile.open(fileobj=file, mode="r:") as tar:
            for entry in filter(tarfile.TarInfo.isreg, tar):
                members.append((entry.name.removeprefix("./"), entry.offset_data, entry.size))
            file.seek(tar.offset)
            return members, file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)
    except OSError as error:
        cause = f"cannot open {archive} ({error.strerror})"
        raise RowError(f"{cause}. Check the path and its permissions.") from error
    except (tarfile.TarError, ValueError) as error:
        if not members:
            cause = f"{archive} is compressed or is not a tar archive ({first_line(error)})"
            raise RowError(f"{cause}. Decompress it, or copy it again.") from error
    return members, False


def whole_members(archive: str) -> tuple[list[Member], bool]:
    """Those whose bytes are all there, and whether the archive ends as it should."""
    members, is_whole = read_listing(archive)
    if is_whole:
        return members, True
    with open_archive(archive) as file:
        size = os.fstat(file.fileno()).st_size
    return [member for member in members if member[1] + member[2] <= size], False


def by_stem(members: Iterable[Member]) -> dict[str, Member]:
    """By name without the suffix, which in a Shar archive is the cut's id."""
    parts = ((*member[0].rpartition("."), member) for member in members)
    return {stem: member for stem, _, suffix, member in parts if suffix not in _METADATA}


def missing_member(name: str, archive: str) -> RowError:
    remedy = "Copy the archive again if it is truncated, or remove the row."
    return RowError(f"{archive} holds no audio for {name}. {remedy}")


@lru_cache(_LISTINGS_KEPT)
def _by_name_and_stem(archive: str, version: object) -> dict[str, Member]:
    members = list_members(archive)
    return by_stem(members.values()) | members


def _decompress(archive: str, file: BinaryIO) -> None:
    with as_path(archive).open("rb") as compressed, gzip.GzipFile(fileobj=compressed) as tar:
        try:
            while block := tar.read(2**20):
                file.write(block)
                if file.tell() > max(_FREE_BYTES, _BYTES_PER_BYTE * compressed.tell()):
                    raise RowError(
                        f"{archive} expands far more than real audio does. Replace it, or "
                        "decompress it if it is sound."
                    )
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            cause = f"{archive} is truncated or damaged ({first_line(error)})"
            raise RowError(f"{cause}. Copy it again.") from error
