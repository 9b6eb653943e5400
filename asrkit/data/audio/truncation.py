"""Notice the audio files of which a decoder would return only a part, without an error."""

import os
import re
import struct
from itertools import islice
from typing import Any, BinaryIO

from asrkit.data.audio.containers import Stream, ends_within_ogg_page, find_all, ogg_starts, read_at
from asrkit.data.records import RowError

# Seconds. Covers rounded durations and the padding that MP3 decoders disagree about.
DURATION_TOLERANCE = 0.25
UNKNOWN_FRAMES = 2**63 - 1  # as libsndfile gives it
# Lines of libsndfile's log, the only place where it mentions that an Ogg file ends early.
_SHORT_OGG = ("Last page lacks an end-of-stream bit", "Junk after the last page")
_SPHERE_LENGTH = re.compile(rb"sample_count -i (\d+)")
_FLAC_START = b"fLaC\0\0\0\x22"  # with the size of its first block
# Where a header gives the size of its file, and in what type.
_FILE_SIZES = {
    "avi": (rb"\ARIFF(....)", "<I"),
    "asf": (rb"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{32}(.{8})", "<Q"),  # in File Properties
    "flv": (rb"\x08filesize\0(.{8})", ">d"),
}
_HEADER_BYTES = 2**16
_UNKNOWN_SIZE = 2**32 - 1  # from a pipe


def check_header(path: str, file: Any, stream: Stream, raw: BinaryIO) -> None:
    """Raise `RowError` if the stream holds less than its header promises, beyond the tolerance."""
    missing = 0.0  # frames
    if stream.surplus < 0:
        held = stream.stop - stream.data_start
        missing = -stream.surplus * file.frames / held if file.frames else UNKNOWN_FRAMES
    elif file.format == "NIST":
        raw.seek(0)
        stated = int(found[1]) if (found := _SPHERE_LENGTH.search(raw.read(1024))) else 0
        # Some corpora count the samples of all channels together.
        missing = stated / file.channels - file.frames
    elif file.format == "OGG" and all(sign in file.extra_info for sign in _SHORT_OGG):
        missing = UNKNOWN_FRAMES
    if missing > DURATION_TOLERANCE * file.samplerate:
        raise truncated(path)
    if file.frames == UNKNOWN_FRAMES:
        raise RowError(
            f"{path} does not give its length. "
            "Replace it if it is truncated, else encode it again, to a file and not a pipe."
        )


def check_end(path: str, kind: str, raw: BinaryIO) -> None:
    """Raise `RowError` if audio follows the point at which the decoder stops."""
    starts = {"FLAC": find_all(raw, _FLAC_START), "OGG": ogg_starts(raw)}.get(kind, iter(()))
    if any(islice(starts, 1, None)):
        raise RowError(
            f"{path} is several files joined byte by byte, of which only the first can be read. "
            "Join them with an audio tool, such as sox."
        )


def is_cut_short(raw: BinaryIO, demuxer: str) -> bool:
    """For the containers whose end FFmpeg takes to be wherever their bytes stop."""
    size = raw.seek(0, os.SEEK_END)
    if demuxer not in _FILE_SIZES:
        return demuxer == "ogg" and ends_within_ogg_page(raw, size)
    pattern, layout = _FILE_SIZES[demuxer]
    found = re.search(pattern, read_at(raw, 0, _HEADER_BYTES), re.DOTALL)
    stated = struct.unpack(layout, found[1])[0] if found else 0
    return size < stated != _UNKNOWN_SIZE


def truncated(path: str) -> RowError:
    return RowError(f"{path} is truncated. Replace it or leave it out.")
