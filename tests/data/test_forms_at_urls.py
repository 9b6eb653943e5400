"""The forms that hold or list shards, on a web server, and the good rows that `check` writes."""

import json

import numpy as np
import pytest
from lhotse import CutSet, Fbank, NumpyFilesWriter, Recording, SupervisionSegment

from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus
from asrkit.data.readers.nemo import manifest_line
from asrkit.errors import UserError
from tests.data.files import noise, row, write_audio, write_rows
from tests.data.formats import write_parquet, write_tar
from tests.data.stores import web_server


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("ASRKIT_CACHE", str(tmp_path / "cache"))
    write_audio(tmp_path / "a.wav")
    wav, www = (tmp_path / "a.wav").read_bytes(), tmp_path / "www"
    for n in range(2):
        write_tar(www / f"nemo/audio_{n}.tar", {f"{n}.flac": wav})
        write_tar(www / f"wds/{n}.tar", {f"{n}.wav": wav, f"{n}.txt": "hello"})
        write_parquet(www / f"hf/data/dev-{n}.parquet", [{"audio": wav, "text": "hello"}])
    rows = (row(f"{n}-sub1.wav", duration=1.0, shard_id=n) for n in range(2))
    write_rows(www / "nemo/tarred_audio_manifest.json", *rows)
    write_rows(www / "data.list", "wds/0.tar", "wds/1.tar")
    write_rows(
        www / "mix.yaml",
        "- type: nemo_tarred",
        "  manifest_filepath: nemo/tarred_audio_manifest.json",
        "  tarred_audio_filepaths: nemo/audio_{0..1}.tar",
    )
    with web_server(www) as server:
        yield server


def written_again(corpus, file, **keys):
    file.write_bytes(b"".join(map(manifest_line, corpus)))
    return open_corpus(file, **keys)


@pytest.mark.parametrize(
    "data", ["nemo", "nemo/audio_{0..1}.tar", "mix.yaml", "wds", "data.list", "hf/*/dev-*.parquet"]
)
def test_shards_are_read_and_their_good_rows_read_back(server, tmp_path, data):
    corpus = open_corpus(f"{server.url}/{data}")
    again = written_again(corpus, tmp_path / "good.json", allow_urls=True)
    assert not [path for path, *_ in server.sent if "/audio_" in path]
    assert len(corpus) == len(again) == 2
    for utterance in (*corpus, *again):
        np.testing.assert_array_equal(load_audio(utterance, 16000), noise(1)[:, 0])
    server.sent.clear()
    with pytest.raises(UserError, match=r"data\.allow_urls=true"):
        open_corpus(tmp_path / "good.json")
    assert not server.sent


def test_a_token_is_no_pattern_and_no_part_of_an_id(server):
    server.authorization = "token=_OP_1,2_CL_*"
    corpus = open_corpus(f"{server.url}/hf/data/dev-0.parquet?{server.authorization}")
    assert [x.id for x in corpus] == [f"{server.url}/hf/data/dev-0.parquet#1"]
    for data in ("hf", "wds/*.tar", "wds/{0..1}.tar"):
        with pytest.raises(UserError, match="access is denied"):
            open_corpus(f"{server.url}/{data}")


@pytest.fixture
def cut(tmp_path):
    write_audio(tmp_path / "a.wav")
    cut = Recording.from_file(tmp_path / "a.wav").to_cut()
    cut.supervisions = [SupervisionSegment("u", "a", 0, 1, text="hello")]
    return cut


def test_a_good_row_keeps_its_cut_and_cannot_hide_a_command_in_it(tmp_path, cut):
    CutSet([cut.perturb_volume(0.5)]).to_file(tmp_path / "cuts.jsonl")
    [again] = written_again(open_corpus(tmp_path / "cuts.jsonl"), good := tmp_path / "good.json")
    np.testing.assert_array_equal(load_audio(again, 16000), noise(1)[:, 0] / 2)
    edited = json.loads(good.read_text())
    edited["asrkit"]["cut"]["recording"]["sources"][0] |= {"type": "command", "source": "true"}
    with pytest.raises(UserError, match=r"data\.allow_commands=true"):
        open_corpus(write_rows(good, edited))


def test_a_good_row_keeps_its_features(tmp_path, cut):
    stored = cut.compute_and_store_features(Fbank(), NumpyFilesWriter(tmp_path / "features"))
    CutSet([stored]).to_file(tmp_path / "cuts.jsonl")
    [first] = corpus = open_corpus(tmp_path / "cuts.jsonl", features=True)
    [again] = written_again(corpus, tmp_path / "good.json", features=True)
    assert (again.features, again.audio, again.duration) == (first.features, first.audio, 1)
    with pytest.raises(UserError, match="features=precomputed"):
        open_corpus(tmp_path / "good.json")
