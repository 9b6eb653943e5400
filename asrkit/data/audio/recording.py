"""An audio file opened for decoding, with all the streams that it holds."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any, BinaryIO

import numpy as np
import soundfile
import soxr

from asrkit.data.audio.containers import Stream, find_streams
from asrkit.data.audio.sources import open_source
from asrkit.data.audio.truncation import DURATION_TOLERANCE, check_end, check_header
from asrkit.data.records import RowError, Utterance
from asrkit.limits import SAMPLE_RATES, SAMPLE_RATES_IN_WORDS

_MP3_PREROLL = 1  # seconds; a frame keeps part of its data in the frames before it
_UNCOMPRESSED = ("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")
_STRAY_BYTES = 400  # less than the tolerance's worth, even of GSM
_BIG_ENDIAN = ("AIFF", "AU", "CAF")  # unless the file says otherwise


class Recording:
    """Streams in a row, at the highest of their rates. A mono stream sounds on all channels."""

    def __init__(self, name: str, raw: BinaryIO, files: list[soundfile.SoundFile]) -> None:
        self.name, self.raw, self.files = name, raw, files
        self.samplerate: int = max(file.samplerate for file in files)
        self.channels: int = max(file.channels for file in files)
        if any(file.channels not in (1, self.channels) for file in files):
            raise RowError(f"{name} chains streams whose channels differ. Convert each alone.")
        lengths = (file.frames * self.samplerate // file.samplerate for file in files)
        self.starts = [0, *accumulate(lengths)]
        self.frames: int = self.starts[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        """Frames `start` to `stop`, as float32 (samples, channels)."""
        parts = [
            self._read_stream(file, max(start, first) - first, min(stop, end) - first)
            for file, first, end in zip(self.files, self.starts, self.starts[1:], strict=False)
            if start < end and stop > first
        ]
        empty = np.zeros((0, self.channels), np.float32)
        samples = parts[0] if len(parts) == 1 else np.concatenate([empty, *parts])
        if len(samples) < stop - start - DURATION_TOLERANCE * self.samplerate:
            raise RowError(
                f"{self.name} ends before the length that its header gives. "
                "Replace it if it is truncated, else convert it to FLAC."
            )
        if stop == self.frames and len(self.files) == 1:
            check_end(self.name, self.files[0].format, self.raw)
        return samples

    def _read_stream(self, file: soundfile.SoundFile, start: int, stop: int) -> np.ndarray:
        start, stop = (frame * file.samplerate // self.samplerate for frame in (start, stop))
        first = start if file.seekable() else 0
        if file.format == "MP3":
            first = max(0, first - _MP3_PREROLL * file.samplerate)
        if first:
            file.seek(first)
        samples = file.read(stop - first, dtype="float32", always_2d=True)[start - first :]
        if file.samplerate != self.samplerate:
            samples = soxr.resample(samples, file.samplerate, self.samplerate, quality="HQ")
        return samples if file.channels == self.channels else samples.repeat(self.channels, 1)


@contextmanager
def open_recording(utterance: Utterance) -> Iterator[Recording]:
    """Faults of the file, on opening or on reading, raise `RowError`."""
    name = utterance.source
    try:
        with ExitStack() as stack:
            # First, as libsndfile would only say "System error".
            raw = stack.enter_context(open_source(utterance))
            if name.lower().endswith(".raw"):
                raise RowError(f"{name} has no header to give its rate. Convert it to WAV or FLAC.")
            streams = find_streams(raw)
            # By its name libsndfile reads a file itself, which is faster than through Python.
            by_name = len(streams) == 1 and utterance.is_local_file
            files = [stack.enter_context(_open(name, raw, x, by_name)) for x in streams]
            yield Recording(name, raw, files)
    except OSError as error:
        reason = f"cannot open {name} ({error.strerror})"
        raise RowError(f"{reason}. Check the path and its permissions.") from error
    except MemoryError as error:
        raise RowError(
            f"{name} is too long to fit in memory. Split it, or replace it if it is damaged."
        ) from error
    except soundfile.LibsndfileError as error:
        raise RowError(
            f"cannot decode {name} ({error.error_string.rstrip('.') or 'it is damaged'}). "
            "Replace it if it is damaged, else convert it to WAV, FLAC, MP3 or Opus."
        ) from error


@contextmanager
def _open(name: str, raw: BinaryIO, stream: Stream, by_name: bool) -> Iterator[soundfile.SoundFile]:
    source = os.fsencode(name) if by_name else _Bytes(raw, stream.start, stream.stop)
    with soundfile.SoundFile(source) as file:
        if file.samplerate not in SAMPLE_RATES:
            raise RowError(
                f"{name} claims a sample rate of {file.samplerate:,} Hz, and asrkit takes "
                f"{SAMPLE_RATES_IN_WORDS}. Correct its header, or replace it."
            )
        check_header(name, file, stream, raw)
        is_compressed = not file.subtype.startswith(_UNCOMPRESSED)
        if stream.surplus <= (_STRAY_BYTES if is_compressed else 0):
            yield file
            return
        if is_compressed:
            raise RowError(
                f"{name} holds more audio than its header gives, as after a recorder's crash. "
                "Convert it with `sox --ignore-length`."
            )
        usual = "BIG" if file.format in _BIG_ENDIAN else "LITTLE"
        endian = usual if file.endian == "FILE" else file.endian
        samples = _Bytes(raw, stream.data_start, stream.stop)
        encoding = file.samplerate, file.channels, file.subtype, endian
        with soundfile.SoundFile(samples, "r", *encoding, format="RAW") as headerless:
            yield headerless


class _Bytes(io.RawIOBase):
    """A span of `raw` as a file of its own."""

    def __init__(self, raw: BinaryIO, start: int, stop: int) -> None:
        self.raw, self.start, self.size, self.place = raw, start, stop - start, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.place = max(0, offset + (0, self.place, self.size)[whence])
        return self.place

    def readinto(self, buffer: Any) -> int:
        self.raw.seek(self.start + min(self.place, self.size))
        content = self.raw.read(max(0, min(len(buffer), self.size - self.place)))
        buffer[: len(content)] = content
        self.place += len(content)
        return len(content)
