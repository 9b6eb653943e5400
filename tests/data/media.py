"""Write containers with PyAV, as the ffmpeg program and a browser do."""

import io
from fractions import Fraction

import av
import numpy as np


def sweep(seconds, rate):
    """A rising tone with bursts, so that no shift of it is like it."""
    time = np.arange(round(seconds * rate)) / rate
    bursts = 0.15 + 0.25 * (time % 0.37 < 0.05)
    return (bursts * np.sin(2 * np.pi * (400 * time + 600 * time**2 / seconds))).astype(np.float32)


class Pipe:
    """A muxer cannot go back in it to write a length or a table to seek by."""

    def __init__(self):
        self.content = bytearray()

    def write(self, content):
        self.content += content

    def getvalue(self):
        return bytes(self.content)


def encode(
    container, codec, rate, *tracks, piped=False, video=0, retime=None, default=0, **options
):
    """`video` is in seconds. `retime` maps an audio packet's time to the one that is stored."""
    file = Pipe() if piped else io.BytesIO()
    codec_options = options.pop("codec_options", {})
    with av.open(file, "w", format=container, options=options) as out:
        streams = [out.add_stream(codec, rate, codec_options, layout="mono") for _ in tracks]
        packets = list(_pictures(out, video)) if video else []
        for number, stream in enumerate(streams):
            stream.disposition = av.stream.Disposition.default.value if number == default else 0
            if codec == "wmav2":
                stream.bit_rate = 64_000
        out.start_encoding()  # before FLAC's encoder can put the length in the header
        for stream, samples in zip(streams, tracks, strict=True):
            for packet in _sound(stream, samples, rate):
                if retime:
                    seconds = retime(float(packet.pts * packet.time_base))
                    packet.pts = packet.dts = round(seconds / packet.time_base)
                packets.append(packet)
        out.mux(sorted(packets, key=lambda packet: (packet.dts or 0) * packet.time_base))
    return file.getvalue()


def remux(content, container, path=None, **options):
    """The same packets in another container. Only a file on disk can have `faststart`."""
    file = path or io.BytesIO()
    with av.open(io.BytesIO(content)) as given, av.open(file, "w", container, options) as out:
        streams = [out.add_stream_from_template(stream) for stream in given.streams]
        for packet in filter(lambda packet: packet.size, given.demux()):
            packet.stream = streams[packet.stream_index]
            out.mux(packet)
    return path.read_bytes() if path else file.getvalue()


def _sound(stream, samples, rate):
    for start in range(0, len(samples), 1000):
        frame = av.AudioFrame.from_ndarray(samples[None, start : start + 1000], "flt", "mono")
        frame.sample_rate, frame.pts, frame.time_base = rate, start, Fraction(1, rate)
        yield from stream.encode(frame)
    yield from stream.encode(None)


def _pictures(out, seconds):
    stream = out.add_stream("libvpx" if out.format.name == "webm" else "mpeg4", 5)
    stream.width = stream.height = 32
    for number in range(5 * seconds):
        frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), number, np.uint8), "rgb24")
        frame.pts, frame.time_base = number, Fraction(1, 5)
        yield from stream.encode(frame)
    yield from stream.encode(None)


def shorten_sphere(samples, rate):
    """16-bit mono `samples` as the LDC ships them. Each block stores its samples unpredicted."""

    def rice(value, width):
        return "0" * (value >> width) + "1" + (f"{value:064b}"[-width:] if width else "")

    def number(value):
        return rice(value.bit_length(), 2) + rice(value, value.bit_length())

    fields = [f"sample_count -i {len(samples)}", f"sample_rate -i {rate}", "channel_count -i 1"]
    fields += ["sample_n_bytes -i 2", "sample_byte_format -s2 01"]
    fields += ["sample_coding -s26 pcm,embedded-shorten-v2.00"]
    header = "\n".join(["NIST_1A", "   1024", *fields, "end_head\n"]).ljust(1024)
    # Signed little-endian, one channel, blocks of 256, no LPC, no running mean, nothing skipped.
    bits = [*map(number, (5, 1, 256, 0, 0, 0))]
    for block in samples.reshape(-1, 256).tolist():
        bits += [rice(0, 2), rice(13, 3), *(rice(2 * x if x >= 0 else ~(2 * x), 14) for x in block)]
    text = "".join([*bits, rice(4, 2)])
    text += "0" * (-len(text) % 32)
    return header.encode() + b"ajkg\2" + int(text, 2).to_bytes(len(text) // 8)
