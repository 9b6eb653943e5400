"""Two ranks train from a real S3 server, through an outage and a kill, with a small cache."""

import io
import os
import shutil
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress

import pytest
import soundfile

from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus
from asrkit.data.public.demo import unpack
from asrkit.data.shar import write_shar
from asrkit.locks import locked
from tests.data.stores import SECRET, Seaweed
from tests.helpers import assert_refused, metrics
from tests.processes import Launched, has_reached

ROWS, ROWS_A_SHARD = 240, 5


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("put SeaweedFS's weed on the PATH; conda-forge has it")
    with Seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture(scope="module")
def corpora(store, tmp_path_factory):
    """By format, its folder and its URL."""
    import datasets

    folder = tmp_path_factory.mktemp("corpora")
    manifest = unpack("train", folder)
    manifest.write_text("".join(manifest.read_text().splitlines(keepends=True)[:ROWS]))
    (folder / "shar").mkdir()
    assert not [*write_shar(open_corpus(manifest), folder / "shar", ROWS_A_SHARD)]
    rows = []
    for utterance in open_corpus(folder / "shar"):
        soundfile.write(flac := io.BytesIO(), load_audio(utterance, 16000), 16000, format="FLAC")
        audio = {"bytes": flac.getvalue(), "path": None}
        rows.append({"audio": audio, "text": utterance.text, "duration": utterance.duration})
    table = datasets.Dataset.from_list(rows).cast_column("audio", datasets.Audio(decode=False))
    for number in range(4):
        file = folder / "parquet" / f"train-{number:05}-of-00004.parquet"
        table.shard(4, number).to_parquet(file, batch_size=ROWS_A_SHARD)
    return {x: (folder / x, store.upload(folder / x, x)) for x in ("shar", "parquet")}


@pytest.fixture
def signed_in(store, monkeypatch):
    for name, value in store.variables.items():
        monkeypatch.setenv(name, value)


def bytes_in(folder):
    total = 0
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += file.stat().st_size if file.is_file() else 0
    return total


@contextmanager
def sizes_of(folder):
    sizes, done = [], threading.Event()

    def watch():
        while not done.wait(0.1):
            for lock in folder.glob("*/locks"):
                with locked(lock / "room", 60):  # so that no entry comes or goes meanwhile
                    sizes.append(bytes_in(folder))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()


def fetches(store):
    """Since the last call: of each tar, and of each row group's audio."""
    sent, store.relay.sent = store.relay.sent, []
    return Counter((path, part) for path, part, size in sent if size > 30_000)


@pytest.mark.usefixtures("signed_in")
@pytest.mark.parametrize(
    ("kind", "outage"),
    [
        ("shar", 2),
        pytest.param("shar", 30, marks=pytest.mark.slow),
        pytest.param("parquet", 30, marks=pytest.mark.slow),
    ],
)
def test_it_ends_as_the_same_run_on_local_files(
    store, corpora, train_arguments, tmp_path, kind, outage
):
    folder, url = corpora[kind]
    limit, cache = bytes_in(folder) / 4, tmp_path / "cache"
    keys = ["heads=ctc", "trainer.max_epochs=2", "trainer.log_every_n_steps=1"]
    keys += ["data.num_workers=1", "data.batch_duration=8", "checkpoint.every_n_steps=5"]
    keys += [f"data.cache_size={limit / 1e9}", "data.augment.speeds=[0.9,1.0,1.1]"]
    local, run = tmp_path / "local", tmp_path / "run"
    arguments = train_arguments(*keys, f"data.train={folder}", f"run_dir={local}")
    with Launched(arguments, tmp_path / "output", 2) as job:
        assert job.codes() == [0, 0], job.output
    epoch = len(metrics(local)) // 2
    assert epoch > 30

    arguments = train_arguments(*keys, f"data.train={url}", f"data.cache_dir={cache}")
    fetches(store)
    with sizes_of(cache) as sizes:
        with Launched(arguments, tmp_path / "output", 2) as job:
            job.wait_until(has_reached(run, 3))
            store.stop()
            time.sleep(outage)
            store.start()
            job.wait_until(has_reached(run, epoch * 3 // 4))
            job.signal(signal.SIGKILL)
        if outage == 30:  # the S3 client's own retries may hide a short one
            assert "does not answer" in job.output
        before = fetches(store)
        with Launched(arguments, tmp_path / "output", 2) as job:
            assert job.codes() == [0, 0], job.output
    after = fetches(store)

    assert (run / "last.safetensors").read_bytes() == (local / "last.safetensors").read_bytes()
    assert len(before) > ROWS / ROWS_A_SHARD / 2
    assert max(before.values()) == 1
    # In the two epochs, only the shards that were still to be read in the first come twice.
    assert max(after.values()) <= 2
    assert sum(after.values()) < 1.5 * ROWS / ROWS_A_SHARD
    assert limit / 2 < max(sizes) <= limit + 10_000  # the lists of pins are not counted
    assert max(float(row["train/data_wait_share"] or 0) for row in metrics(run)) > 0.4
    for file in filter(os.path.isfile, run.rglob("*")):
        assert SECRET.encode() not in file.read_bytes()


@pytest.mark.usefixtures("signed_in")
def test_a_wrong_key_and_a_missing_folder_are_named(cli, corpora, monkeypatch):
    _, url = corpora["shar"]
    assert_refused(cli("check", f"{url}-2"), f"{url}-2", "there is no such file")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
    result = cli("check", url)
    assert_refused(result, url, "access is denied", "AWS credentials")
    assert "another-secret" not in result.stderr
