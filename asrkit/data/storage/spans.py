"""A part of a file, as a file of its own."""

import io
import os
from typing import Any, BinaryIO


class ByteSpan(io.RawIOBase):
    """Bytes `start` to `stop` of `raw`. With `owns`, closing it closes `raw`."""

    def __init__(self, raw: BinaryIO, start: int, stop: int, *, owns: bool = False) -> None:
        self.raw, self.start, self.size, self.owns = raw, start, stop - start, owns
        self.place = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.place = max(0, offset + (0, self.place, self.size)[whence])
        return self.place

    def read(self, size: int = -1) -> bytes:
        left = max(0, self.size - self.place)
        self.raw.seek(self.start + min(self.place, self.size))
        content = self.raw.read(left if size < 0 else min(size, left))
        self.place += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def close(self) -> None:
        if self.owns:
            self.raw.close()
        super().close()


def open_span(file: BinaryIO, start: int, stop: int) -> BinaryIO:
    """It takes `file` over."""
    span: Any = ByteSpan(file, start, stop, owns=True)
    return span
