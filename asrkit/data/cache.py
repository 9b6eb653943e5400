"""The folder that keeps large corpora's indexes and plans. Anything in it can be made again."""

import getpass
import hashlib
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from asrkit.errors import UserError


def cache_folder() -> Path:
    """Never beside the corpus, which may be read-only or someone else's."""
    if chosen := os.environ.get("ASRKIT_CACHE"):
        candidates = [Path(chosen)]
    else:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        candidates = [Path(home, "asrkit"), Path(tempfile.gettempdir(), f"asrkit-{_user()}")]
    for folder in candidates:
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # An index can name commands, so a folder that another user put in /tmp will not do.
            if os.access(folder, os.W_OK) and (chosen or folder.stat().st_uid == os.getuid()):
                return folder
    raise UserError(
        f"There is nowhere to keep a large corpus's index: {' or '.join(map(str, candidates))} "
        "cannot be written. Set ASRKIT_CACHE to a folder that can."
    )


def cache_file(suffix: str, *identity: object) -> Path:
    digest = hashlib.sha256(repr(identity).encode(errors="surrogatepass")).hexdigest()
    return cache_folder() / f"{digest[:32]}{suffix}"


@contextmanager
def one_at_a_time(file: Path) -> Iterator[None]:
    """Of ranks that start together, one makes `file` while the others wait for it."""
    with ExitStack() as stack:
        # Files are replaced atomically, so on a filesystem without locks only work is wasted.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(filelock.FileLock(f"{file}.lock"))
        yield


def forget_unused(suffix: str, days: float) -> None:
    """Delete the files of one kind that nothing has used for so long. A use touches its file."""
    for file in cache_folder().glob(f"*{suffix}*"):
        with suppress(OSError):
            if file.stat().st_mtime < time.time() - days * 86_400:
                file.unlink()


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return str(os.getuid())
