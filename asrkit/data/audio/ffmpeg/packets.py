"""A container's audio as packets, and their decoder, through PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard, Disposition

from asrkit.data.records import RowError

# No demuxer that asrkit lists opens another file or an address. This holds if one should try.
_OPTIONS = {"protocol_whitelist": "none"}
# FFmpeg's own Opus decoder holds samples back in some modes, so a packet's count would vary.
_DECODERS = {"opus": "libopus"}
_TAGS = (b"ID3", b"TAG", b"APETAGEX")  # between MP3s that were joined byte by byte
_AMR_RATES = {"amr_nb": 8000, "amr_wb": 16_000}  # a frame is 20 ms
_AMR_PAUSE_BYTES = 6  # at most, in the frames that a phone sends in a pause (DTX)


@contextmanager
def open_track(name: str, file: Any, demuxer: str) -> Iterator[tuple[InputContainer, Any]]:
    """The container, and its audio stream: the first that is marked as default, else the first."""
    with av.open(
        file, "r", format=demuxer, container_options=_OPTIONS, metadata_errors="replace"
    ) as container:
        if not (tracks := container.streams.audio):
            raise RowError(f"{name} has no audio track. Give a file with sound, or leave it out.")
        track = next((x for x in tracks if x.disposition & Disposition.default), tracks[0])
        if track.codec_context is None:
            tool = "sph2pipe" if demuxer == "nistsphere" else "the program that wrote it"
            raise RowError(f"{name} is in a codec that FFmpeg lacks. Make a WAV of it with {tool}.")
        for stream in container.streams:
            if stream.index != track.index:
                stream.discard = Discard.all  # so that an MP4's pictures are not even read
        yield container, track


def packets_of(container: InputContainer, track: Any) -> Iterator[av.Packet]:
    return (packet for packet in container.demux(track) if packet.size)


class Decoder:
    """Gives float32 (samples, channels), less the priming and padding that the container marks."""

    def __init__(self, name: str, track: Any) -> None:
        self.name, self.context = name, track.codec_context
        self.codec: str = self.context.codec.canonical_name
        if other := _DECODERS.get(self.codec):
            given, self.context = self.context, av.CodecContext.create(other, "r")
            self.context.extradata, self.context.layout = given.extradata, given.layout
            self.context.options = {"request_sample_fmt": "flt"}
        self.context.thread_count = 1
        self.rate, self.channels, self.latest = 0, 0, 0

    def decode(self, packet: av.Packet | None) -> list[np.ndarray]:
        """None gives what the decoder still holds at the end."""
        if self.codec == "mp3" and packet is not None and bytes(packet).startswith(_TAGS):
            return [np.zeros((self.latest, self.channels), np.float32)] if self.latest else []
        if self.codec in _AMR_RATES and packet is not None and packet.size <= _AMR_PAUSE_BYTES:
            self.rate, self.channels = _AMR_RATES[self.codec], 1  # FFmpeg refuses such a frame
            return [np.zeros((self.rate // 50, 1), np.float32)]
        return [self._samples(frame) for frame in self.context.decode(packet)]

    def _samples(self, frame: av.AudioFrame) -> np.ndarray:
        shape = frame.sample_rate, frame.layout.nb_channels
        if self.rate and shape != (self.rate, self.channels):
            raise changes_midway(self.name)
        (self.rate, self.channels), self.latest = shape, frame.samples
        array = frame.to_ndarray()
        array = array.T if frame.format.is_planar else array.reshape(-1, self.channels)
        if array.dtype.kind == "f":
            return array.astype(np.float32, copy=False)
        scaled = array.astype(np.float32) / 2 ** (8 * array.itemsize - 1)
        return scaled - 1 if array.dtype.kind == "u" else scaled


def damaged(name: str, detail: str) -> RowError:
    return RowError(
        f"cannot decode {name} (it is truncated or damaged: {detail.rstrip('.')}). "
        "Replace it, or convert what is left of it to FLAC."
    )


def changes_midway(name: str) -> RowError:
    return RowError(
        f"{name} changes its rate, channels or packet length midway. Convert it to FLAC."
    )


@contextmanager
def demuxer_errors(demuxer: str) -> Iterator[list[str]]:
    """Filled at the block's end. The log is FFmpeg's only word of a part that it has skipped."""
    errors: list[str] = []
    level, skips = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as logs:
            yield errors
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips)
    errors += [text.strip() for _, source, text in logs if source.startswith(demuxer)]
