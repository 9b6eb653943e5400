"""Audio without a manifest: one file, or all those under a folder."""

import os
from pathlib import Path

from asrkit.data.options import ReadOptions
from asrkit.data.records import Items, Problem, Utterance
from asrkit.files import AUDIO_SUFFIXES


def read_audio_file(path: str, options: ReadOptions) -> Items:
    yield Utterance(id=path, audio=str(Path(path).absolute()), file=path, line=0)


def read_audio_folder(path: str, options: ReadOptions) -> Items:
    errors: list[OSError] = []
    files, visited = [], set()
    for parent, folders, names in os.walk(path, onerror=errors.append, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited:  # a link back up the tree
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        # Joined by hand, because pathlib would drop the "./" of a path as given.
        prefix = parent.removesuffix(os.sep) + os.sep
        files += [prefix + name for name in names if has_audio_suffix(name) and name[0] != "."]
    for error in errors:
        reason = f"cannot list the folder ({error.strerror}). Check its permissions."
        yield Problem(error.filename, 0, None, reason)
    for file in sorted(files):
        yield from read_audio_file(file, options)


def has_audio_suffix(path: str) -> bool:
    return path.lower().endswith(AUDIO_SUFFIXES)
