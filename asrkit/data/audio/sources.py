"""Where an utterance's bytes come from: a file, a URL, a shard, a command, or a lhotse cut."""

import functools
import io
import subprocess
import tempfile
from typing import BinaryIO

from asrkit.data.records import RowError, Utterance
from asrkit.data.storage.parquet import open_cell
from asrkit.data.storage.paths import as_path
from asrkit.data.storage.tar import open_member

MAX_BYTES_IN_MEMORY = 2**30  # of a command's output, or of a cut's samples
_MAX_STDERR_BYTES = 1000


def open_source(utterance: Utterance) -> BinaryIO:
    if utterance.cut:
        return io.BytesIO(_audio_of(utterance.cut))
    if utterance.is_command:
        return io.BytesIO(_output_of(utterance.audio))
    if utterance.member:
        return open_member(utterance.audio, utterance.member)
    if utterance.cell:
        return open_cell(utterance.audio, utterance.cell)
    return as_path(utterance.audio).open("rb")


@functools.lru_cache(maxsize=1)  # a check opens each row several times
def _audio_of(cut: str) -> bytes:
    from asrkit.data.cut_loading import cut_as_wav  # lhotse is slow to import

    return cut_as_wav(cut)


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
