"""The containers that FFmpeg may read, by their first bytes.

FFmpeg's own guess would take a tar or Parquet file of MP3s for one MP3, and would follow a
playlist to other files and to the network. So it is always told which demuxer to use.
"""

import re
from typing import BinaryIO

from asrkit.data.audio.containers import after_id3, read_at

_SIGNATURES = {
    # HEIF and AVIF images are in MP4's container too.
    "mov": rb"....ftyp(?!hei|hev|avi|mif1|msf1|crx)|\0...(?:moov|mdat|wide|free)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "avi": rb"RIFF....AVI\x20",
    "flv": rb"FLV\x01",
    "mpeg": rb"\0\0\x01\xba",
    "mpegts": rb"(?=.{0,200}\xff)(?:(?:G.{187}){4}|(?:....G.{187}){4})",  # text has no 0xFF
    "aac": rb"\xff[\xf0\xf1\xf8\xf9]",  # ADTS
    "ac3": rb"\x0b\x77",
    "amr": rb"\#!AMR(?:-WB)?\n",
    "shn": rb"ajkg[\0-\3]",
    "wav": rb"RIFF....WAVE",
    "caf": rb"caff\0",
    "ogg": rb"OggS\0",
    "nistsphere": rb"NIST_1A\n",
}
LIBSNDFILE_FIRST = ("wav", "caf", "ogg", "nistsphere")  # it lacks only some of their codecs
_ANY = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), x) for name, x in _SIGNATURES.items()), re.DOTALL
)
_HEAD_BYTES = 768


def demuxer_of(raw: BinaryIO) -> str | None:
    head = read_at(raw, 0, _HEAD_BYTES)
    if head.startswith(b"ID3"):
        head = read_at(raw, after_id3(raw, 0), _HEAD_BYTES)
    found = _ANY.match(head)
    return found.lastgroup if found else None
