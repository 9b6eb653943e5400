"""What a pass over a whole audio file has found, kept for the reads of its other segments."""

import os
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

from asrkit.data.audio.containers import read_at

Result = TypeVar("Result")

_FILES_KEPT = 2048  # by a process; the index of an hour is 115 KB
_END_BYTES = 2**15
_found: dict[object, Any] = {}


def remembered(what: str, name: str, raw: BinaryIO, find: Callable[[], Result]) -> Result:
    """`find()`, once a file. A file is known by its ends, as a command's output has no mtime."""
    size = raw.seek(0, os.SEEK_END)
    ends = (read_at(raw, start, _END_BYTES) for start in (0, max(0, size - _END_BYTES)))
    key = what, name, size, *map(hash, ends)
    result = _found.pop(key) if key in _found else find()
    _found[key] = result  # the latest used come last
    if len(_found) > _FILES_KEPT:
        del _found[next(iter(_found))]
    return result
