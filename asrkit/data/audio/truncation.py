"""Notice the audio files of which libsndfile would return only a part, without an error."""

import re
from typing import BinaryIO

import soundfile

from asrkit.data.records import RowError

_UNKNOWN_FRAMES = 2**63 - 1
# Lines of libsndfile's log, the only place where it mentions that a file ends early.
_SHORT_DATA = re.compile(r"^ *(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_SHORT_RF64 = "does not match value from 'ds64' chunk"
_SHORT_OGG = ("Last page lacks an end-of-stream bit", "Junk after the last page")
# A program that writes to a pipe cannot know the size, and states about 2 or 4 GiB instead.
_PLACEHOLDER_SIZE = 0x7F00_0000
_SPHERE_LENGTH = re.compile(rb"sample_count -i (\d+)")
_MP3_START = re.compile(rb"\xff[\xe0-\xff]|ID3")  # of a frame, or of a second file joined on
_MP3_SLACK = 2048  # bytes: the encoder's padding, and a short tag


def check_header(path: str, file: soundfile.SoundFile, header: bytes) -> None:
    """Raise `RowError` if the file holds less than its header, its first bytes, promises."""
    log = file.extra_info
    if sizes := _SHORT_DATA.search(log):
        truncated = int(sizes[2]) < int(sizes[1]) < _PLACEHOLDER_SIZE
    elif file.format == "NIST" and (length := _SPHERE_LENGTH.search(header)):
        # Some corpora count the samples of all channels together.
        truncated = file.frames * file.channels < int(length[1])
    else:
        truncated = _SHORT_RF64 in log or all(sign in log for sign in _SHORT_OGG)
    if truncated:
        raise RowError(f"{path} is truncated. Replace it or leave it out.")
    if file.frames == _UNKNOWN_FRAMES:
        raise RowError(
            f"{path} does not give its length. "
            "Replace it if it is truncated, else encode it again, to a file and not a pipe."
        )


def check_mp3_length(path: str, raw: BinaryIO) -> None:
    """Raise `RowError` if audio follows the point at which libsndfile stops decoding.

    Where an MP3 has no length header, that point is a guess from the first frame's bit rate.
    """
    raw.seek(0)
    with soundfile.SoundFile(raw) as file:
        file.seek(max(0, file.frames - 1))
        file.read(1)
        rest = raw.read(_MP3_SLACK)
    if len(rest) == _MP3_SLACK and _MP3_START.match(rest):
        raise RowError(f"{path} is an MP3 that does not give its true length. Convert it to FLAC.")
