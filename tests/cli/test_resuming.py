"""A killed `transcribe -o` or `evaluate -o` goes on where it was, and reuses nothing stale."""

import json
import os
import shutil
import signal

import lhotse
import numpy as np
import pytest
import soundfile
import torch

import asrkit
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import write_model_file
from asrkit.data.index import open_input
from asrkit.data.storage.paths import forget_stores
from asrkit.inference.resuming.journal import resuming
from tests.cli.test_outputs import write_model
from tests.data.stores import web_server
from tests.helpers import assert_refused, read_rows, write_rows
from tests.processes import Launched

ROWS = 6
KEYS = ("data.allow_commands=true", "data.batch_duration=1")  # so a batch is one row


def write_babbling_model(path):
    """Without the bias towards blank that training starts from, it writes words for any noise."""
    torch.manual_seed(0)
    bundle = load_bundle(write_model(path, " abcdefghij"))
    for name, weight in bundle.model.named_parameters():
        if name.endswith("bias"):
            weight.detach().zero_()
    write_model_file(bundle, path)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_babbling_model(tmp_path_factory.mktemp("model") / "m.safetensors")


def noise(path, seconds, seed=0):
    soundfile.write(path, np.random.default_rng(seed).random(round(16000 * seconds)) - 0.5, 16000)
    return path


@pytest.fixture
def gated(tmp_path):
    """Rows that note each read in `reads`. The last to be decoded waits while `gate` exists."""
    rows = []
    for n in range(ROWS):
        audio = noise(tmp_path / f"{n}.wav", seconds := 1 + n / 10, n)
        wait = f"while [ -e {tmp_path}/gate ]; do sleep 0.02; done; " if n == 0 else ""
        command = f"{wait}echo {n} >>{tmp_path}/reads; cat {audio}"
        row = {"id": n, "audio_filepath": command, "duration": seconds, "text": "a b"}
        rows.append(row | {"asrkit": {"command": True}})
    (tmp_path / "out").mkdir()
    (tmp_path / "gate").touch()
    return write_rows(tmp_path / "data.jsonl", rows)


def kept(folder):
    return sum(x.read_bytes().count(b"\n") for x in folder.glob("rows.jsonl.partial*"))


@pytest.mark.parametrize(
    ("ranks", "number", "code"),
    [
        pytest.param(1, signal.SIGUSR1, 75, marks=pytest.mark.slow),
        pytest.param(1, signal.SIGKILL, -signal.SIGKILL, marks=pytest.mark.slow),
        (2, signal.SIGTERM, 75),
    ],
)
def test_a_killed_job_decodes_only_the_rest(cli, model, gated, tmp_path, ranks, number, code):
    out = tmp_path / "out" / "rows.jsonl"
    arguments = ["transcribe", model, gated, *KEYS, "-o"]
    with Launched([*arguments, out], tmp_path / "log", ranks) as job:
        job.wait_until(lambda: kept(out.parent) == ROWS - 1)
        assert_refused(cli(*arguments, out), out, "another process is writing it")
        job.signal(number)
        assert job.codes() == [code] * ranks, job.output
    assert not out.exists()
    with (out.parent / "rows.jsonl.partial").open("ab") as file:
        file.write(b'{"asrkit_key": "12ab", "transcript": {"te')
    (tmp_path / "gate").unlink()
    (tmp_path / "reads").unlink()
    result = cli(*arguments, out)
    assert result.returncode == 0
    assert f"{ROWS - 1} of {ROWS} utterances or chunks are decoded already" in result.stderr
    assert set((tmp_path / "reads").read_text().split()) == {"0"}
    assert os.listdir(out.parent) == [out.name]  # noqa: PTH208
    assert cli(*arguments, tmp_path / "whole.jsonl").returncode == 0
    assert read_rows(out) == read_rows(tmp_path / "whole.jsonl")
    assert any(row["words"] for row in read_rows(out))


def test_a_resumed_evaluation_counts_the_time_of_what_it_reuses(cli, model, gated, tmp_path):
    out, journal = tmp_path / "out" / "rows.jsonl", tmp_path / "out" / "rows.jsonl.partial"
    arguments = ["evaluate", model, gated, *KEYS, "--json", "-o"]
    with Launched([*arguments, out], tmp_path / "log") as job:
        job.wait_until(lambda: kept(out.parent) == ROWS - 1)
    assert {x.name for x in out.parent.iterdir()} == {journal.name, ".rows.jsonl.lock"}
    assert all(line["seconds"] > 0 for line in read_rows(journal))
    write_rows(journal, [line | {"seconds": 1000} for line in read_rows(journal)])
    (tmp_path / "gate").unlink()
    resumed, whole = (json.loads(cli(*arguments, x).stdout) for x in (out, tmp_path / "whole"))
    seconds = sum(row["duration"] for row in read_rows(gated))
    assert resumed["rtfx"] == pytest.approx(seconds / (1000 * (ROWS - 1)), rel=0.1)
    assert resumed | {"rtfx": 0} == whole | {"rtfx": 0}
    assert read_rows(out) == read_rows(tmp_path / "whole")
    assert os.listdir(out.parent) == [out.name]  # noqa: PTH208


def interrupted(model, audio, out, **keys):
    """The transcripts of a job that stops before it writes `out`, and whether it reused any."""
    recognizer = asrkit.load(model, device="cpu", **keys)
    with pytest.raises(KeyboardInterrupt), resuming(recognizer, out):  # noqa: PT012
        found = recognizer.transcribe_corpora([open_input(audio, allow_commands=True)])
        is_reused = recognizer.journal.seconds_saved > 0
        raise KeyboardInterrupt
    return found, is_reused


def test_long_audio_resumes_within_the_recording(model, tmp_path):
    audio, out = noise(tmp_path / "long.wav", 7), tmp_path / "rows.jsonl"
    keys = {"head": "ctc", "window": 2, "beam": 2, "nbest": 2}
    whole, _ = interrupted(model, audio, out, **keys)
    journal, lines = tmp_path / "rows.jsonl.partial", kept(tmp_path)
    assert whole[0].words
    assert lines > 4  # the VAD's cuts, and each chunk
    journal.write_bytes(journal.read_bytes()[:-10])
    [resumed], is_reused = interrupted(model, audio, out, **keys)
    assert is_reused
    assert (resumed.text, len(resumed.nbest)) == (whole[0].text, 1)
    assert [x.start for x in resumed.words] == [x.start for x in whole[0].words]
    assert kept(tmp_path) == lines + 1  # the chunk whose line was cut short
    assert interrupted(model, audio, out, **keys) == ([resumed], True)
    assert kept(tmp_path) == lines + 1


def test_nothing_is_reused_once_the_model_a_key_or_the_audio_has_changed(model, tmp_path):
    model = shutil.copy(model, tmp_path)
    audio, out, boost = noise(tmp_path / "a.wav", 1), tmp_path / "rows.jsonl", tmp_path / "boost"

    def reuses(**keys):
        return interrupted(model, audio, out, **keys)[1]

    assert [reuses(), reuses()] == [False, True]
    assert not reuses(head="ctc")
    assert not reuses(precision="bf16-mixed")
    for phrase in ("ab", "ba"):
        boost.write_text(phrase)
        assert not reuses(boost=boost, beam=2)
    assert reuses()  # the other jobs have destroyed nothing
    noise(audio, 1, seed=1)
    assert [reuses(), reuses()] == [False, True]
    write_babbling_model(tmp_path / "m.safetensors")
    assert not reuses()


def test_a_job_resumes_from_another_folder(model, tmp_path, monkeypatch):
    noise(tmp_path / "a.wav", 1)
    write_rows(tmp_path / "data.jsonl", [{"audio_filepath": "a.wav"}])
    (tmp_path / "job").mkdir()
    reused = []
    for folder, data in ((".", "data.jsonl"), ("job", "../data.jsonl")):
        monkeypatch.chdir(tmp_path / folder)
        reused.append(interrupted(model, data, tmp_path / "out.jsonl")[1])
    assert reused == [False, True]


def test_nor_once_a_file_behind_a_command_or_a_mixed_cut_has_changed(model, tmp_path):
    first, second = (noise(tmp_path / f"{name} b.wav", 1) for name in "ab")
    row = {"audio_filepath": f"cat '{second}'", "duration": 1, "asrkit": {"command": True}}
    cuts = [lhotse.Recording.from_file(x).to_cut() for x in (first, second)]
    lhotse.CutSet([cuts[0].mix(cuts[1])]).to_file(mixed := tmp_path / "cuts.jsonl")
    for data in (write_rows(tmp_path / "rows.jsonl", [row]), mixed):
        reused = []
        for is_changed in (False, False, True):
            if is_changed:
                noise(second, 1, seed=1)
            reused.append(interrupted(model, data, tmp_path / "out.jsonl")[1])
        assert reused == [False, True, False]


def test_audio_at_a_url_is_not_fetched_again_unless_it_has_changed(model, tmp_path, monkeypatch):
    (folder := tmp_path / "www").mkdir()
    rows = [
        {"audio_filepath": noise(folder / f"{n}.wav", 1, n).name, "duration": 1} for n in (0, 1)
    ]
    write_rows(folder / "m.jsonl", rows)
    with web_server(folder) as server:

        def fetched(cache):
            monkeypatch.setenv("ASRKIT_CACHE", str(tmp_path / cache))  # as on another node
            forget_stores()
            server.sent.clear()
            interrupted(model, f"{server.url}/m.jsonl", tmp_path / "rows.jsonl")
            return sorted(path for path, *_ in server.sent if path != "/m.jsonl")

        assert fetched("first") == ["/0.wav", "/1.wav"]
        assert fetched("second") == []
        noise(folder / "1.wav", 1.01)
        assert fetched("third") == ["/1.wav"]


def test_another_file_under_the_journals_name_is_left_alone(cli, model, tmp_path):
    (other := tmp_path / "a.txt.partial").write_text("mine")
    result = cli("transcribe", model, noise(tmp_path / "a.wav", 1), "-o", tmp_path / "a.txt")
    assert_refused(result, other, "holds something else")
    assert other.read_text() == "mine"
