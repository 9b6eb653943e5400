"""Find the audio in a file's bytes, where libsndfile would trust the first header alone.

A recorder that is killed leaves a stale size, and `cat` or a radio stream chains whole files.
"""

import os
import re
import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import BinaryIO, NamedTuple


class Stream(NamedTuple):
    """The bytes of one audio file within another, which is usually all of it."""

    start: int
    stop: int
    data_start: int = 0  # of the samples, if a header gives their size in bytes
    surplus: int = 0  # bytes of samples beyond that size; negative if some are missing


class _Chunks(NamedTuple):
    """How a container lays out its chunks. Sizes are in bytes."""

    first: int
    header: struct.Struct  # a tag and a size
    alignment: int = 2
    before_samples: int = 0  # in the data chunk
    counted: int = 0  # of the header, in the size


_RIFF = _Chunks(12, struct.Struct("<4sI"))
_LAYOUTS = {
    b"RIFF": _RIFF,
    b"RF64": _RIFF,
    b"RIFX": _Chunks(12, struct.Struct(">4sI")),
    b"FORM": _Chunks(12, struct.Struct(">4sI"), before_samples=8),  # AIFF
    b"caff": _Chunks(8, struct.Struct(">4sQ"), alignment=1, before_samples=4),
    b"riff": _Chunks(40, struct.Struct("<4s12xQ"), alignment=8, counted=24),  # Wave64
}
_AU = b".snd"
_MAX_CHUNKS = 1000
_CHUNK_TAG = re.compile(rb"[!-~][ -~]{3}")
_LARGEST_METADATA = 2**24  # bytes; so samples are seldom taken for a chunk's tag and size
_TAGS = re.compile(rb"LIST|ID3[\2-\4 ]|id3 |TAG|APETAGEX")  # their size is absent or often wrong
# A program that writes to a pipe cannot know the size, and states about 2 or 4 GiB instead.
_PLACEHOLDERS = (range(0x7F00_0000, 2**32), range(2**63 - 2**10, 2**64))
_BLOCK = 2**20
_LONGEST_TAIL = 2**16  # bytes after the samples, in which a chained file is looked for
_OGG_START = b"OggS\0\x02" + bytes(8)  # a stream's first page, at granule position 0
_OGG_PAGE = re.compile(rb"OggS\0[\0-\x07].{8}(.{4})", re.DOTALL)  # with its serial number
_LARGEST_OGG_PAGE = 65_307


def find_streams(raw: BinaryIO) -> list[Stream]:
    size = raw.seek(0, os.SEEK_END)
    if read_at(raw, 0, len(_OGG_START)) == _OGG_START:
        return _ogg_streams(raw, size)
    streams = [_stream_at(raw, 0, size)]
    while streams[-1].stop < size:
        streams.append(_stream_at(raw, streams[-1].stop, size))
    return streams


def after_id3(raw: BinaryIO, start: int) -> int:
    """Where the file's own header begins, after a tag at `start` if there is one."""
    if not (head := read_at(raw, start, 10)).startswith(b"ID3"):
        return start
    return start + 10 + sum(byte << 7 * n for n, byte in enumerate(head[:5:-1]))


def _stream_at(raw: BinaryIO, start: int, size: int) -> Stream:
    header_start = after_id3(raw, start)
    magic = read_at(raw, header_start, 4)
    if not (found := _stated_data(raw, header_start, magic)):
        return Stream(start, size)
    data_start, stated = found
    if (end := data_start + stated) >= size:
        is_unknown = magic != b"RF64" and any(stated in sizes for sizes in _PLACEHOLDERS)
        return Stream(start, size, data_start, 0 if is_unknown else size - end)
    tail = read_at(raw, end, _LONGEST_TAIL)
    unpadded = tail.lstrip(b"\0"), tail[stated % 2 :]
    if not (any(_is_metadata(x, magic) for x in unpadded) or _is_padding(raw, end)):
        return Stream(start, size, data_start, size - end)
    headers = (end + found.start() for found in re.finditer(re.escape(magic), tail))
    return Stream(start, next((x for x in headers if _stated_data(raw, x, magic)), size))


def _is_metadata(tail: bytes, magic: bytes) -> bool:
    """Whether what follows the samples is a chunk, a tag or another file, and not more samples."""
    header = _LAYOUTS.get(magic, _RIFF).header
    if tail.startswith(magic) or _TAGS.match(tail):
        return True
    if len(tail) < header.size:
        return False
    tag, size = header.unpack_from(tail)
    return bool(_CHUNK_TAG.fullmatch(tag)) and size <= _LARGEST_METADATA


def _stated_data(raw: BinaryIO, start: int, magic: bytes) -> tuple[int, int] | None:
    """Where the samples start, and their size as the header at `start` gives it."""
    if magic == _AU:
        offset, size = (int.from_bytes(read_at(raw, start + n, 4)) for n in (4, 8))
        return start + offset, size
    if layout := _LAYOUTS.get(magic):
        for tag, body, size in _chunks(raw, start + layout.first, layout):
            if tag in (b"data", b"SSND"):
                if magic == b"RF64":
                    size = int.from_bytes(read_at(raw, start + 28, 8), "little")
                return body + layout.before_samples, max(0, size - layout.before_samples)
    return None


def _chunks(raw: BinaryIO, place: int, layout: _Chunks) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's tag, and the start and size of its body."""
    end = raw.seek(0, os.SEEK_END)
    for _ in range(_MAX_CHUNKS):
        if (body := place + layout.header.size) > end:
            return
        tag, size = layout.header.unpack(read_at(raw, place, layout.header.size))
        size = max(0, size - layout.counted)
        yield tag, body, size
        place = _past_padding(raw, body + size, size, layout)


def _past_padding(raw: BinaryIO, end: int, size: int, layout: _Chunks) -> int:
    """Where the chunk starts that follows one of `size`. Some writers leave the padding out."""
    padding = -size % layout.alignment
    if not padding or end >= raw.seek(0, os.SEEK_END) or _CHUNK_TAG.match(read_at(raw, end, 4)):
        return end
    return end + padding


def _is_padding(raw: BinaryIO, place: int) -> bool:
    """Whether one byte fills the rest of the file: 0, or 0xFF as in erased flash memory."""
    filler = read_at(raw, place, 1)
    return not any(block.strip(filler) for block in iter(lambda: raw.read(2**16), b""))


def _ogg_streams(raw: BinaryIO, size: int) -> list[Stream]:
    """Chained streams have serial numbers of their own, so a large file is seldom read through."""
    if size > _BLOCK:
        last_serials = _OGG_PAGE.findall(read_at(raw, size - _LARGEST_OGG_PAGE, _LARGEST_OGG_PAGE))
        if last_serials[-1:] == [read_at(raw, len(_OGG_START), 4)]:
            return [Stream(0, size)]
    return [Stream(*span) for span in pairwise([*ogg_starts(raw), size])]


def ogg_starts(raw: BinaryIO) -> Iterator[int]:
    """Of chained streams. First pages that follow each other are of streams that play together."""
    page_end = -1
    for place in find_all(raw, _OGG_START):
        if place != page_end:
            yield place
        page_end = _ogg_page_end(raw, place)


def ends_within_ogg_page(raw: BinaryIO, size: int) -> bool:
    start = max(0, size - _LARGEST_OGG_PAGE)
    pages = [*_OGG_PAGE.finditer(read_at(raw, start, _LARGEST_OGG_PAGE))]
    return not pages or _ogg_page_end(raw, start + pages[-1].start()) > size


def _ogg_page_end(raw: BinaryIO, start: int) -> int:
    segments = read_at(raw, start + 27, int.from_bytes(read_at(raw, start + 26, 1)))
    return start + 27 + len(segments) + sum(segments)


def find_all(raw: BinaryIO, marker: bytes) -> Iterator[int]:
    for start in range(0, raw.seek(0, os.SEEK_END), _BLOCK):
        block, place = read_at(raw, start, _BLOCK + len(marker) - 1), -1
        while (place := block.find(marker, place + 1)) >= 0:
            yield start + place


def read_at(raw: BinaryIO, start: int, size: int) -> bytes:
    raw.seek(start)
    return raw.read(size)
