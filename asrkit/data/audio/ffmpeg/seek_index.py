"""Where each second of a container's audio lies, to the sample.

Timestamps cannot tell: Matroska rounds them to milliseconds, a browser takes them from its clock,
and a raw stream has none. So the samples of all packets are counted, mostly without decoding.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, pairwise
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from asrkit.data.audio.ffmpeg.packets import Decoder, damaged, packets_of
from asrkit.data.records import RowError

log = logging.getLogger(__name__)

# A packet that a read can start from: its number, its byte, its timestamp and its first sample.
SEEK_POINT = np.dtype([(key, np.int64) for key in ("packet", "byte", "pts", "sample")])
SHORTEST_GAP = 0.1  # seconds; timestamps that are off by less are jitter
MAX_GAP_HOURS = 6  # in all
# In these codecs, packets of one `_kind` hold the same number of samples. Others are decoded.
_COUNTABLE = (
    *("aac", "aac_latm", "mp2", "mp3", "ac3", "eac3"),
    *("opus", "vorbis", "flac", "alac", "amr_nb", "amr_wb"),
)
_WITH_TIMELINE = ("mov", "matroska", "flv", "mpegts", "mpeg")
_CLOCK_RESET = {"mpegts": 10, "mpeg": 10}  # seconds; a broadcast's longer jump is not a gap


@dataclass(frozen=True)
class SeekIndex:
    rate: int
    channels: int
    frames: int
    points: np.ndarray  # of SEEK_POINT, a second or more apart. The first is the first packet.
    after_gaps: dict[int, int]  # the first sample of each packet that follows silence, by number


def build_index(name: str, container: InputContainer, track: Any, demuxer: str) -> SeekIndex:
    """Time starts with the video, as in a player. Where the audio is absent there is silence."""
    if len(container.streams.audio) > 1:
        _warn_of_tracks()
    decoder, tick = Decoder(name, track), float(track.time_base)
    points: list[tuple[int, int, int, int]] = []
    after_gaps = {}
    place, silence, next_point, last_byte, origin = 0, 0, 0, -1, None
    counted = _counted(packets_of(container, track), decoder, is_trimmed=demuxer == "mov")
    for number, (packet, count) in enumerate(counted):
        pts, byte, rate = packet.pts, packet.pos, decoder.rate
        if packet.is_corrupt and demuxer not in ("wav", "nistsphere", "shn"):  # read in blocks
            raise damaged(name, f"at {place / max(rate, 1):.1f} s")
        # FLAC's frames are numbered, and its parser drops a damaged one without a word.
        if demuxer == "flac" and points and pts is not None and pts != points[0][2] + place:
            raise damaged(name, f"at {place / max(rate, 1):.1f} s")
        if demuxer in _WITH_TIMELINE and pts is not None and count:
            seconds = pts * tick
            if origin is None:
                # The priming, which the decoder drops, may have negative timestamps.
                seconds = max(seconds, (track.start_time or 0) * tick)
                origin = min([seconds, *_video_starts(container)])
            late = seconds - origin - place / rate
            if abs(late) > _CLOCK_RESET.get(demuxer, np.inf):
                origin += late
            elif late > SHORTEST_GAP:
                silence += (gap := round(late * rate))
                after_gaps[number] = place = place + gap
                if silence > MAX_GAP_HOURS * 3600 * rate:
                    raise RowError(
                        f"{name} has over {MAX_GAP_HOURS} hours of gaps in its timestamps. "
                        "Convert it to FLAC, which closes them."
                    )
        # Packets may share a byte, as in a laced block, and then only the first can be found.
        is_findable = byte is not None and byte > last_byte and pts is not None
        if not points or (is_findable and count and place >= next_point):
            points.append((number, byte or 0, pts or 0, place))
            next_point = place + max(rate, 1)
        last_byte = max(last_byte, byte or 0)
        place += count
    if not decoder.rate:
        raise RowError(f"{name} has no samples in its audio track. Replace it or leave it out.")
    usable = points[:1] if decoder.codec == "shorten" else points  # each block needs all before it
    return SeekIndex(
        decoder.rate, decoder.channels, place, np.array(usable, SEEK_POINT), after_gaps
    )


def _counted(
    packets: Iterator[av.Packet], decoder: Decoder, is_trimmed: bool
) -> Iterator[tuple[av.Packet, int]]:
    """Each packet with its number of samples. The first and last are trimmed, so are decoded.

    With `is_trimmed`, the last packet's duration leaves out the encoder's padding, as in MP4.
    """

    def decode(packet: av.Packet | None) -> int:
        return sum(map(len, decoder.decode(packet)))

    counts: dict[object, int] = {}
    is_countable, is_primed, skipped, previous = decoder.codec in _COUNTABLE, False, None, None
    for packet, following in pairwise(chain(packets, [None])):
        assert packet is not None
        is_whole = not (packet.is_discard or packet.has_sidedata("skip_samples"))
        is_usual = is_countable and is_primed and is_whole and following is not None
        kind = _kind(decoder.codec, packet, previous or packet)
        if is_usual and (count := counts.get(kind)):
            skipped = packet
        else:
            if skipped is not None:  # a Vorbis packet's count depends on the one before it
                decode(skipped)
            count, skipped = decode(packet), None
            if is_usual and kind:
                counts[kind] = count
            is_primed = is_primed or count > 0
        if following is None:
            count += decode(None)
            if is_trimmed and packet.duration and packet.time_base:
                count = min(count, round(packet.duration * packet.time_base * decoder.rate))
        yield packet, count
        previous = packet


def _kind(codec: str, packet: av.Packet, previous: av.Packet) -> object:
    """Opus and Vorbis change their frame size at will, and stated durations can miss that."""
    if codec == "opus":  # its table of contents, and the number of frames if that follows
        toc, frames = bytes(packet)[:2].ljust(2)
        return toc, frames & 0x3F if toc & 3 == 3 else 0
    if codec == "vorbis":  # the bits that can hold the modes of two overlapping blocks
        return bytes(previous)[0] & 0x7E, bytes(packet)[0] & 0x7E
    return packet.duration


def _video_starts(container: InputContainer) -> Iterator[float]:
    for video in container.streams.video:
        is_cover = video.disposition & Disposition.attached_pic
        if video.start_time is not None and video.time_base and not is_cover:
            yield float(video.start_time * video.time_base)


@cache  # once, since a corpus may have thousands
def _warn_of_tracks() -> None:
    log.warning(
        "A file has several audio tracks. Only the default one is read, or else the first. "
        "For another, extract it: ffmpeg -i FILE -map 0:a:1 second.flac"
    )
