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
from asrkit.files import expand_home
from asrkit.limits import SHARD_CACHE_GB
from asrkit.locks import locked

LOCK_SECONDS = 3600  # its holder is downloading, and gives up on a dead store long before
STALE_SECONDS = 3600  # after which another host's pins and unfinished entries count as abandoned
EVICT_TO = 0.95  # of the limit, so that the folder is not listed again for each small file
_BOOT_TIME = psutil.boot_time()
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
        return Path(f"{expand_home(parent)}/asrkit-shards-{os.getuid()}")

    @property
    def limit(self) -> int:
        return round(self.gigabytes * 1e9)

    def open(self, name: str, size: int, write: Writer, *, ahead: bool = False) -> BinaryIO:
        """The entry, which `write` makes if it is not there. `size` is an estimate, in bytes.

        An entry that is needed now is made even if pinned ones leave no room for it.
        """
        entry = self.folder / "entries" / name
        if file := _opened(entry):
            return file
        with self._own_faults():
            self._make_folders()
        # Entries share a few locks, since a lock's file cannot safely be deleted.
        with locked(self.folder / "locks" / f"{name[:2]}{entry.suffix}", LOCK_SECONDS):
            return _opened(entry) or self._make(entry, size, write, ahead)

    def has(self, name: str) -> bool:
        return _is_sound(self.folder / "entries" / name)

    def mark(self, label: str) -> None:
        """Leave a note for the node's other processes, until it reboots."""
        with self._own_faults():
            self._make_folders()
            (self.folder / "marks" / entry_name("", label)).touch()

    def has_mark(self, label: str) -> bool:
        return _is_sound(self.folder / "marks" / entry_name("", label))

    def room_on_disk(self) -> int:
        """Half of what its disk would have free without it."""
        with self._own_faults():
            self._make_folders()
            free = shutil.disk_usage(self.folder).free
        return (self._counted() + free) // 2

    def pins_file(self, owner: object) -> Path:
        return self.folder / "pins" / _own_name(id(owner))

    def pin(self, file: Path, names: Iterable[str]) -> None:
        """Keep these entries, in place of those that `file` listed, while this process lives."""
        with self._own_faults():
            self._make_folders()
            (partial := file.with_name(f".{file.name}")).write_text("\n".join(names))
            partial.replace(file)

    def _make(self, entry: Path, size: int, write: Writer, ahead: bool) -> BinaryIO:
        # Its name holds its size, so that others count it whole while it is being written.
        partial = self.folder / "partial" / _own_name(f"{entry.name.replace('.', '-')}-{size}")
        try:
            with self._own_faults(), locked(self.folder / "locks" / "room", LOCK_SECONDS):
                self._reserve(size, ahead)
                partial.touch()
            with self._own_faults(), partial.open("r+b") as file:
                write(file)
            with self._own_faults(), locked(self.folder / "locks" / "room", LOCK_SECONDS):
                if (surplus := partial.stat().st_size - size) > 0:
                    self._reserve(surplus, ahead=False)
                return partial.replace(entry).open("rb")
        finally:
            partial.unlink(missing_ok=True)

    def _reserve(self, size: int, ahead: bool) -> None:
        """The running total may be too high, as after a kill, and is counted anew at the limit."""
        total, used = self.folder / "bytes", self._counted()
        free = shutil.disk_usage(self.folder).free
        if not used or used + size > min(self.limit, (used + free) // 2):
            used, has_room = self._evict(size, free)
            if ahead and not has_room:
                total.write_text(str(used))
                raise NoRoom
        total.write_text(str(used + size))

    def _counted(self) -> int:
        total = self.folder / "bytes"
        return int(total.read_text() or 0) if total.exists() else 0

    def _evict(self, size: int, free: int) -> tuple[int, bool]:
        """The bytes that remain, and whether `size` more fit."""
        pinned, spare = set[str](), []
        for file in _of_live_processes(self.folder / "pins"):
            with suppress(FileNotFoundError):
                pinned.update(file.read_text().split())
        partials = _of_live_processes(self.folder / "partial")
        used = sum(int(file.name.rpartition("-")[2]) for file in partials)
        for file in (self.folder / "entries").iterdir():
            with suppress(FileNotFoundError):
                used += (status := file.stat()).st_size
                if file.name not in pinned:
                    spare.append((status.st_mtime_ns, status.st_size, file))
        limit = min(self.limit, (used + free) // 2)
        for _, own, file in sorted(spare) if used + size > limit else ():
            if used + size > EVICT_TO * limit:
                file.unlink(missing_ok=True)
                used -= own
        return used, used + size <= limit

    def _make_folders(self) -> None:
        (folder := self.folder).mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in ("entries", "locks", "marks", "partial", "pins"):
            (folder / name).mkdir(exist_ok=True)  # a cleaner of temporary files may take any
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
        if _is_sound(entry):
            os.utime(entry)
            return entry.open("rb")
    return None


def _is_sound(entry: Path) -> bool:
    """Entries are not synced to the disk, so one from before a reboot may be damaged."""
    with suppress(OSError):
        status = entry.stat()
        return status.st_mtime > _BOOT_TIME and status.st_uid in (os.getuid(), 0)
    return False


def _own_name(label: object) -> str:
    return f"{socket.gethostname()}.{os.getpid()}.{label}"


def _of_live_processes(folder: Path) -> list[Path]:
    """The files of any other process are deleted."""
    files = []
    for file in folder.glob("[!.]*"):
        host, pid, _ = file.name.rsplit(".", 2)
        with suppress(FileNotFoundError):
            is_recent = file.stat().st_mtime > time.time() - STALE_SECONDS
            if _is_running(int(pid)) if host == socket.gethostname() else is_recent:
                files.append(file)
            else:
                file.unlink()
    return files


def _is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
