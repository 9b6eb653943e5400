"""A URL with the part of `pathlib.Path` that readers use, so that one reader serves both."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Literal
from urllib.parse import quote, unquote

from asrkit.data.storage import remote
from asrkit.data.storage.cache import current_cache, entry_name
from asrkit.data.storage.remote import Denied, Entry
from asrkit.urls import is_url

# What the stores have said so far, by URL. Workers inherit it, and need not ask again.
_entries: dict[str, Entry] = {}
_listings: dict[str, dict[str, None]] = {}
MAX_ENTRIES_KEPT = 200_000


@dataclass(frozen=True, order=True)
class RemotePath:
    url: str

    def __str__(self) -> str:
        return self.url

    @property
    def _plain(self) -> str:
        """Without a web address's query, which is for that one file."""
        return (self.url.partition("?")[0] if remote.is_web(self.url) else self.url).rstrip("/")

    @property
    def name(self) -> str:
        name = self._plain.rpartition("/")[2]
        return unquote(name) if remote.is_web(self.url) else name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> "RemotePath":
        return self / ".."

    def __truediv__(self, relative: str) -> "RemotePath":
        scheme, _, rest = self._plain.partition("://")
        store, _, path = rest.partition("/")
        relative = quote(relative) if remote.is_web(self.url) else relative
        path = posixpath.normpath(f"/{path}/{relative}").strip("/")
        return RemotePath(f"{scheme}://{store}/{path}".rstrip("/"))

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def absolute(self) -> "RemotePath":
        return self

    def match(self, pattern: str) -> bool:
        return fnmatchcase(self.name, pattern)

    def entry(self) -> Entry:
        """Raise `FileNotFoundError` or `StoreError`."""
        url = self.url if "?" in self.url else self._plain
        if url not in _entries:
            if len(_entries) > MAX_ENTRIES_KEPT:
                _entries.clear()
            _entries[url] = remote.describe(url)
        return _entries[url]

    def _entry_if_any(self) -> Entry | None:
        listed = _listings.get(self.parent.url)
        if listed is not None and not remote.is_web(self.url) and self.name not in listed:
            return None
        try:
            return self.entry()
        except FileNotFoundError:
            return None
        except Denied:
            if self in self.parent.iterdir():
                raise
            return None

    def exists(self) -> bool:
        return self._entry_if_any() is not None

    def is_dir(self) -> bool:
        return (entry := self._entry_if_any()) is not None and entry.is_folder

    def is_file(self) -> bool:
        return (entry := self._entry_if_any()) is not None and not entry.is_folder

    def is_symlink(self) -> bool:
        return False

    def iterdir(self) -> Iterator["RemotePath"]:
        """Nothing, if the store does not list this folder."""
        if (url := self._plain) not in _listings:
            with suppress(FileNotFoundError, Denied):
                listed = remote.list_folder(url)
                _entries.update({f"{url}/{name}": x for name, x in listed.items() if x})
                _listings[url] = dict.fromkeys(sorted(listed))
        return (RemotePath(f"{url}/{name}") for name in _listings.get(url, ()))

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        """Each part of `pattern` matches one level. There is no `**`."""
        first, _, rest = pattern.partition("/")
        for child in self.iterdir():
            if child.match(first) and not rest:
                yield child
            elif child.match(first) and child.is_dir():
                yield from child.glob(rest)

    def cache_name(self, suffix: str = ".copy", *part: object) -> str:
        return entry_name(suffix, self.url, self.entry(), *part)

    def open(self, mode: Literal["rb"] = "rb", *, ahead: bool = False) -> BinaryIO:
        """Its copy in the node's cache."""
        write = partial(remote.download, self.url, self.entry())
        return current_cache().open(self.cache_name(), self.entry().size, write, ahead=ahead)


AnyPath = Path | RemotePath


def as_path(path: str) -> AnyPath:
    return RemotePath(path) if is_url(path) else Path(path)


def version_of(path: AnyPath) -> tuple[int, object]:
    """Its size, and what changes with its content. `cp -p` and `touch` cannot set a ctime back."""
    if isinstance(path, RemotePath):
        return path.entry().size, path.entry().version
    status = path.stat()
    return status.st_size, (status.st_mtime_ns, status.st_ctime_ns)


def forget_stores() -> None:
    """For the start of a command, since their files may have changed after an earlier one."""
    _entries.clear()
    _listings.clear()
    remote.disconnect()
