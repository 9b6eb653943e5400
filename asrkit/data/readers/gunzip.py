"""Decompress a text file, unless it expands as no corpus does."""

import gzip
import io
from typing import Any, BinaryIO

# Past each allowance, at most so many for a compressed byte.
FREE_BYTES, BYTES_PER_BYTE = 64 * 2**20, 200
FREE_LINES, LINES_PER_BYTE = 250_000, 20


class ExpandsTooFar(Exception):
    """Its message is the cause and the remedy."""


class Gunzip(io.RawIOBase):
    def __init__(self, compressed: BinaryIO) -> None:
        self.compressed, self.file = compressed, gzip.GzipFile(fileobj=compressed)
        self.lines = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self.file.read1(len(buffer))
        self.lines += content.count(b"\n") or content.count(b"\r")
        used, size = self.compressed.tell(), self.file.tell()
        is_too_large = size > max(FREE_BYTES, BYTES_PER_BYTE * used)
        if is_too_large or self.lines > max(FREE_LINES, LINES_PER_BYTE * used):
            raise ExpandsTooFar(
                f"{used:,} bytes of gzip data expand to {size:,} bytes in {self.lines:,} lines, "
                "far more than real text does. Replace the file, or decompress it if it is sound."
            )
        buffer[: len(content)] = content
        return len(content)
