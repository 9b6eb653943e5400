"""File suffixes, and atomic writes: a reader never sees a partial file."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from asrkit.errors import UserError

PARTIAL_SUFFIX = ".partial"
MODEL_SUFFIXES = (".safetensors", ".ckpt", ".nemo")
TRANSCRIPT_SUFFIXES = (".txt", ".srt", ".vtt")  # beside a recording, of which the first is read
# A video counts as audio, since its sound is read.
AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".flac", ".mp3", ".opus", ".ogg", ".oga", ".sph", ".nist"),
    *(".aif", ".aiff", ".aifc", ".au", ".caf", ".w64", ".rf64"),
    *(".m4a", ".m4b", ".aac", ".mka", ".weba", ".wma", ".amr", ".awb", ".3ga"),
    *(".mp2", ".ac3", ".eac3", ".spx", ".shn"),
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".3gp", ".3g2", ".avi", ".wmv", ".asf"),
    *(".flv", ".ogv", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
)


def expand_home(path: str | os.PathLike[str]) -> str:
    """For where a path enters asrkit. Unlike pathlib's, it takes a file named `~x.wav`."""
    return os.path.expanduser(path)  # noqa: PTH111


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` once the block has ended without an error."""
    target, partial = target_and_partial(path)
    try:
        if is_stream(path):
            with path.open("wb") as file:
                yield file
            return
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except BrokenPipeError:  # from printing inside the block
        raise
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, which must not be replaced."""
    return os.path.exists(path) and not path.is_file()  # noqa: PTH110 (pathlib's may raise)


def refuse_unwritable(path: Path) -> None:
    """For before long work. An `atomic_write` opened so early would leave its file to a kill."""
    if not is_stream(path):
        _, partial = target_and_partial(path)
        try:
            partial.touch()
            partial.unlink()
        except OSError as error:
            raise cannot_write(path, error) from error


def link_file(source: Path, path: Path) -> None:
    """Make `path` a hard link to `source`, atomically, or a copy on a filesystem that has none.

    `atomic_write` replaces a name and never changes a file, so each can later be written alone.
    """
    target, partial = target_and_partial(path)
    try:
        partial.hardlink_to(source.resolve())
        partial.replace(target)
    except OSError:
        with suppress(OSError):
            partial.unlink()  # or opening it to write would empty `source`
        with atomic_write(path) as copy, source.open("rb") as original:
            shutil.copyfileobj(original, copy)
    finally:
        with suppress(OSError):
            partial.unlink()  # a rename does nothing if both names are of one file


def target_and_partial(path: Path) -> tuple[Path, Path]:
    target = Path(os.path.realpath(path))  # a symbolic link stays one
    # Beside the target, because a rename is atomic only within one filesystem.
    return target, target.with_name(f".{target.name}.{os.getpid()}{PARTIAL_SUFFIX}")


def remove_partials(target: Path) -> None:
    """Those that `atomic_write` has left in killed processes. None may be writing `target` now."""
    for path in target.parent.glob(f".{glob.escape(target.name)}.*{PARTIAL_SUFFIX}"):
        if path.stem.removeprefix(f".{target.name}.").isdecimal():
            with suppress(OSError):
                path.unlink()


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a folder that becomes `path`, new or empty, once the block has ended well."""
    path = path.resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path}: this is not an empty folder. Give a new one.")
    # One that is there may be a mount point, which cannot be replaced, in a read-only parent.
    is_there = path.exists()
    home = path if is_there else path.parent
    partial = make_folder(home / f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        yield partial
        for part in [*partial.iterdir()] if is_there else [partial]:
            part.replace(path / part.name if is_there else path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{path}: cannot make it ({error.strerror}). Give another DIR.") from error
    return path


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def cannot_write(path: Path, error: OSError) -> UserError:
    return UserError(
        f"{path}: cannot write it ({error.strerror or error}). "
        "Check that its folder exists, is writable and has free space."
    )
