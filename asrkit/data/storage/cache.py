"""A node's cache of shards: those at URLs, and those that must be unpacked before they are read.

All processes of a node share it through files. Each entry is made once, under a lock. Past the
size limit, the least recently used entries go, but for those that a running loader has pinned.
"""

import hashlib
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import psutil

from asrkit.errors import UserError
from asrkit.files import PARTIAL_SUFFIX, expand_home
from asrkit.limits import SHARD_CACHE_GB
from asrkit.locks import locked

LOCK_SECONDS = 3600  # its holder is downloading, and gives up on a dead store long before
STALE_SECONDS = 3600  # after which an unfinished entry, or another host's pins, are abandoned
EVICT_TO = 0.95  # of the limit, so that the folder is not listed again for each small file
Writer = Callable[[BinaryIO], None]


class NoRoom(Exception):
    """An entry that is not needed yet would take the cache past its limit."""


@dataclass(frozen=True)
class ShardCache:
    given_folder: str | None = None  # data.cache_dir
    gigabytes: float = SHARD_CACHE_GB  # data.cache_size

    @property
    def folder(self) -> Path:
        """A folder of its own, since whatever is in it may be deleted."""
        parent = self.given_folder or os.environ.get("ASRKIT_CACHE") or tempfile.gettempdir()
        return Path(expand_home(parent), f"asrkit-shards-{os.getuid()}")

    @property
    def limit(self) -> int:
        return round(self.gigabytes * 1e9)

    def open(self, name: str, size: int, write: Writer, *, ahead: bool = False) -> BinaryIO:
        """The entry, which `write` makes if it is not there. `size` is an estimate, in bytes.

        An entry that is needed now is made even if pinned ones leave no room for it.
        """
        entry = self.folder / "entries" / name
        with self._own_faults():
            self._make_folders()
            if file := _opened(entry):
                return file
            # Entries share a few locks, since a lock's file cannot safely be deleted.
            lock = self.folder / "locks" / f"{name[:2]}{entry.suffix}"
        with locked(lock, LOCK_SECONDS):
            return _opened(entry) or self._make(entry, size, write, ahead)

    def has(self, name: str) -> bool:
        return (self.folder / "entries" / name).exists()

    def pins_file(self, owner: object) -> Path:
        return self.folder / "pins" / f"{socket.gethostname()}.{os.getpid()}.{id(owner)}"

    def pin(self, file: Path, names: Iterable[str]) -> None:
        """Keep these entries, in place of those that `file` listed, while this process lives."""
        with self._own_faults():
            self._make_folders()
            (partial := file.with_name(f".{file.name}")).write_text("\n".join(names))
            partial.replace(file)

    def _make(self, entry: Path, size: int, write: Writer, ahead: bool) -> BinaryIO:
        # Its name holds its size, so that others count it whole while it is being written.
        partial = entry.with_name(f"{entry.name}.{size}{PARTIAL_SUFFIX}")
        try:
            with self._own_faults(), locked(self.folder / "locks" / "room", LOCK_SECONDS):
                partial.unlink(missing_ok=True)  # a killed process's
                self._reserve(size, ahead)
                partial.touch()
            with self._own_faults(), partial.open("r+b") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            with self._own_faults(), locked(self.folder / "locks" / "room", LOCK_SECONDS):
                if (surplus := partial.stat().st_size - size) > 0:
                    self._reserve(surplus, ahead=False)
                return partial.replace(entry).open("rb")
        finally:
            partial.unlink(missing_ok=True)

    def _reserve(self, size: int, ahead: bool) -> None:
        """The running total may be too high, as after a kill, and is counted anew at the limit."""
        total = self.folder / "bytes"
        used = int(total.read_text() or 0) if total.exists() else 0
        # The cache never takes over half of the room that it finds on its disk.
        free = shutil.disk_usage(self.folder).free
        if not used or used + size > min(self.limit, (used + free) // 2):
            used, has_room = self._evict(size, free)
            if ahead and not has_room:
                total.write_text(str(used))
                raise NoRoom
        total.write_text(str(used + size))

    def _evict(self, size: int, free: int) -> tuple[int, bool]:
        """The bytes that remain, and whether `size` more fit."""
        pinned, used, spare = self._pinned(), 0, []
        for file in (self.folder / "entries").iterdir():
            with suppress(FileNotFoundError):
                status, is_partial = file.stat(), file.suffix == PARTIAL_SUFFIX
                used += (own := int(file.suffixes[-2][1:]) if is_partial else status.st_size)
                if _is_stale(file) if is_partial else file.name not in pinned:
                    spare.append((status.st_mtime_ns, own, file))
        limit = min(self.limit, (used + free) // 2)
        for _, own, file in sorted(spare) if used + size > limit else ():
            if used + size > EVICT_TO * limit:
                file.unlink(missing_ok=True)
                used -= own
        return used, used + size <= limit

    def _pinned(self) -> set[str]:
        names = set()
        for file in (self.folder / "pins").glob("[!.]*"):
            host, pid, _ = file.name.rsplit(".", 2)
            with suppress(FileNotFoundError):
                is_here = host == socket.gethostname()
                if psutil.pid_exists(int(pid)) if is_here else not _is_stale(file):
                    names.update(file.read_text().split())
                else:
                    file.unlink()
        return names

    def _make_folders(self) -> None:
        if not (folder := self.folder).joinpath("pins").is_dir():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for name in ("entries", "locks", "pins"):
                (folder / name).mkdir(exist_ok=True)
        if folder.stat().st_uid not in (os.getuid(), 0):
            raise UserError(f"{folder}: this belongs to another user. Set data.cache_dir.")

    @contextmanager
    def _own_faults(self) -> Iterator[None]:
        """A file that is missing or unreadable at its source is the caller's to report."""
        try:
            yield
        except OSError as error:
            if error.filename and not str(error.filename).startswith(str(self.folder.parent)):
                raise
            if isinstance(error, FileNotFoundError) and not error.filename:
                raise
            raise UserError(
                f"{self.folder}: cannot write the cache of shards here ({error.strerror}). "
                "Make room, lower data.cache_size, or set data.cache_dir to another folder."
            ) from error


_current = ShardCache()


def current_cache() -> ShardCache:
    return _current


def use_cache(cache: ShardCache) -> None:
    """For this process, and the workers that it starts."""
    global _current
    _current = cache


def entry_name(suffix: str, *key: object) -> str:
    return hashlib.sha256(repr(key).encode(errors="surrogatepass")).hexdigest()[:32] + suffix


def _opened(entry: Path) -> BinaryIO | None:
    with suppress(FileNotFoundError):
        os.utime(entry)
        return entry.open("rb")
    return None


def _is_stale(file: Path) -> bool:
    return file.stat().st_mtime < time.time() - STALE_SECONDS
