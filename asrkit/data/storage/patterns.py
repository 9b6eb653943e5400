"""The files that a pattern names: by braces, as `audio_{08..10}.tar`, or by `*`."""

import glob
import math
import os.path
import re
from itertools import islice, product
from pathlib import Path

from asrkit.data.storage.paths import AnyPath, RemotePath, as_path
from asrkit.data.storage.remote import is_web
from asrkit.errors import UserError
from asrkit.files import expand_home
from asrkit.urls import is_url

MAX_PATHS = 100_000
# NeMo also writes the braces as _OP_ and _CL_, which no shell expands.
_GROUP = re.compile(r"(?:\{|_OP_)(\d{1,12}\.\.\d{1,12}|[^{},]*(?:,[^{},]*)+)(?:\}|_CL_)")


def expand(path: str) -> list[str]:
    """The paths that DATA stands for: itself if it exists, or else a pattern's.

    A `*` that matches nothing is left as it is.
    """
    path = expand_home(path)
    if os.path.lexists(path):
        return [path]
    # A signed URL's password and query may hold any character, and are no pattern.
    store = store_part[0] if is_url(path) and (store_part := re.match(".*?://[^/]*", path)) else ""
    rest, mark, query = path[len(store) :].partition("?") if is_web(path) else (path, "", "")
    names = _by_braces(rest if is_web(path) else rest[len(store) :])
    found = (_by_stars(store, name) or [f"{store}{name}{mark}{query}"] for name in names)
    return _within_limit(path, [*islice((x for own in found for x in own), MAX_PATHS + 1)])


def expand_from(written: str, listed_in: str) -> list[str]:
    """Of a path that a file lists. A relative one starts from its folder, or else the cwd."""
    if is_url(written) or written.startswith(("/", "~")):
        return expand(written)
    names, folder = _by_braces(written), as_path(listed_in).absolute().parent

    def under(base: AnyPath) -> list[str]:
        found = [x for name in names for x in _matches(base, name) or [str(base / name)]]
        return _within_limit(written, found)

    paths = under(folder)
    if isinstance(folder, RemotePath) or os.path.lexists(paths[0]):
        return paths
    return others if os.path.lexists((others := under(Path.cwd()))[0]) else paths


def _by_braces(pattern: str) -> list[str]:
    parts = _GROUP.split(pattern)  # literal text and groups, in turn
    choices = [_choices(part) if n % 2 else [part] for n, part in enumerate(parts)]
    if math.prod(map(len, choices)) > MAX_PATHS:
        raise _too_many(pattern)
    return ["".join(chosen) for chosen in product(*choices)]


def _choices(group: str) -> list[str]:
    if "," in group:
        return group.split(",")
    first, last = group.split("..")
    low, high = sorted((int(first), int(last)))
    width = len(first) if first.startswith("0") else 0
    return [str(number).zfill(width) for number in range(low, high + 1)[: MAX_PATHS + 1]]


def _by_stars(store: str, name: str) -> list[str]:
    if "*" not in name:
        return []
    start = name.rfind("/", 0, name.index("*")) + 1
    return _matches(as_path(store + name[:start]), name[start:])


def _matches(folder: AnyPath, pattern: str) -> list[str]:
    """In sorted order, and without hidden files. Only `*` is special."""
    if "*" not in pattern:
        return []
    if "**" in pattern:
        raise UserError(f"{pattern}: a pattern cannot have **. Write */ for each level of folders.")
    found = [folder]
    for part in filter(None, pattern.split("/")):
        wanted = "*".join(map(glob.escape, part.split("*")))
        if "*" in part:
            found = [x for f in found if f is folder or f.is_dir() for x in f.glob(wanted)]
            found = [x for x in found if part.startswith(".") or not x.name.startswith(".")]
        else:
            found = [x for f in found if (x := f / part).exists()]
    return sorted(map(str, found))


def _within_limit(pattern: str, paths: list[str]) -> list[str]:
    if len(paths) > MAX_PATHS:
        raise _too_many(pattern)
    return paths


def _too_many(pattern: str) -> UserError:
    return UserError(f"{pattern}: the pattern names over {MAX_PATHS:,} files. Narrow it.")
