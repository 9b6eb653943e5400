"""Audio without a manifest: one file, or all those under a folder."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePosixPath

from asrkit.data.options import ReadOptions
from asrkit.data.records import Items, Problem, Utterance
from asrkit.data.storage.paths import RemotePath, as_path
from asrkit.errors import UserError
from asrkit.files import AUDIO_SUFFIXES, TRANSCRIPT_SUFFIXES
from asrkit.urls import redacted

log = logging.getLogger(__name__)

_SUFFIXES_SHOWN = 8
_MAX_DEPTH = 20  # of a web server's folders, whose links back up the tree cannot be told


def read_audio_file(path: str, options: ReadOptions) -> Items:
    shown = redacted(path)
    yield Utterance(id=shown, audio=str(as_path(path).absolute()), file=shown, line=0)


def read_audio_folder(path: str, options: ReadOptions) -> Items:
    errors: list[OSError] = []
    folder = as_path(path)
    found = _walk_store(folder) if isinstance(folder, RemotePath) else _walk(path, errors)
    files, rest = list[str](), list[str]()
    for file in found:
        (files if has_audio_suffix(file) else rest).append(file)
    stems = {file.rpartition(".")[0] for file in files if options.text_files}
    others = Counter(
        PurePosixPath(file).suffix.lower() or "with no suffix"
        for file in rest
        if not (file.lower().endswith(TRANSCRIPT_SUFFIXES) and file.rpartition(".")[0] in stems)
    )
    for error in errors:
        reason = f"cannot list the folder ({error.strerror}). Check its permissions."
        yield Problem(error.filename, 0, None, reason)
    if others:
        log.warning(f"{redacted(path)}: {_describe_others(others)}")
    for file in sorted(files):
        yield from read_audio_file(file, options)


def has_audio_suffix(path: str) -> bool:
    name = path.partition("?")[0] if path.startswith(("http://", "https://")) else path
    return name.lower().endswith(AUDIO_SUFFIXES)


def _walk(path: str, errors: list[OSError]) -> Iterator[str]:
    """The visible files at any depth."""
    visited = set()
    for parent, folders, names in os.walk(path, onerror=errors.append, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited:  # a link back up the tree
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        # Joined by hand, because pathlib would drop the "./" of a path as given.
        prefix = parent.removesuffix(os.sep) + os.sep
        yield from (prefix + name for name in names if not name.startswith("."))


def _walk_store(folder: RemotePath, depth: int = 0) -> Iterator[str]:
    if depth > _MAX_DEPTH:
        raise UserError(
            f"{redacted(folder.url)}: folders nest over {_MAX_DEPTH} deep here, as when a link "
            "leads back up. Remove the link, or list the files in a manifest."
        )
    for child in folder.iterdir():
        if child.name.startswith("."):
            continue
        # A web server would be asked about each file, so audio is taken on its suffix.
        if not has_audio_suffix(child.url) and child.is_dir():
            yield from _walk_store(child, depth + 1)
        else:
            yield child.url


def _describe_others(others: Counter[str]) -> str:
    counts = [f"{count:,} {suffix}" for suffix, count in others.most_common(_SUFFIXES_SHOWN)]
    if rest := sum(count for _, count in others.most_common()[_SUFFIXES_SHOWN:]):
        counts.append(f"{rest:,} more")
    return (
        f"files with no suffix of audio or video are passed over: {', '.join(counts)}. "
        "To read one, give its own path."
    )
