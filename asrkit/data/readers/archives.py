"""Find where each member of a tar archive lies, so that it can be read in place."""

import functools
import tarfile
from collections.abc import Callable
from pathlib import Path

from asrkit.data.records import Member, RowError
from asrkit.errors import first_line

_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_REMEMBERED_ARCHIVES = 8  # a manifest lists one shard after another


def archive_lister() -> Callable[[str], dict[str, Member]]:
    """Return a function from an archive to its members by name. It raises `RowError`."""
    listing = functools.lru_cache(_REMEMBERED_ARCHIVES)(_list)

    def members(archive: str) -> dict[str, Member]:
        if isinstance(result := listing(archive), str):
            raise RowError(result)
        return result

    return members


def _list(archive: str) -> dict[str, Member] | str:
    """The members, or the fault, which is worth remembering too."""
    members = {}
    try:
        with Path(archive).open("rb") as file:
            if file.peek(8).startswith(_COMPRESSED):
                return f"{archive} is compressed, so it cannot be read in place. Decompress it."
            with tarfile.open(fileobj=file, mode="r:") as tar:
                for entry in tar:
                    if entry.isreg():
                        name = entry.name.removeprefix("./")
                        members[name] = (name, entry.offset_data, entry.size)
    except OSError as error:
        return f"cannot open {archive} ({error.strerror}). Check the path and its permissions."
    except (tarfile.TarError, ValueError) as error:
        if not members:  # otherwise it is truncated, and the rows of the rest say so
            return f"{archive} is not a tar archive ({first_line(error)}). Copy it again."
    return members


def absent_member(name: str, archive: str) -> RowError:
    return RowError(
        f"{archive} holds no audio for {name}. Copy the archive again if it is truncated, "
        "or remove the row."
    )
