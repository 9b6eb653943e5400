"""A folder of audio, on disk or at a URL."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from asrkit.data.audio.loading import with_duration
from asrkit.data.readers.audio_files import read_audio_file, read_audio_folder
from asrkit.data.scan import begin_reading
from tests.data.files import write_audio
from tests.data.media import encode, sweep


@pytest.fixture
def folder(tmp_path):
    write_audio(tmp_path / "in/a b.wav")
    (tmp_path / "in/sub").mkdir()
    (tmp_path / "in/sub/talk.MKV").write_bytes(encode("matroska", "flac", 8000, sweep(2, 8000)))
    for name in ("a.txt", "sub/b.TXT", "c.ape", "LICENSE", ".hidden"):
        (tmp_path / "in" / name).write_text("x")
    return tmp_path / "in"


@pytest.fixture
def url(folder):
    handler = partial(SimpleHTTPRequestHandler, directory=folder.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/in"
        server.shutdown()


@pytest.mark.parametrize("place", ["folder", "url"])
def test_video_is_read_and_other_files_are_counted_aloud(request, place, tmp_path, caplog):
    options = begin_reading(strict=False, cache_dir=str(tmp_path))
    found = read_audio_folder(str(request.getfixturevalue(place)), options)
    assert [with_duration(utterance).duration for utterance in found] == [1, 2]
    [line] = caplog.messages
    assert all(count in line for count in (": 2 .txt", "1 .ape", "1 with no suffix"))


def test_a_signed_url_is_read_but_not_shown(url, tmp_path):
    options = begin_reading(strict=False, cache_dir=str(tmp_path))
    [utterance] = read_audio_file(f"{url}/sub/talk.MKV?token=secret", options)
    assert (utterance.id, utterance.origin) == (f"{url}/sub/talk.MKV",) * 2
    assert with_duration(utterance).duration == 2
