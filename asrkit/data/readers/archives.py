"""Find where each member of a tar archive lies, so that it can be read in place."""

import tarfile

from asrkit.data.records import Member, RowError
from asrkit.errors import first_line

ARCHIVES_CACHED = 8  # listings that a reader keeps; a manifest names one shard after another


def list_members(archive: str) -> dict[str, Member]:
    """The archive's files by name. An unreadable archive raises `RowError`."""
    members = {}
    try:
        with tarfile.open(archive, "r:") as tar:
            for entry in filter(tarfile.TarInfo.isreg, tar):
                name = entry.name.removeprefix("./")
                members[name] = (name, entry.offset_data, entry.size)
    except OSError as error:
        cause = f"cannot open {archive} ({error.strerror})"
        raise RowError(f"{cause}. Check the path and its permissions.") from error
    except (tarfile.TarError, ValueError) as error:
        if not members:  # otherwise it is truncated, and the rows of the lost members say so
            cause = f"{archive} is compressed or is not a tar archive ({first_line(error)})"
            raise RowError(f"{cause}. Decompress it, or copy it again.") from error
    return members


def missing_member(name: str, archive: str) -> RowError:
    remedy = "Copy the archive again if it is truncated, or remove the row."
    return RowError(f"{archive} holds no audio for {name}. {remedy}")
