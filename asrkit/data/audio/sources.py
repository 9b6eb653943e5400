"""Where an utterance's bytes come from: a file, a member of a tar archive, or a command."""

import functools
import io
import subprocess
import tempfile
from pathlib import Path
from typing import BinaryIO

from asrkit.data.records import RowError, Utterance

LARGEST_IN_MEMORY = 2**30  # bytes of a tar member, or of a command's output
_LONGEST_COMPLAINT = 1000


def open_source(utterance: Utterance) -> BinaryIO:
    if utterance.is_command:
        return io.BytesIO(_output_of(utterance.audio))
    if utterance.member is None:
        return Path(utterance.audio).open("rb")
    _, start, size = utterance.member
    if size > LARGEST_IN_MEMORY:
        raise RowError(f"{utterance.source} is over 1 GiB. Cut it into shorter recordings.")
    with Path(utterance.audio).open("rb") as archive:
        archive.seek(start)
        content = archive.read(size)
    if len(content) < size:
        raise RowError(f"{utterance.audio} is truncated. Copy it again.")
    return io.BytesIO(content)


@functools.lru_cache(maxsize=1)  # a recording's segments follow each other in a check
def _output_of(command: str) -> bytes:
    """`scan` yields no command that the user has not allowed."""
    with (
        tempfile.TemporaryFile() as complaints,
        subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=complaints
        ) as process,
    ):
        assert process.stdout is not None
        output = process.stdout.read(LARGEST_IN_MEMORY + 1)
        if len(output) > LARGEST_IN_MEMORY:
            process.kill()
            raise RowError(f"the command `{command}` writes over 1 GiB. Make it write less.")
        if process.wait():
            complaints.seek(0)
            said = " ".join(complaints.read(_LONGEST_COMPLAINT).decode(errors="replace").split())
            raise RowError(
                f"the command `{command}` exited with {process.returncode} ({said or 'silently'}). "
                "Make it work from the working directory."
            )
    return output
