"""The files that FFmpeg decodes: exact offsets, the timeline, faults, and what a read costs."""

import io
import json
import random
import socket
import subprocess
import sys
import tarfile
from functools import cache

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from asrkit.data.audio.ffmpeg.track import Track
from asrkit.data.audio.loading import is_audio, load_audio, with_duration
from asrkit.data.audio.recording import open_encoded
from asrkit.data.records import RowError, Utterance
from asrkit.data.storage.parquet import cells_of
from asrkit.data.storage.tar import list_members
from tests.data.media import encode, remux, shorten_sphere, sweep

SECONDS = 6
VBR = {"flags": "+qscale", "global_quality": "472"}


def jitter(seconds):
    """A browser stamps each packet by its clock."""
    return max(0, seconds + random.Random(seconds).uniform(-0.02, 0.02))


KINDS = {
    "m4a": ("ipod", "aac", 44_100, {}),
    "m4a at 8 kHz": ("ipod", "aac", 8000, {}),
    "alac": ("ipod", "alac", 16_000, {}),
    "mov": ("mov", "aac", 22_050, {"video": SECONDS}),
    "fragmented mp4": ("mp4", "aac", 16_000, {"movflags": "empty_moov", "frag_duration": "500000"}),
    "adts": ("adts", "aac", 22_050, {}),
    "webm": ("webm", "libopus", 48_000, {"video": SECONDS}),
    "webm of 2.5 ms": ("webm", "libopus", 48_000, {"codec_options": {"frame_duration": "2.5"}}),
    "MediaRecorder": (
        *("webm", "libopus", 48_000),
        {"piped": True, "live": "1", "retime": jitter, "codec_options": {"frame_duration": "60"}},
    ),
    "mkv": ("matroska", "aac", 44_100, {"video": SECONDS, "cluster_time_limit": "700"}),
    "mkv of pcm": ("matroska", "pcm_s24le", 44_100, {}),
    "mkv of flac": ("matroska", "flac", 22_050, {}),
    "piped flac": ("flac", "flac", 16_000, {"piped": True}),
    "piped mp3": ("mp3", "libmp3lame", 44_100, {"piped": True, "codec_options": VBR}),
    "wma": ("asf", "wmav2", 16_000, {}),
    "avi": ("avi", "libmp3lame", 22_050, {"video": SECONDS}),
    "flv": ("flv", "aac", 22_050, {}),
    "ts": ("mpegts", "mp2", 32_000, {"video": SECONDS}),
    "ac3": ("ac3", "ac3", 32_000, {}),
    "g722": ("wav", "g722", 16_000, {}),
    "ogg of flac": ("ogg", "flac", 16_000, {}),
}


@cache
def made(kind):
    container, codec, rate, options = KINDS[kind]
    return encode(container, codec, rate, sweep(SECONDS, rate), **options)


def read(content, start=0, stop=None):
    with open_encoded("a", io.BytesIO(content)) as recording:
        return recording.read(start, stop or recording.frames)[:, 0]


def decoded_in_one_go(content):
    with av.open(io.BytesIO(content)) as container:
        floats = av.AudioResampler("flt")
        frames = [x for frame in container.decode(audio=0) for x in floats.resample(frame)]
        return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def assert_aligned(found, expected):
    """Lossy decoders make up noise, which differs after a seek. A shift of a sample is far more."""
    assert len(found) == len(expected)
    assert np.abs(found - expected).mean() <= 0.1 * np.abs(np.diff(expected)).mean()


def assert_segments_are_slices(content, seed):
    whole, draw = read(content), random.Random(seed)
    starts = [draw.randrange(len(whole) - 999) for _ in range(8)]
    for start in [*starts, len(whole) - 999]:
        stop = min(start + draw.randrange(999, len(whole) // 3), len(whole))
        assert_aligned(read(content, start, stop), whole[start:stop])


@pytest.mark.parametrize("kind", KINDS)
def test_a_segment_is_that_slice_of_a_decode_from_the_start(kind):
    with open_encoded("a", io.BytesIO(made(kind))) as recording:
        assert isinstance(recording.files[0], Track)
    whole, expected = read(made(kind)), decoded_in_one_go(made(kind))
    assert 0 <= len(expected) - len(whole) < 1024  # the padding that an MP4 marks
    assert_aligned(whole, expected[: len(whole)])
    assert_segments_are_slices(made(kind), seed=kind)


@pytest.mark.parametrize("kind", ["m4a", "m4a at 8 kHz", "mov", "webm", "mkv", "piped flac"])
def test_the_encoders_priming_and_padding_are_dropped(kind):
    found, original = read(made(kind)), sweep(SECONDS, KINDS[kind][2])
    assert 0 <= len(found) - len(original) <= 1024 * (kind == "mkv")  # whose muxer may not mark it
    found = found[: len(original)]
    shifted = [np.abs(np.roll(found, shift) - original).mean() for shift in (-1, 0, 1)]
    assert np.argmin(shifted) == 1


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize("pause_at", [-1, 2])
def test_a_late_start_and_a_gap_are_silence_as_in_a_player(container, pause_at):
    def retime(seconds):
        return seconds + 1.5 * (seconds >= pause_at)

    original = sweep(4, 16_000)
    content = encode(container, "aac", 16_000, original, video=SECONDS, retime=retime)
    whole, pause = read(content), max(pause_at, 0) * 16_000
    assert not whole[pause + 1600 : pause + 22_000].any()
    assert np.abs(whole[24_000 + 48_000 :][:8000] - original[48_000:56_000]).mean() < 0.02
    assert_segments_are_slices(content, seed=0)


@pytest.mark.parametrize("container", ["webm", "matroska"])
def test_vorbis_is_exact_though_its_blocks_vary(container):
    soundfile.write(ogg := io.BytesIO(), sweep(SECONDS, 44_100), 44_100, format="OGG")
    content = remux(ogg.getvalue(), container)
    assert_aligned(read(content), decoded_in_one_go(content))
    assert_segments_are_slices(content, seed=container)


def test_what_an_edit_list_cuts_off_is_not_read():
    original = sweep(SECONDS, 16_000)
    content = encode("mp4", "aac", 16_000, original, retime=lambda seconds: seconds - 1.25)
    assert np.abs(read(content)[:76_000] - original[20_000:]).mean() < 0.02
    assert_segments_are_slices(content, seed=0)


def test_hours_of_gaps_are_refused():
    content = encode("matroska", "flac", 8000, sweep(2, 8000), retime=lambda x: x + 1e5 * (x > 1))
    with pytest.raises(RowError, match="hours of gaps"):
        read(content)


@pytest.mark.parametrize("default", [0, 1])
def test_the_default_track_is_read(default):
    tracks = sweep(4, 8000), sweep(4, 8000)[::-1].copy()
    content = encode("matroska", "pcm_f32le", 8000, *tracks, default=default)
    np.testing.assert_array_equal(read(content, 25_000), tracks[default][25_000:])


def test_shorten_sphere_is_read_and_its_truncation_noticed():
    samples = (sweep(3.2, 8000) * 2**15).astype(np.int16)
    content = shorten_sphere(samples, 8000)
    np.testing.assert_array_equal(read(content, 20_000) * 2**15, samples[20_000:])
    with pytest.raises(RowError, match="truncated"):
        read(content[: len(content) // 2])
    with pytest.raises(RowError, match="sph2pipe"):
        read(
            content.replace(b"-s26 pcm,embedded-shorten-v2.00", b"-s26 ulaw,embedded-shorten-v2.0")
        )


def test_the_pauses_of_an_amr_call_keep_their_time():
    speech, comfort_noise, nothing = b"\x3c" + bytes(range(31)), b"\x44" + bytes(5), b"\x7c"
    content = b"#!AMR\n" + (comfort_noise + nothing * 49 + speech * 50) * 3
    assert [x.any() for x in read(content).reshape(6, 8000)] == [False, True] * 3
    assert [x.any() for x in read(content, 32_000).reshape(2, 8000)] == [False, True]


def test_a_change_of_rate_is_refused():
    with pytest.raises(RowError, match="changes its rate"):
        read(made("adts") + encode("adts", "aac", 8000, sweep(1, 8000)))


# A cut in these leaves no trace, as they have no length and their last packet still decodes.
@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"piped mp3", "ts", "ac3"}))
def test_a_truncated_file_is_reported(kind):
    for share in (0.3, 0.8):
        with pytest.raises(RowError, match="truncated"):
            read(made(kind)[: int(len(made(kind)) * share) | 1])


def test_an_mp4_that_is_cut_within_its_pictures_is_reported(tmp_path):
    path = tmp_path / "a.mp4"
    remux(made("mov"), "mp4", path, movflags="faststart")
    with av.open(path) as container:
        cut = container.streams.video[0].index_entries[10].pos + 1
    assert len(read(path.read_bytes())) >= SECONDS * 22_050
    with pytest.raises(RowError, match="truncated"):
        read(path.read_bytes()[:cut])


@pytest.mark.parametrize("kind", ["mkv", "piped flac"])
def test_a_hole_is_not_passed_over(kind):
    content = bytearray(made(kind))
    content[20_000:24_000] = bytes(4000)
    with pytest.raises(RowError, match="damaged"):
        read(bytes(content))


@pytest.mark.parametrize("kind", KINDS)
def test_any_damage_is_read_or_named(kind):
    draw = random.Random(kind)
    for _ in range(4):
        content = bytearray(made(kind))
        place = draw.choice([draw.randrange(800), -draw.randrange(5, 800)])
        content[place : place + 4] = draw.randbytes(4)
        try:
            assert read(bytes(content)).dtype == np.float32
        except RowError as error:
            assert "a " in str(error)  # noqa: PT017


class Counting(io.BytesIO):
    count = 0

    def read(self, size=-1):
        self.count += len(content := super().read(size))
        return content


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [("matroska", "flac", {"piped": True}), ("flac", "flac", {"piped": True}), ("mp4", "alac", {})],
)
def test_a_late_segment_costs_only_its_own_bytes(container, codec, options):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 300 * 8000).astype(np.float32)
    content = encode(container, codec, 8000, samples, **options)
    read(content, 0, 1)  # makes the index
    with open_encoded("a", file := Counting(content)) as recording:
        found = recording.read(290 * 8000, 291 * 8000)[:, 0]
    np.testing.assert_allclose(found, samples[290 * 8000 : 291 * 8000], atol=1e-4)
    assert file.count < len(content) / 8


@pytest.mark.parametrize("kind", ["m4a", "MediaRecorder", "piped mp3"])
def test_shards_commands_and_wrong_names_read_alike(tmp_path, kind):
    (path := tmp_path / "a.mp3").write_bytes(made(kind))
    with tarfile.open(archive := str(tmp_path / "a.tar"), "w") as tar:
        tar.add(path, "a")
    pq.write_table(pa.table({"audio": [b"x", made(kind)]}), table := str(tmp_path / "a.parquet"))
    sources = [
        Utterance("a", str(path), "m", 1),
        Utterance("a", archive, "m", 1, member=list_members(archive)["a"]),
        Utterance("a", table, "m", 1, cell=cells_of(pq.ParquetFile(table), "audio", 0)[1]),
        Utterance("a", f"cat {path}", "m", 1, is_command=True),
    ]
    rate = KINDS[kind][2]
    for source in sources:
        found = load_audio(with_duration(source).part(4, 5), rate)
        np.testing.assert_array_equal(found, read(made(kind), 4 * rate, 5 * rate))
    assert [is_audio(x) for x in (str(path), archive, table)] == [True, False, False]


def test_a_video_without_sound_and_an_unknown_file_are_named():
    with pytest.raises(RowError, match="has no audio track"):
        read(encode("mp4", "aac", 8000, video=1))
    with pytest.raises(RowError, match="no kind of audio that asrkit reads"):
        read(b"%PDF-1.7\n" + bytes(2000))
    with pytest.raises(RowError, match="empty"):
        read(b"")


@pytest.mark.parametrize(
    "content",
    [
        b"the free text of a table\n" * 99,
        b"G" * 2000,
        (json.dumps({"audio_filepath": "a.wav"}) + "\n").encode("utf-16") * 99,
        b"\x89PNG\r\n\x1a\n" + bytes(999),
        b"\xff\xd8\xff\xe0\0\x10JFIF" + bytes(999),
        b"\0\0\0\x18ftypheic" + bytes(999),
        b"RIFF\xff\0\0\0WEBPVP8 " + bytes(999),
    ],
    ids=["text", "sync bytes", "UTF-16", "PNG", "JPEG", "HEIC", "WebP"],
)
def test_text_and_images_are_not_audio(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    assert not is_audio(str(tmp_path / "a"))


def test_a_playlist_reaches_no_other_file_and_no_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "b.aac").write_bytes(made("adts"))
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{}\n#EXT-X-ENDLIST\n"
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/b.aac"
        for text in ("ffconcat version 1.0\nfile b.aac\n", hls.format("b.aac"), hls.format(url)):
            (tmp_path / "a.m3u8").write_text(text)
            with pytest.raises(RowError, match="no kind of audio"):
                with_duration(Utterance("a", "a.m3u8", "m", 1))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_what_libsndfile_reads_does_not_import_pyav():
    program = """
import io, sys, soundfile
from asrkit.data.audio.recording import open_encoded
for kind in ("WAV", "FLAC", "MP3", "OGG"):
    soundfile.write(file := io.BytesIO(), [0.1] * 8000, 8000, format=kind)
    with open_encoded("a", file) as recording:
        recording.read(0, recording.frames)
sys.exit("av" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
