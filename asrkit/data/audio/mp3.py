"""Whether libsndfile knows an MP3's length, beyond which it reads nothing."""

import os
import re
from functools import partial
from typing import BinaryIO

import soundfile

from asrkit.data.audio.containers import after_id3, read_at
from asrkit.data.audio.remembered import remembered
from asrkit.data.audio.truncation import DURATION_TOLERANCE

# In the first frame: flags, the number of frames, and usually the number of bytes.
_LENGTH_HEADER = re.compile(
    rb"(?:Xing|Info)\0\0\0(?:[\3\7\13\17]....(....)|[\1\5\11\15])", re.DOTALL
)
_HEAD_BYTES = 64
_MORE_MP3 = re.compile(rb"\xff[\xe0-\xff]|ID3")  # a frame, or a second file joined on
_SLACK = 2048  # bytes: the encoder's padding, and a short tag


def has_true_length(name: str, raw: BinaryIO, file: soundfile.SoundFile) -> bool:
    """A truncated file's header is true, and reading it reports the truncation."""
    start = after_id3(raw, 0)
    header = _LENGTH_HEADER.search(read_at(raw, start, _HEAD_BYTES))
    if header and start + int.from_bytes(header[1] or b"") + _SLACK > raw.seek(0, os.SEEK_END):
        return True
    ends_early, goes_on = remembered("end", name, raw, partial(_look_at_end, raw, file))
    return not goes_on and (header is not None or not ends_early)


def _look_at_end(raw: BinaryIO, file: soundfile.SoundFile) -> tuple[bool, bool]:
    """Without a length header, as from a pipe, the end is a guess from the first bit rate."""
    margin = int(DURATION_TOLERANCE * file.samplerate) + 1
    raw.seek(0)
    try:
        with soundfile.SoundFile(raw) as again:
            again.seek(max(0, file.frames - margin))
            ends_early = len(again.read(margin)) == 0
            rest = raw.read(_SLACK)
    except soundfile.LibsndfileError:  # it starts within a frame, or the guess is past the end
        return True, False
    return ends_early, len(rest) == _SLACK and bool(_MORE_MP3.match(rest))
