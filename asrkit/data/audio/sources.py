"""Where an utterance's bytes come from: a file, a member of a tar archive, or a command."""

import functools
import io
import subprocess
import tarfile
import tempfile
from pathlib import Path
from typing import BinaryIO

from asrkit.data.records import Member, RowError, Utterance
from asrkit.errors import first_line

MAX_BYTES_IN_MEMORY = 2**30  # bytes of a tar member, or of a command's output
_MAX_STDERR_BYTES = 1000
ARCHIVES_CACHED = 8  # listings that a reader keeps; a manifest names one shard after another


def open_source(utterance: Utterance) -> BinaryIO:
    if utterance.is_command:
        return io.BytesIO(_output_of(utterance.audio))
    if utterance.member is None:
        return Path(utterance.audio).open("rb")
    _, start, size = utterance.member
    if size > MAX_BYTES_IN_MEMORY:
        raise RowError(f"{utterance.source} is over 1 GiB. Cut it into shorter recordings.")
    with Path(utterance.audio).open("rb") as archive:
        archive.seek(start)
        content = archive.read(size)
    if len(content) < size:
        raise RowError(f"{utterance.audio} is truncated. Copy it again.")
    return io.BytesIO(content)


def list_members(archive: str) -> dict[str, Member]:
    """A tar archive's files by name. An unreadable archive raises `RowError`."""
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


@functools.lru_cache(maxsize=1)  # a recording's segments follow each other in a check
def _output_of(command: str) -> bytes:
    """The command's standard output. `scan` yields no command that the user has not allowed."""
    with (
        tempfile.TemporaryFile() as stderr,
        subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr
        ) as process,
    ):
        assert process.stdout is not None
        output = process.stdout.read(MAX_BYTES_IN_MEMORY + 1)
        if len(output) > MAX_BYTES_IN_MEMORY:
            process.kill()
            raise RowError(f"the command `{command}` writes over 1 GiB. Make it write less.")
        if process.wait():
            stderr.seek(0)
            text = " ".join(stderr.read(_MAX_STDERR_BYTES).decode(errors="replace").split())
            raise RowError(
                f"the command `{command}` exited with {process.returncode} ({text or 'silently'}). "
                "Make it work from the working directory."
            )
    return output
