"""The audio track of a file that FFmpeg decodes, of which any part can be read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, BinaryIO

import av
import numpy as np

from asrkit.data.audio.containers import read_at
from asrkit.data.audio.ffmpeg.packets import (
    Decoder,
    changes_midway,
    damaged,
    demuxer_errors,
    open_track,
    packets_of,
)
from asrkit.data.audio.ffmpeg.seek_index import SeekIndex, build_index
from asrkit.data.audio.remembered import remembered
from asrkit.data.audio.truncation import is_cut_short, truncated
from asrkit.data.storage.spans import ByteSpan

# These may have no table to seek by, and FFmpeg would then walk to the place from the start.
_SPLICED = ("matroska", "aac", "ac3", "amr", "mp3", "flac", "wav", "flv", "mpegts")
_CLUSTER = b"\x1f\x43\xb6\x75"  # Matroska can be entered only at the start of one
_BLOCK = 2**16


class Track:
    """It has the attributes of `soundfile.SoundFile` that a `Recording` uses."""

    extra_info = ""

    def __init__(self, name: str, raw: BinaryIO, demuxer: str) -> None:
        self.name, self.raw, self.demuxer = name, raw, demuxer
        self.format = "NIST" if demuxer == "nistsphere" else demuxer.upper()
        self.size = raw.seek(0, os.SEEK_END)
        with self._faults():
            self.index = remembered("index", name, raw, self._scan)
        self.samplerate, self.channels = self.index.rate, self.index.channels
        self.frames = self.index.frames

    def read(self, start: int, stop: int) -> np.ndarray:
        """Frames `start` to `stop` of a decode from the start, as float32 (samples, channels)."""
        point = int(np.searchsorted(self.index.points["sample"], start, side="right")) - 1
        with self._faults():
            samples = self._read_from(point, start, stop) if point > 1 else None
            if samples is None:
                samples = self._read_from(0, start, stop)
        if samples is None:
            raise truncated(self.name)
        return samples

    def _scan(self) -> SeekIndex:
        if is_cut_short(self.raw, self.demuxer):
            raise truncated(self.name)
        whole = ByteSpan(self.raw, 0, self.size)
        with (
            demuxer_errors(self.demuxer) as errors,
            open_track(self.name, whole, self.demuxer) as (container, track),
        ):
            index = build_index(self.name, container, track, self.demuxer)
            last = track.index_entries[-1] if self.demuxer == "mov" else None
            if last and last.pos + last.size > self.size:
                raise truncated(self.name)
        if errors and self.demuxer == "matroska":  # others also log what does no harm
            raise damaged(self.name, errors[0])
        return index

    def _read_from(self, point: int, start: int, stop: int) -> np.ndarray | None:
        """None if the seek has missed the point, or the packets end before `stop`."""
        later = self.index.points[point : np.searchsorted(self.index.points["sample"], stop) + 1]
        checks = dict(zip(later["packet"].tolist(), later["sample"].tolist(), strict=True))
        first, place = int(later["packet"][0]), int(later["sample"][0])
        samples = np.zeros((stop - start, self.channels), np.float32)
        with self._packets_from(point) as (decoder, packets):
            for number, packet in enumerate(packets, first):
                place = self.index.after_gaps.get(number, place)
                if checks.get(number, place) != place:
                    raise changes_midway(self.name)
                for part in decoder.decode(packet):
                    if (decoder.rate, decoder.channels) != (self.samplerate, self.channels):
                        raise changes_midway(self.name)
                    low, high = max(place, start), min(place + len(part), stop)
                    if low < high:
                        samples[low - start : high - start] = part[low - place : high - place]
                    place += len(part)
                if place >= stop:
                    return samples
        return None

    @contextmanager
    def _packets_from(self, point: int) -> Iterator[tuple[Decoder, Iterator[av.Packet | None]]]:
        """The decoder has had the pre-roll, which is the packets since the point before."""
        points, shift = self.index.points, 0
        file: ByteSpan | _Spliced = ByteSpan(self.raw, 0, self.size)
        if point and self.demuxer in _SPLICED:
            header_end, resume = (self._entry_before(points["byte"][x]) for x in (0, point - 1))
            file, shift = _Spliced(self.raw, header_end, resume), resume - header_end
        with open_track(self.name, file, self.demuxer) as (container, track):
            if point and self.demuxer not in _SPLICED:
                with suppress(av.FFmpegError):  # it then walks there
                    container.seek(int(points["pts"][point - 2]), stream=track)
            decoder, packets = Decoder(self.name, track), packets_of(container, track)
            if point:
                preroll, target = (points["byte"][point - 1 : point + 1] - shift).tolist()
                packets = _after_preroll(decoder, packets, preroll, target)
            yield decoder, chain(packets, [None])

    def _entry_before(self, byte: Any) -> int:
        if self.demuxer != "matroska":
            return int(byte)
        for end in range(byte, 0, -_BLOCK):
            start = max(0, end - _BLOCK - len(_CLUSTER))
            if (found := read_at(self.raw, start, end - start).rfind(_CLUSTER)) >= 0:
                return start + found
        return 0

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise damaged(self.name, str(error.strerror)) from error


def _after_preroll(
    decoder: Decoder, packets: Iterator[av.Packet], preroll: int, target: int
) -> Iterator[av.Packet]:
    """The packets from the byte `target`. There are none unless one is at the byte `preroll`."""
    has_begun = False
    for packet in packets:
        byte = packet.pos
        if has_begun and byte == target:
            return chain([packet], packets)
        if byte is not None and byte > (target if has_begun else preroll):
            break
        if has_begun := has_begun or byte == preroll:
            with suppress(av.FFmpegError):  # the first packets may lean on earlier ones
                decoder.decode(packet)
    return iter(())


class _Spliced:
    """A stream of a file's header, and then of its bytes from `resume` on."""

    def __init__(self, raw: BinaryIO, header_end: int, resume: int) -> None:
        self.raw, self.header_end, self.resume, self.place = raw, header_end, resume, 0

    def read(self, size: int) -> bytes:
        if self.place < self.header_end:
            size = min(size, self.header_end - self.place)
        elif self.place == self.header_end:
            self.place = self.resume
        content = read_at(self.raw, self.place, size)
        self.place += len(content)
        return content
