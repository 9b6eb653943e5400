import logging
import multiprocessing
import os
import pickle

import pytest

from asrkit.data import index, scan
from asrkit.data.index import open_corpus
from asrkit.data.sampling import planner
from asrkit.errors import UserError
from tests.data.files import row, write_audio, write_rows
from tests.helpers import read_rows, snapshot

ROWS = 300


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ASRKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(index, "MIN_ROWS_TO_INDEX", ROWS)
    monkeypatch.setattr(index, "MIN_BYTES_TO_INDEX", 1000)
    return tmp_path / "cache"


@pytest.fixture
def manifest(tmp_path):
    write_audio(tmp_path / "corpus/a.wav")
    rows = (row(text=f"é {n}", duration=1, id=n, channel=0, lang="fr") for n in range(ROWS))
    return write_rows(tmp_path / "corpus/m.jsonl", *rows)


def test_it_is_made_once_away_from_the_corpus_and_holds_the_same(manifest, cache):
    before = snapshot(manifest.parent)
    cold = open_corpus(manifest)
    assert snapshot(manifest.parent) == before
    manifest.with_name("a.wav").unlink()  # which reading the manifest again would notice
    warm = open_corpus(manifest)
    assert list(warm) == list(cold) == list(index.open_input(manifest))
    assert warm[-1].fields == {"lang": "fr"}
    assert (warm.fingerprint, warm.alphabet_rows) == (cold.fingerprint, list(range(10)))
    assert len(pickled := pickle.dumps(warm)) < 60 * ROWS  # its columns, and not its rows
    assert pickle.loads(pickled)[-1] == cold[-1]


def test_normalised_text_has_an_index_of_its_own(manifest, cache):
    manifest.write_text(manifest.read_text().replace(' 0"', ' O!"'))
    raw, cold = open_corpus(manifest), open_corpus(manifest, normalize=["case", "punctuation"])
    manifest.with_name("a.wav").unlink()  # which reading the manifest again would notice
    warm = open_corpus(manifest, normalize=["case", "punctuation"])
    assert (open_corpus(manifest)[0].text, warm[0].text) == ("é O!", "é o")
    assert warm.columns["characters"][0] == 3
    assert raw.fingerprint != cold.fingerprint == warm.fingerprint


def test_an_edit_that_keeps_size_and_time_rebuilds_it_under_a_run_that_goes_on(manifest, cache):
    old, status = open_corpus(manifest), manifest.stat()
    manifest.write_text(manifest.read_text().replace(' 0"', ' x"'))
    os.utime(manifest, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (open_corpus(manifest)[0].text, old[0].text) == ("é x", "é 0")
    assert len(list(cache.glob("*.index"))) == 1


def test_any_file_of_a_kaldi_folder_counts(tmp_path, cache):
    write_audio(tmp_path / "k/a.wav")
    write_rows(tmp_path / "k/wav.scp", "a a.wav")
    write_rows(tmp_path / "k/segments", *(f"{n} a 0 1" for n in range(ROWS)))
    write_rows(tmp_path / "k/text", *(f"{n} yes" for n in range(ROWS)))
    assert open_corpus(tmp_path / "k")[0].speaker is None
    write_rows(tmp_path / "k/utt2spk", "0 ann")
    assert open_corpus(tmp_path / "k")[0].speaker == "ann"


@pytest.mark.parametrize("kept", [slice(0), slice(-5), slice(1000), slice(1000, None)])
def test_a_damaged_one_is_made_again(manifest, cache, kept):
    expected = open_corpus(manifest)[0]
    [file] = cache.glob("*.index")
    file.write_bytes(file.read_bytes()[kept])
    assert open_corpus(manifest)[0] == expected


@pytest.mark.parametrize("place", [-20_000, -2000, -20, -1])
def test_one_with_a_changed_byte_is_made_again(manifest, cache, caplog, place):
    expected = [*open_corpus(manifest)]
    [file] = cache.glob("*.index")
    content = bytearray(whole := file.read_bytes())
    content[place] ^= 1
    file.write_bytes(content)
    assert [*open_corpus(manifest)] == expected
    assert (file.read_bytes(), "is damaged" in caplog.text) == (whole, True)


def test_of_ranks_that_start_together_one_makes_it(manifest, cache, tmp_path):
    fork = multiprocessing.get_context("fork")
    barrier, log = fork.Barrier(3), tmp_path / "log"

    def rank():
        index.log.addHandler(logging.FileHandler(log))
        index.log.setLevel(logging.INFO)
        barrier.wait(60)
        index.log.info(len(open_corpus(manifest)))

    ranks = [fork.Process(target=rank) for _ in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
    assert [line.split()[0] for line in log.read_text().splitlines()] == ["Indexed", *["300"] * 3]


def test_a_smaller_corpus_is_read_anew_and_notices_lost_audio(manifest, cache, monkeypatch):
    monkeypatch.setattr(index, "MIN_ROWS_TO_INDEX", ROWS + 1)
    assert list(open_corpus(manifest)) == list(open_corpus(manifest))
    manifest.with_name("a.wav").unlink()
    with pytest.raises(UserError, match="no audio file"):
        open_corpus(manifest)


def test_where_the_cache_goes(manifest, cache, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ASRKIT_CACHE", str(manifest / "under a file"))
    assert len(open_corpus(manifest)) == ROWS
    assert "nothing is cached. Set ASRKIT_CACHE" in caplog.text
    monkeypatch.delenv("ASRKIT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert len(open_corpus(manifest)) == ROWS
    assert len(list(tmp_path.glob("asrkit/*.index"))) == 1


def test_kept_and_background_plans_give_the_same_run(train, speech, tmp_path, cache, monkeypatch):
    overrides = ["trainer.max_epochs=3", "data.augment.speeds=[0.9,1.1]", "heads=ctc"]
    overrides += ["trainer.limit_val_batches=1", "trainer.limit_train_batches=2"]
    assert train(*overrides).returncode == 0
    monkeypatch.setattr(planner, "MIN_ROWS_TO_CACHE", len(read_rows(speech)))
    monkeypatch.setattr("asrkit.training.planned_epochs.ROWS_PLANNED_TO_COUNT_STEPS", 60)
    for name in ("cold", "warm"):
        train(*overrides, f"run_dir={tmp_path / name}")
        assert len(list(cache.glob("*.plan"))) == 3
    runs = {(tmp_path / name / "last.safetensors").read_bytes() for name in ("run", "cold", "warm")}
    assert len(runs) == 1


def test_blocks_shared_by_processes_give_what_one_pass_does(tmp_path, monkeypatch):
    write_audio(tmp_path / "a.wav")
    rows = [row(text=f"{chr(0x4E00 + n // 7)} {n}", id=n) for n in range(100)]
    manifest = write_rows(tmp_path / "m.jsonl", *rows)
    whole = open_corpus(manifest)
    monkeypatch.setattr(scan, "ROWS_PER_BLOCK", 9)
    shared = open_corpus(manifest)
    assert list(shared) == list(whole) == list(scan.scan(str(manifest), strict=True))
    assert (shared.fingerprint, shared.alphabet_rows) == (whole.fingerprint, whole.alphabet_rows)
    assert (shared.columns == whole.columns).all()
    rows[30] = rows[31] = rows[80] = "{"
    with pytest.raises(UserError, match=r"m.jsonl:31: .* Other faults follow \(2\)"):
        open_corpus(write_rows(manifest, *rows))
