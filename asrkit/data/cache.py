"""The folder that holds large corpora's indexes and plans. Anything in it can be rebuilt."""

import hashlib
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from asrkit.locks import locked

log = logging.getLogger(__name__)

LOCK_SECONDS = 600


def cache_file(suffix: str, *key: object) -> Path | None:
    """The file for `key`, or None, with a warning, if the cache folder cannot be written."""
    folder = Path(os.environ.get("ASRKIT_CACHE") or platformdirs.user_cache_dir("asrkit"))
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK):
        log.warning("%s cannot be written, so nothing is cached. Set ASRKIT_CACHE.", folder)
        return None
    digest = hashlib.sha256(repr(key).encode(errors="surrogatepass")).hexdigest()
    return folder / f"{digest[:32]}{suffix}"


@contextmanager
def file_lock(file: Path) -> Iterator[None]:
    """When ranks start together, one builds `file` while the others wait for it."""
    with ExitStack() as stack:
        # Files are replaced atomically, so without the lock only work is wasted.
        with suppress(OSError):
            try:
                stack.enter_context(locked(Path(f"{file}.lock"), LOCK_SECONDS))
            except TimeoutError:
                log.warning(
                    f"Another process has not finished {file} in {LOCK_SECONDS} s, so this one "
                    "makes it too."
                )
        yield


def evict_unused(like: Path, days: float) -> None:
    """Delete the files with the suffix of `like` that have not been touched for `days`."""
    for file in like.parent.glob(f"*{like.suffix}*"):
        with suppress(OSError):
            if file.stat().st_mtime < time.time() - days * 86_400:
                file.unlink()
