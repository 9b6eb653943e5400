"""An audio file opened for decoding, with all the streams that it holds."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

import numpy as np
import soundfile
import soxr

from asrkit.data.audio.containers import Stream, find_streams, read_at
from asrkit.data.audio.ffmpeg.demuxers import LIBSNDFILE_FIRST, demuxer_of
from asrkit.data.audio.mp3 import has_true_length
from asrkit.data.audio.sources import open_source
from asrkit.data.audio.truncation import DURATION_TOLERANCE, UNKNOWN_FRAMES, check_end, check_header
from asrkit.data.records import RowError, Utterance
from asrkit.data.storage.spans import ByteSpan
from asrkit.limits import SAMPLE_RATES, SAMPLE_RATES_IN_WORDS

if TYPE_CHECKING:
    from asrkit.data.audio.ffmpeg.track import Track

AudioFile: TypeAlias = "soundfile.SoundFile | Track"

_UNRECOGNISED = (1, 7)  # libsndfile's error codes; the second is for a file that is named .mp3
_MP3_PREROLL = 1  # seconds; a frame keeps part of its data in the frames before it
_UNCOMPRESSED = ("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")
_MAX_IN_MEMORY = 2**26  # bytes
_STRAY_BYTES = 400  # less than the tolerance's worth, even of GSM
_BIG_ENDIAN = ("AIFF", "AU", "CAF")  # unless the file says otherwise


class Recording:
    """Streams in a row, at the highest of their rates. A mono stream sounds on all channels."""

    def __init__(self, name: str, raw: BinaryIO, files: list[AudioFile]) -> None:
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

    def _read_stream(self, file: AudioFile, start: int, stop: int) -> np.ndarray:
        start, stop = (frame * file.samplerate // self.samplerate for frame in (start, stop))
        if not isinstance(file, soundfile.SoundFile):
            return file.read(start, stop)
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
def open_recording(utterance: Utterance, *, whole: bool = False) -> Iterator[Recording]:
    """Faults of the file, on opening or on reading, raise `RowError`.

    `whole` says that all of it will be decoded, which for a part of a shard is faster in memory.
    """
    name = utterance.source
    try:
        # The file is opened here first, as libsndfile would only say "System error".
        with open_source(utterance) as source:
            in_memory = whole and isinstance(source, ByteSpan) and source.size < _MAX_IN_MEMORY
            raw = io.BytesIO(source.read()) if in_memory else source
            with open_encoded(name, raw, is_path=utterance.is_local_file) as recording:
                yield recording
    except OSError as error:
        reason = f"cannot open {name} ({error.strerror})"
        raise RowError(f"{reason}. Check the path and its permissions.") from error


@contextmanager
def open_encoded(name: str, raw: BinaryIO, *, is_path: bool = False) -> Iterator[Recording]:
    """The audio file that is all of `raw`. With `is_path`, it is also on disk under `name`."""
    if name.lower().endswith(".raw"):
        raise RowError(f"{name} has no header to give its rate. Convert it to WAV or FLAC.")
    try:
        with ExitStack() as stack:
            yield Recording(name, raw, _open_streams(name, raw, is_path, stack))
    except MemoryError as error:
        raise RowError(
            f"{name} is too long to fit in memory. Split it, or replace it if it is damaged."
        ) from error
    except soundfile.LibsndfileError as error:
        if error.code in _UNRECOGNISED:
            cause = (
                "it is no kind of audio that asrkit reads" if read_at(raw, 0, 1) else "it is empty"
            )
            raise RowError(
                f"cannot decode {name} ({cause}). Give audio or video, such as WAV, FLAC, MP3, "
                "M4A, MP4 or WebM."
            ) from error
        raise RowError(
            f"cannot decode {name} ({error.error_string.rstrip('.') or 'it is damaged'}). "
            "Replace it if it is damaged, else convert it to WAV, FLAC, MP3 or Opus."
        ) from error


def _open_streams(name: str, raw: BinaryIO, is_path: bool, stack: ExitStack) -> list[AudioFile]:
    """With libsndfile where it reads the file well, since it opens and seeks faster."""
    demuxer, streams = demuxer_of(raw), find_streams(raw)
    if demuxer and demuxer not in LIBSNDFILE_FIRST:
        return [_open_track(name, raw, streams[0], demuxer)]
    # By its name libsndfile reads a file itself, which is faster than through Python.
    by_name = is_path and len(streams) == 1
    files: list[AudioFile] = []
    for stream in streams:
        source: object = os.fsencode(name) if by_name else ByteSpan(raw, stream.start, stream.stop)
        if isinstance(raw, io.BytesIO) and len(streams) == 1:
            source = io.BytesIO(raw.getvalue())  # shares the bytes, and has a position of its own
        try:
            file = stack.enter_context(soundfile.SoundFile(source))
        except soundfile.LibsndfileError:
            if demuxer is None or len(streams) > 1:
                raise
            return [_open_track(name, raw, stream, demuxer)]
        if len(streams) == 1 and _lacks_length(name, raw, file):
            return [_open_track(name, raw, stream, file.format.lower())]
        _check(name, raw, stream, file, is_compressed=not file.subtype.startswith(_UNCOMPRESSED))
        if stream.surplus > 0 and file.subtype.startswith(_UNCOMPRESSED):
            file = stack.enter_context(_without_header(raw, stream, file))
        files.append(file)
    return files


def _lacks_length(name: str, raw: BinaryIO, file: soundfile.SoundFile) -> bool:
    """As a file that was written to a pipe does."""
    if (kind := file.format) == "MP3":
        return not has_true_length(name, raw, file)
    return kind == "FLAC" and file.frames == UNKNOWN_FRAMES


def _open_track(name: str, raw: BinaryIO, stream: Stream, demuxer: str) -> "Track":
    from asrkit.data.audio.ffmpeg.track import Track  # PyAV is slow to import

    track = Track(name, raw, demuxer)
    _check(name, raw, stream, track, is_compressed=True)
    return track


def _check(name: str, raw: BinaryIO, stream: Stream, file: AudioFile, is_compressed: bool) -> None:
    if file.samplerate not in SAMPLE_RATES:
        raise RowError(
            f"{name} claims a sample rate of {file.samplerate:,} Hz, and asrkit takes "
            f"{SAMPLE_RATES_IN_WORDS}. Correct its header, or replace it."
        )
    check_header(name, file, stream, raw)
    if is_compressed and stream.surplus > _STRAY_BYTES:
        raise RowError(
            f"{name} holds more audio than its header gives, as after a recorder's crash. "
            "Convert it with `sox --ignore-length`."
        )


def _without_header(
    raw: BinaryIO, stream: Stream, file: soundfile.SoundFile
) -> soundfile.SoundFile:
    """All the samples of `file`, whose header gives too few."""
    usual = "BIG" if file.format in _BIG_ENDIAN else "LITTLE"
    endian = usual if file.endian == "FILE" else file.endian
    samples = ByteSpan(raw, stream.data_start, stream.stop)
    encoding = file.samplerate, file.channels, file.subtype, endian
    return soundfile.SoundFile(samples, "r", *encoding, format="RAW")
