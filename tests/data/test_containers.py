"""Files whose header and data disagree, and files that are chained."""

import io
import struct
import tarfile

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from asrkit.data.audio.loading import load_audio, with_duration
from asrkit.data.records import RowError, Utterance
from asrkit.data.storage.tar import list_members
from tests.data.files import noise, tone

RATE = 8000
SAMPLES = noise(2.0, RATE, channels=2)
SIZED = ["WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF"]


def encoded(samples=SAMPLES, container="WAV", subtype=None, rate=RATE, **options):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=container, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """The first channel of a file with this content, from `start` to `end` seconds."""
    path = tmp_path_factory.mktemp("audio") / "a"

    def read(content, start=None, end=None, rate=RATE):
        path.write_bytes(content)
        whole = with_duration(Utterance("a", str(path), "m", 1, channels=(0,)))
        return load_audio(whole if start is None else whole.part(start, end), rate)

    return read


def with_stale_header(frames, *encoding, **options):
    """As a recorder leaves it, which last wrote its header after so many frames."""
    whole, early = (encoded(SAMPLES[:n], *encoding, **options) for n in (None, frames))
    return early + whole[len(early) :]


@pytest.mark.parametrize("frames", [0, 8000, 15_000])
@pytest.mark.parametrize("container", [*SIZED, "NIST"])
def test_audio_beyond_a_stale_size_is_read(read, container, frames):
    content = with_stale_header(frames, container)
    np.testing.assert_array_equal(read(content), SAMPLES[:, 0])
    np.testing.assert_array_equal(read(content, 1.5, 1.9), SAMPLES[12_000:15_200, 0])


@pytest.mark.parametrize(
    ("container", "subtype", "endian"),
    [
        ("WAV", "PCM_U8", None),
        ("WAV", "PCM_24", "BIG"),
        ("WAV", "FLOAT", None),
        ("WAV", "ULAW", None),
        ("AIFF", "PCM_16", "LITTLE"),
        ("AU", "ALAW", None),
    ],
)
def test_it_is_read_in_the_headers_encoding(read, container, subtype, endian):
    stale = with_stale_header(1000, container, subtype, endian=endian)
    whole = encoded(SAMPLES, container, subtype, endian=endian)
    np.testing.assert_array_equal(read(stale), read(whole))


def test_compressed_audio_beyond_a_stale_size_is_refused(read):
    with pytest.raises(RowError, match="more audio than its header"):
        read(with_stale_header(1010, "WAV", "IMA_ADPCM"))


def chunk(tag, body):
    return tag + struct.pack("<I", len(body)) + body


@pytest.mark.parametrize(
    "tail",
    [
        chunk(b"LIST", b"INFO" + b"x" * 9001) + b"\0" + chunk(b"cue ", b"y" * 28),
        chunk(b"iXML", b"x" * 9001) + chunk(b"_PMX", b"y"),
        b"LIST\xff\xff\xff\x7f" + b"x" * 99,
        chunk(b"(c) ", b"x" * 9000),
        bytes(2) + chunk(b"iXML", b"x" * 9000)[:-2],
        b"TAG" + b"x" * 125,
        b"ID3\3\0\0\0\0\0\x10" + b"x" * 16,
        bytes(20_000),
        b"\xff" * 3000,
    ],
    ids=[
        "chunks",
        "unpadded",
        "wrong size",
        "any tag",
        "cut short",
        "ID3v1",
        "ID3v2",
        "zeros",
        "erased",
    ],
)
def test_metadata_and_padding_after_the_samples_are_not_audio(read, tail):
    np.testing.assert_array_equal(read(encoded() + tail), SAMPLES[:, 0])
    if len(set(tail)) > 1:
        assert len(read(encoded() + tail + encoded())) == 2 * len(SAMPLES)


@pytest.mark.parametrize("container", [*SIZED, "NIST"])
def test_a_header_may_overstate_by_the_tolerance_and_no_more(read, container):
    mono = SAMPLES[:, 0]
    content = encoded(mono, container)
    np.testing.assert_array_equal(read(content[: -2 * 1600])[:14_000], mono[:14_000])
    with pytest.raises(RowError, match=r"truncated|damaged"):
        read(content[: -2 * 2400])


def test_truncation_is_noticed_behind_a_tag_and_many_chunks(read):
    content = encoded()
    content = (
        b"ID3\3\0\0\0\0\1\0" + bytes(128) + content[:36] + chunk(b"JUNK", b"") * 300 + content[36:]
    )
    with pytest.raises(RowError, match="truncated"):
        read(content[:-20_000])


@pytest.mark.parametrize(
    "encoding", [("OGG", "OPUS"), ("OGG", "VORBIS"), ("WAV",), ("AIFF",), ("AU",)]
)
def test_chained_streams_are_read_in_turn(read, encoding):
    first, second = encoded(tone(1.0, RATE), *encoding), encoded(SAMPLES, *encoding)
    expected = np.concatenate([read(first), read(second), read(first)])
    np.testing.assert_array_equal(read(first + second + first), expected)
    part = read(first + second + first, 0.5, 3.5)
    np.testing.assert_allclose(part, expected[4000:28_000], atol=0.01)


def test_chained_streams_may_differ_in_rate(read):
    chain = b"".join(encoded(tone(1.0, rate), "OGG", "OPUS", rate) for rate in (8000, 48_000))
    assert np.abs(read(chain, rate=16_000) - tone(2.0)).mean() < 0.03


def test_a_large_chain_is_read_or_refused_but_never_cut_short(read):
    long = encoded(noise(20.0, 48_000, channels=2), "OGG", "VORBIS", 48_000, compression_level=0)
    assert len(long) > 2**20
    assert len(read(long + encoded(SAMPLES, "OGG", "VORBIS"))) == 22 * RATE
    for content in (long + long, encoded(SAMPLES, "FLAC") * 2):  # neither can be told by its end
        with pytest.raises(RowError, match="several files joined"):
            read(content)


def test_a_tar_member_is_repaired_alike(tmp_path):
    (tmp_path / "a.wav").write_bytes(with_stale_header(0, "WAV"))
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(tmp_path / "a.wav", "a.wav")
    member = list_members(archive := str(tmp_path / "a.tar"))["a.wav"]
    assert with_duration(Utterance("a", archive, "m", 1, member=member)).duration == 2.0


@pytest.mark.parametrize("rate", [1, 999, 2_000_000])
def test_an_absurd_sample_rate_is_refused(read, rate):
    with pytest.raises(RowError, match=f"sample rate of {rate:,} Hz"):
        read(encoded(rate=rate))


@given(st.sampled_from(SIZED), st.integers(0, 110), st.binary(min_size=1, max_size=4))
def test_any_damage_to_a_header_is_read_or_named(read, container, place, damage):
    content = bytearray(encoded(SAMPLES[:800], container))
    content[place : place + len(damage)] = damage
    try:
        assert np.isfinite(read(bytes(content))).all()
    except RowError as error:
        assert "/a " in str(error)  # noqa: PT017
