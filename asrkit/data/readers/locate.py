"""Find the audio files that a manifest names."""

import functools
import os.path
from collections.abc import Callable
from pathlib import Path

from asrkit.data.records import RowError

# Rows that share a recording lie close together, so a bounded memory spares nearly every repeat.
_REMEMBERED_FILES = 65_536


def audio_locator(folder: Path, *, strict: bool) -> Callable[[str], str]:
    """Return a function from a path as written in a manifest in `folder` to an absolute one.

    A relative path is tried from `folder`, then from the working directory, as Kaldi and lhotse
    mean it. A file that is in neither place is a `RowError` if `strict`.
    """
    bases = [str(folder.absolute()), str(Path.cwd())]

    # os.path, because pathlib would take longer than all the rest of reading a row.
    @functools.lru_cache(_REMEMBERED_FILES)
    def locate(written: str) -> str:
        path = os.path.expanduser(written)  # noqa: PTH111
        candidates = [os.path.join(base, path) for base in bases]  # noqa: PTH118
        for candidate in candidates:
            if os.path.isfile(candidate):  # noqa: PTH113
                return candidate
        if not strict:
            return candidates[0]
        if "://" in written:
            raise RowError(f"the audio {written} is a URL. Download it and give its path.")
        places = " or ".join(dict.fromkeys(candidates))
        raise RowError(f"there is no audio file at {places}. Correct the path or remove the row.")

    return locate
