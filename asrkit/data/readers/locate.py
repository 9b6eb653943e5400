"""Turn the audio paths that a manifest holds into absolute ones."""

# pathlib would take longer than all the rest of reading a row.
# ruff: noqa: PTH111, PTH112, PTH113, PTH118

import os.path
import unicodedata
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice
from pathlib import Path

from asrkit.data.records import RowError
from asrkit.data.storage.paths import AnyPath, RemotePath
from asrkit.urls import is_url

PATHS_SAMPLED = 1000


class AudioLocator:
    """Resolves all of a manifest's relative paths against one base folder.

    The base is the first of `folders`, then the working directory, that holds any of the first
    `PATHS_SAMPLED` relative paths. So a missing file is not replaced by a namesake elsewhere.
    `list_paths` reads the manifest's audio paths. With `strict`, a missing file raises `RowError`.
    Audio at a URL is not looked for, since that would take a request a row.
    """

    def __init__(
        self, list_paths: Callable[[], Iterable[object]], *folders: AnyPath, strict: bool
    ) -> None:
        self.list_paths, self.strict = list_paths, strict
        self.folders = [str(folder.absolute()) for folder in (*folders, Path.cwd())]
        self.remote = folders[0] if isinstance(folders[0], RemotePath) else None

    @cached_property
    def base(self) -> str:
        relative = (p for p in self.list_paths() if isinstance(p, str) and p[:1] not in "/~")
        paths = list(islice(relative, PATHS_SAMPLED))
        holding = (base for base in self.folders if any(_existing(base, path) for path in paths))
        return next(holding, self.folders[0])

    def __call__(self, written: str) -> str:
        if is_url(written):
            return written
        if self.remote and not written.startswith(("/", "~")):
            return str(self.remote / written.replace("\\", "/"))
        path = os.path.expanduser(written) if written.startswith("~") else written  # as NeMo does
        base = "" if path.startswith("/") else self.base
        if found := _existing(base, path) or (base and self.in_other_tree(path)):
            return found
        path = os.path.join(base, path)
        if not self.strict:
            return path
        rule = f" This manifest's relative paths all start from {base}." if base else ""
        raise RowError(f"there is no audio file at {path}. Correct it or remove the row.{rule}")

    def in_other_tree(self, path: str) -> str | None:
        """Joined manifests may have two bases. A namesake's first folder would exist in both."""
        first, slash, _ = os.path.normpath(path).partition("/")
        if not slash or os.path.isdir(os.path.join(self.base, first)):
            return None
        return next(filter(None, (_existing(folder, path) for folder in self.folders)), None)


def _existing(base: str, path: str) -> str | None:
    """A manifest may come from Windows, with backslashes, or from macOS, with NFD accents."""
    if os.path.isfile(file := os.path.join(base, path)):
        return file
    posix = path.strip().replace("\\", "/")
    files = (os.path.join(base, unicodedata.normalize(form, posix)) for form in ("NFC", "NFD"))
    return next(filter(os.path.isfile, files), None)
