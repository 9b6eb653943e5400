"""DATA on a web server on loopback."""

import json
import os
import signal
import tarfile
import threading
import traceback

import fsspec
import pyarrow
import pytest
from pyarrow.parquet import write_table

from asrkit.data.dataset import SpeechDataset, batch_loader
from asrkit.data.index import open_corpus
from asrkit.data.storage import remote
from asrkit.data.storage.paths import RemotePath, forget_stores
from asrkit.errors import UserError
from asrkit.urls import redacted
from tests.data.files import row, write_audio, write_rows
from tests.data.stores import dataset_hub, web_server
from tests.helpers import assert_refused, saved_state, snapshot
from tests.processes import Launched, has_reached, logged_steps

SECRET = "s3cr3t"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It has m.jsonl, of three recordings."""
    monkeypatch.setenv("ASRKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.01)
    names = ["a.wav", "b c.wav", "é#1?.wav"]
    for seconds, name in enumerate(names, start=1):
        write_audio(tmp_path / "www" / "audio" / name, seconds)
    rows = (row(f"audio/{name}", duration=float(n)) for n, name in enumerate(names, start=1))
    write_rows(tmp_path / "www" / "m.jsonl", *rows)
    with web_server(tmp_path / "www") as server:
        yield server


def load(corpus, **options):
    dataset = SpeechDataset([corpus], sample_rate=16000)
    [batch] = batch_loader(dataset, [range(len(corpus))], **options)
    return batch


def test_a_manifest_finds_its_audio_beside_it_and_each_file_is_fetched_once(server, tmp_path):
    corpus, local = open_corpus(f"{server.url}/m.jsonl"), open_corpus(tmp_path / "www/m.jsonl")
    assert [path for path, *_ in server.sent] == ["/m.jsonl"]
    for _ in range(2):
        assert load(corpus).audio.values.equal(load(local).audio.values)
    assert len(server.sent) == 4


def test_a_file_that_has_changed_is_fetched_again(server, tmp_path):
    load(open_corpus(f"{server.url}/m.jsonl"))
    write_audio(tmp_path / "www/audio/a.wav", 5)
    write_rows(tmp_path / "www/m.jsonl", row("audio/a.wav"))
    forget_stores()
    assert load(open_corpus(f"{server.url}/m.jsonl")).audio.lengths.tolist() == [5 * 16000]


def test_a_manifest_reaches_another_store_only_if_that_is_allowed(server, tmp_path, cli):
    manifest = write_rows(tmp_path / "www/urls.jsonl", row(f"{server.url}/audio/a.wav"))
    with web_server(tmp_path / "www") as other:
        for data in (manifest, f"{other.url}/urls.jsonl"):
            assert_refused(cli("shard", data, tmp_path / "shar"), ":1:", "data.allow_urls=true")
    assert not server.sent
    assert cli("check", manifest, "data.allow_urls=true").returncode == 0
    assert cli("check", f"{server.url}/urls.jsonl").returncode == 0


@pytest.mark.parametrize("workers", [0, 1])
def test_a_missing_file_costs_its_row_and_an_outage_never_does(
    server, tmp_path, monkeypatch, workers
):
    corpus = open_corpus(f"{server.url}/m.jsonl")
    (tmp_path / "www/audio/a.wav").unlink()
    server.failures = 12
    batch = load(corpus, num_workers=workers)
    assert (len(batch), server.failures) == (2, 0)
    assert "there is no such file" in batch.unreadable[0]

    monkeypatch.setattr(remote, "SECONDS_OF_OUTAGE", 0.1)
    for entry in tmp_path.glob("cache/*/entries/*"):
        entry.unlink()
    server.failures = 10**6
    with pytest.raises(UserError, match=r"^http\S+wav: the store has not answered .*503"):
        load(corpus, num_workers=workers)


def test_denied_access_a_missing_file_and_an_unknown_scheme_are_told_apart(server, cli):
    assert_refused(cli("check", f"{server.url}/n.jsonl"), "there is no such file")
    assert_refused(cli("check", "ftp://127.0.0.1/m.jsonl"), "does not read ftp://")
    server.authorization = "none"
    assert_refused(cli("check", f"{server.url}/m.jsonl"), "access is denied", "403")


def write_parquet(folder):
    """Two row groups, of about 100 kB of audio each."""
    rows = [json.loads(line) for line in (folder / "m.jsonl").read_text().splitlines()]
    for own in rows:
        own["audio"] = {"bytes": (folder / own.pop("audio_filepath")).read_bytes(), "path": None}
    (folder / "data").mkdir()
    write_table(pyarrow.Table.from_pylist(rows), folder / "data/test-0.parquet", row_group_size=2)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_parquet_is_fetched_once_and_by_row_group_if_it_can_be(server, tmp_path, has_ranges):
    write_parquet(tmp_path / "www")
    server.has_ranges = has_ranges
    corpus, size = (
        open_corpus(f"{server.url}/data"),
        (tmp_path / "www/data/test-0.parquet").stat().st_size,
    )
    if has_ranges:
        assert sum(sent for *_, sent in server.sent) < size / 20
    for _ in range(2):
        assert load(corpus).audio.values.equal(
            load(open_corpus(tmp_path / "www/m.jsonl")).audio.values
        )
    # Without ranges, the request that shows it is broken off, which this server does not notice.
    assert size * 0.9 < sum(sent for *_, sent in server.sent) < size * (1.1 if has_ranges else 2.1)


@pytest.mark.usefixtures("server")
def test_a_dataset_on_the_hub(tmp_path, monkeypatch, cli):
    write_parquet(tmp_path / "www")
    with dataset_hub(tmp_path / "www") as hub:
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": hub.url, "token": False})
        for data in ("/data/test-*.parquet", "/data", "/m.jsonl"):
            assert (
                load(open_corpus(f"hf://datasets/acme/speech{data}")).audio.lengths.sum() == 96_000
            )
        assert_refused(cli("check", "hf://datasets/acme/speech/x"), "there is no such file")
        assert_refused(cli("check", "hf://datasets/acme/private"), "denied", "hf auth login")


def test_a_download_that_is_cut_short_is_repeated(server):
    corpus = open_corpus(f"{server.url}/m.jsonl")
    server.hang_ups = 4
    assert load(corpus).audio.lengths.tolist() == [16_000, 32_000, 48_000]
    assert server.hang_ups == 0


def test_a_download_is_kept_through_an_outage_that_follows_it(server, tmp_path):
    url = f"{server.url}/audio/a.wav"
    entry, server.failures_after_download = remote.describe(url), 4
    with (tmp_path / "copy").open("w+b") as file:
        remote.download(url, entry, file)
    assert (len(server.sent), server.failures) == (1, 0)
    assert (tmp_path / "copy").read_bytes() == (tmp_path / "www/audio/a.wav").read_bytes()


@pytest.mark.parametrize("name", ["test-0.parquet", "0.tar"])
def test_a_shard_that_is_replaced_after_indexing_is_not_read(server, tmp_path, name):
    write_parquet(tmp_path / "www")
    (tmp_path / "www/audio/a.txt").write_text("hello")
    with tarfile.open(tmp_path / "www/data/0.tar", "w") as tar:
        for member in ("a.wav", "a.txt"):
            tar.add(tmp_path / "www/audio" / member, member)
    corpus = open_corpus(f"{server.url}/data/{name}")
    open_corpus(f"{server.url}/m.jsonl")
    for entry in tmp_path.glob("cache/*/entries/*"):
        entry.unlink()
    os.utime(tmp_path / "www/data" / name, (1e9, 1e9))
    with pytest.raises(UserError, match=f"{name}: it has changed"):
        load(corpus, num_workers=1)


def test_a_shard_that_is_gone_for_a_moment_loses_no_row(server, tmp_path):
    write_parquet(tmp_path / "www")
    corpus, file = open_corpus(f"{server.url}/data"), tmp_path / "www/data/test-0.parquet"
    threading.Timer(0.3, file.rename(tmp_path / "away").rename, [file]).start()
    assert len(load(corpus)) == 3


def test_new_workers_wait_for_a_store_that_has_answered_others(server, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "SECONDS_TO_FIRST_ANSWER", 0)
    rows = [row(f"{server.url}/audio/a.wav", duration=1.0)]
    corpus = open_corpus(write_rows(tmp_path / "local.jsonl", *rows), allow_urls=True)
    for server.failures in (0, 8):
        assert len(load(corpus, num_workers=1)) == 1


@pytest.mark.parametrize(("workers", "code"), [(0, 2), (1, 75)])
def test_a_run_saves_when_it_is_denied_or_stopped_in_an_outage(
    server, tmp_path, train_arguments, workers, code
):
    keys = [f"data.train={server.url}/m.jsonl", f"data.num_workers={workers}", "heads=ctc"]
    keys += ["tokenizer.kind=char", "trainer.max_steps=9999", "trainer.limit_val_batches=0"]
    keys += ["trainer.log_every_n_steps=1"]
    with Launched(train_arguments(*keys), tmp_path / "output") as job:
        job.wait_until(has_reached(tmp_path / "run", 2))
        server.authorization, server.failures = ("expired", 0) if code == 2 else (None, 10**6)
        for entry in tmp_path.glob("cache/*/entries/*"):
            entry.unlink()
        if code == 75:
            job.wait_until(lambda: server.failures < 10**6 - 10)
            job.signal(signal.SIGTERM)
        assert job.codes(seconds=60) == [code], job.output
    assert saved_state(tmp_path / "run")["step"] == logged_steps(tmp_path / "run")[-1]
    assert "Traceback" not in job.output


def test_a_password_comes_from_netrc(server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password mine\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server.authorization = "Basic bWU6bWluZQ=="
    assert len(load(open_corpus(f"{server.url}/m.jsonl"))) == 3


def test_signed_urls_are_used_and_never_shown_or_stored(server, tmp_path, cli, train):
    server.authorization = f"token={SECRET}"
    signed = f"{server.url}/audio/a.wav?token={SECRET}"
    rows = [row(signed, duration=1.0)] * 9 + [row(signed.replace("a.wav", "x.wav"), duration=1.0)]
    manifest = write_rows(tmp_path / "www/signed.jsonl", *rows)
    at_url = f"{server.url}/signed.jsonl?token={SECRET}"
    keys = [f"data.train={manifest}", f"data.val={manifest}", "data.allow_urls=true", "heads=ctc"]
    results = [
        train(*keys, "tokenizer.kind=char", "trainer.max_steps=1"),
        cli("check", at_url, "--json"),
        cli("evaluate", tmp_path / "run", at_url, "--json", "--report", tmp_path / "run/r.html"),
        cli("transcribe", tmp_path / "run", signed, at_url, "--format", "jsonl"),
        cli("check", signed.replace(SECRET, f"{SECRET}-expired")),
        train(f"data.train={at_url}"),
        train(f"data.val={server.url.replace('//', f'//me:{SECRET}@')}/m.jsonl", "--multirun"),
    ]
    assert [result.returncode for result in results] == [0, 1, 1, 1, 2, 2, 2]
    with pytest.raises(UserError) as refusal:
        open_corpus(at_url.replace("signed", "absent"))
    assert SECRET not in "".join(traceback.format_exception(refusal.value))
    assert "x.wav" in json.loads(results[1].stdout)["problems"][-1]["reason"]
    for result in results:
        assert SECRET not in result.stdout + result.stderr
    for content in snapshot(tmp_path / "run").values():
        assert SECRET.encode() not in content


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at https://me:p@ss@host/a.wav?sig=1&x=2: it", "at https://host/a.wav: it"),
        ("s3://KEY:se/cret@bucket/a", "s3://bucket/a"),
        ("(http://host:80/a@b.wav?x=1).", "(http://host:80/a@b.wav)."),
        ("hf://datasets/a/b@v1/c? me@here", "hf://datasets/a/b@v1/c? me@here"),
    ],
)
def test_only_credentials_are_redacted(text, shown):
    assert redacted(text) == shown


def test_a_relative_path_never_leaves_its_store():
    assert str(RemotePath("s3://bucket/a/m.json").parent / "../../../x") == "s3://bucket/x"
