"""Notice the audio files of which libsndfile would return only a part, without an error."""

import re
from itertools import islice
from typing import BinaryIO

import soundfile

from asrkit.data.audio.containers import Stream, find_all, ogg_starts
from asrkit.data.records import RowError

# Seconds. Covers rounded durations and the padding that MP3 decoders disagree about.
DURATION_TOLERANCE = 0.25
_UNKNOWN_FRAMES = 2**63 - 1
# Lines of libsndfile's log, the only place where it mentions that an Ogg file ends early.
_SHORT_OGG = ("Last page lacks an end-of-stream bit", "Junk after the last page")
_SPHERE_LENGTH = re.compile(rb"sample_count -i (\d+)")
_FLAC_START = b"fLaC\0\0\0\x22"  # with the size of its first block
_MP3_START = re.compile(rb"\xff[\xe0-\xff]|ID3")  # of a frame, or of a second file joined on
_MP3_SLACK = 2048  # bytes: the encoder's padding, and a short tag


def check_header(path: str, file: soundfile.SoundFile, stream: Stream, raw: BinaryIO) -> None:
    """Raise `RowError` if the stream holds less than its header promises, beyond the tolerance."""
    missing = 0.0  # frames
    if stream.surplus < 0:
        held = stream.stop - stream.data_start
        missing = -stream.surplus * file.frames / held if file.frames else _UNKNOWN_FRAMES
    elif file.format == "NIST":
        raw.seek(0)
        stated = int(found[1]) if (found := _SPHERE_LENGTH.search(raw.read(1024))) else 0
        # Some corpora count the samples of all channels together.
        missing = stated / file.channels - file.frames
    elif file.format == "OGG" and all(sign in file.extra_info for sign in _SHORT_OGG):
        missing = _UNKNOWN_FRAMES
    if missing > DURATION_TOLERANCE * file.samplerate:
        raise RowError(f"{path} is truncated. Replace it or leave it out.")
    if file.frames == _UNKNOWN_FRAMES:
        raise RowError(
            f"{path} does not give its length. "
            "Replace it if it is truncated, else encode it again, to a file and not a pipe."
        )


def check_end(path: str, kind: str, raw: BinaryIO) -> None:
    """Raise `RowError` if audio follows the point at which libsndfile stops decoding."""
    if kind == "MP3" and _has_more_mp3(raw):
        raise RowError(f"{path} is an MP3 that does not give its true length. Convert it to FLAC.")
    starts = {"FLAC": find_all(raw, _FLAC_START), "OGG": ogg_starts(raw)}.get(kind, iter(()))
    if any(islice(starts, 1, None)):
        raise RowError(
            f"{path} is several files joined byte by byte, of which only the first can be read. "
            "Join them with an audio tool, such as sox."
        )


def _has_more_mp3(raw: BinaryIO) -> bool:
    """Where an MP3 has no length header, its end is a guess from the first frame's bit rate."""
    raw.seek(0)
    with soundfile.SoundFile(raw) as file:
        file.seek(max(0, file.frames - 1))
        file.read(1)
        rest = raw.read(_MP3_SLACK)
    return len(rest) == _MP3_SLACK and bool(_MP3_START.match(rest))
