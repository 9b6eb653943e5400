import http.server
import shutil
import tarfile
import threading
from types import SimpleNamespace

import pytest

from asrkit.data.index import open_corpus
from tests.data.files import write_audio, write_rows
from tests.helpers import assert_refused, snapshot, texts


@pytest.fixture
def originals(tmp_path):
    """Both corpora in miniature, unpacked and as archives."""
    folder = tmp_path / "originals"
    chapter = folder / "LibriSpeech/dev-clean/84/121"
    for n in range(2):
        write_audio(chapter / f"84-121-000{n}.flac", 1 + n)
    write_rows(chapter / "84-121.trans.txt", "84-121-0000 GO DO YOU", "84-121-0001 DON'T")
    (folder / "an4/etc").mkdir(parents=True)
    for speaker in range(11):
        write_audio(folder / f"an4/wav/an4_clstk/s{speaker:02}/an1-s{speaker}.sph", format="NIST")
    write_audio(folder / "an4/wav/an4test_clstk/t/an2-t.sph", format="NIST")
    lines = [f"<s> RUBOUT {n} </s> (an1-s{n})" for n in range(11)]
    write_rows(folder / "an4/etc/an4_train.transcription", *lines)
    write_rows(folder / "an4/etc/an4_test.transcription", "YES (an2-t)")
    for name, inside in (("dev-clean.tar.gz", "LibriSpeech"), ("an4_sphere.tar.gz", "an4")):
        with tarfile.open(folder / name, "w:gz") as tar:
            tar.add(folder / inside, inside)
    return folder


@pytest.fixture
def mirror(originals, monkeypatch):
    state = SimpleNamespace(starts=[], cut_after=None, takes_ranges=True)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not (file := originals / self.path.lstrip("/")).exists():
                return self.send_error(404)
            start = int(self.headers.get("Range", "=0-").split("=")[1][:-1]) * state.takes_ranges
            state.starts.append(start)
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(file.stat().st_size - start))
            self.end_headers()
            return self.wfile.write(file.read_bytes()[start : state.cut_after])

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        yield state
        server.shutdown()


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_librispeech_survives_a_broken_download_and_is_fetched_once(
    cli, mirror, tmp_path, takes_ranges
):
    prepare = ["prepare", "librispeech", tmp_path / "out", "--url", mirror.url]
    mirror.cut_after, mirror.takes_ranges = 5000, takes_ranges
    assert_refused(cli(*prepare, "--parts", "dev-clean"), "again to resume")
    mirror.cut_after = None
    assert "dev-clean.jsonl: 2 utterances" in cli(*prepare, "--parts", "dev-clean").stdout
    assert "dev-clean.jsonl: 2 utterances" in cli(*prepare).stdout
    assert mirror.starts == [0, 5000 * takes_ranges]
    corpus = open_corpus(tmp_path / "out/dev-clean.jsonl")
    assert [(u.id, u.speaker, u.text, u.duration) for u in corpus] == [
        ("84-121-0000", "84", "go do you", 1),
        ("84-121-0001", "84", "don't", 2),
    ]
    assert_refused(cli(*prepare, "--parts", "test-clean"), "404", "--url")
    assert_refused(cli(*prepare, "--parts", "dev-claen"), "Did you mean dev-clean?")


def test_an4_gets_a_dev_part_of_other_speakers(cli, mirror, tmp_path):
    assert cli("prepare", "an4", tmp_path / "out", "--url", mirror.url).returncode == 0
    train, dev, test = (open_corpus(tmp_path / f"out/{p}.jsonl") for p in ("train", "dev", "test"))
    assert (len(train), texts(dev), texts(test)) == (10, ["rubout 9"], ["yes"])
    assert dev[0].speaker not in {utterance.speaker for utterance in train}
    assert cli("check", *(tmp_path / "out").glob("*.jsonl")).returncode == 0


@pytest.mark.parametrize("corpus", ["LibriSpeech", "an4"])
def test_a_folder_already_there_is_used_and_left_alone(cli, originals, tmp_path, corpus):
    before = snapshot(originals)
    for source in (originals, originals / corpus):
        result = cli("prepare", corpus, tmp_path / "out", "--from", source)
        assert (result.returncode, result.stderr) == (0, "")
    assert snapshot(originals) == before
    assert_refused(cli("prepare", corpus, tmp_path / "out", "--from", tmp_path), "--from")
    next((originals / corpus).rglob("*[12].[fs][lp]*")).unlink()
    result = cli("prepare", corpus, tmp_path / "out", "--from", originals)
    assert (result.returncode, "Unpack" in result.stderr) == (2, True)


def test_an_archive_cannot_write_outside_its_folder(cli, mirror, originals, tmp_path):
    with tarfile.open(originals / "an4_sphere.tar.gz", "w:gz") as tar:
        tar.add(originals / "an4/etc/an4_test.transcription", "../../escaped")
    shutil.rmtree(originals / "an4")
    assert_refused(cli("prepare", "an4", tmp_path / "out", "--url", mirror.url), "cannot unpack")
    assert not list(tmp_path.rglob("escaped"))
