"""Find where each member of a tar archive lies, so that it can be read in place."""

import functools
import tarfile
from collections.abc import Callable

from asrkit.data.records import Member, RowError
from asrkit.errors import first_line

_ARCHIVES_CACHED = 8  # a manifest lists one shard after another


def archive_lister() -> Callable[[str], dict[str, Member]]:
    """Return a function from an archive to its members by name. It raises `RowError`."""
    listing = functools.lru_cache(_ARCHIVES_CACHED)(_list)

    def members(archive: str) -> dict[str, Member]:
        if isinstance(result := listing(archive), str):
            raise RowError(result)
        return result

    return members


def _list(archive: str) -> dict[str, Member] | str:
    """The members, or an error message, which is returned so that it is cached too."""
    members = {}
    try:
        with tarfile.open(archive, "r:") as tar:
            for entry in tar:
                if entry.isreg():
                    name = entry.name.removeprefix("./")
                    members[name] = (name, entry.offset_data, entry.size)
    except OSError as error:
        return f"cannot open {archive} ({error.strerror}). Check the path and its permissions."
    except (tarfile.TarError, ValueError) as error:
        if not members:  # otherwise it is truncated, and the rows of the lost members say so
            cause = f"{archive} is compressed or is not a tar archive ({first_line(error)})"
            return f"{cause}. Decompress it, or copy it again."
    return members


def missing_member(name: str, archive: str) -> RowError:
    return RowError(
        f"{archive} holds no audio for {name}. Copy the archive again if it is truncated, "
        "or remove the row."
    )
