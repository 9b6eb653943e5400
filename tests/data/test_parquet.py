import datetime
import decimal
import json

import numpy as np
import pyarrow.parquet
import pytest

from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus, open_input
from asrkit.data.readers.nemo import manifest_line
from asrkit.errors import UserError
from tests.data.files import noise, problems, write_audio
from tests.data.formats import write_parquet
from tests.helpers import assert_refused, texts


@pytest.fixture
def clip(tmp_path):
    write_audio(tmp_path / "a.wav")
    return {"bytes": (tmp_path / "a.wav").read_bytes(), "path": "name.wav"}


def assert_whole_clips(corpus):
    for utterance in corpus:
        np.testing.assert_array_equal(load_audio(utterance, 16000), noise(1)[:, 0])


@pytest.mark.parametrize("statistics", [True, False])
def test_bytes_and_paths_may_be_mixed(tmp_path, clip, statistics):
    path = {"bytes": None, "path": "a.wav"}
    audio = [clip, clip, path, path, path, clip | {"path": None}]
    rows = [{"audio": x, "text": str(n)} for n, x in enumerate(audio)]
    file = tmp_path / "data/x.parquet"
    corpus = open_corpus(write_parquet(file, rows, row_group_size=2, write_statistics=statistics))
    assert [x.id for x in corpus] == [f"{file}#1", f"{file}#2", *["a.wav"] * 3, f"{file}#6"]
    assert [(x.line, x.text) for x in corpus] == [(n + 1, str(n)) for n in range(6)]
    assert_whole_clips(corpus)


def test_plain_bytes_and_plain_paths(tmp_path, clip):
    assert_whole_clips(
        open_corpus(write_parquet(tmp_path / "no suffix", [{"wav": clip["bytes"], "text": "a"}]))
    )
    part = {"path": "a.wav", "text": "a", "start": 0.25, "end": 0.75}
    [utterance] = open_corpus(write_parquet(tmp_path / "b.parquet", [part]))
    np.testing.assert_array_equal(load_audio(utterance, 16000), noise(1)[4000:12000, 0])


def test_with_durations_no_audio_is_read(tmp_path, clip):
    rows = [{"audio": clip, "text": "a", "duration_ms": 1000, "image": clip["bytes"]}]
    file = write_parquet(tmp_path / "x.parquet", rows, compression="none")
    group, content = pyarrow.parquet.read_metadata(file).row_group(0), bytearray(file.read_bytes())
    for chunk in map(group.column, range(group.num_columns)):
        if chunk.path_in_schema in ("audio.bytes", "image"):
            start, size = chunk.dictionary_page_offset, chunk.total_compressed_size
            content[start : start + size] = b"\xff" * size
    file.write_bytes(content)
    assert [(x.duration, x.fields) for x in open_corpus(file)] == [(1.0, None)]


def test_other_columns_are_fields_that_good_rows_keep(tmp_path, clip):
    plain = {"id": 7, "offset": 90.0, "end_time": 91.0, "channel": "A", "words": [{"w": "a"}]}
    odd = {"day": datetime.date(2020, 1, 2), "cost": decimal.Decimal("1.5"), "snr": float("nan")}
    row = {"audio": clip, "path": "/gone.wav", "text": "a", "input_values": [0.0] * 2000}
    corpus = open_corpus(write_parquet(tmp_path / "x.parquet", [row | plain | odd] * 2))
    assert corpus[0].fields == plain | {"path": "/gone.wav", "day": "2020-01-02", "cost": "1.5"}
    (tmp_path / "good.json").write_bytes(b"".join(map(manifest_line, corpus)))
    again = open_corpus(tmp_path / "good.json")
    assert [x._replace(file="") for x in again] == [x._replace(file="") for x in corpus]
    assert_whole_clips(again)
    edited = json.loads(manifest_line(corpus[0]))
    edited["asrkit"]["cell"][2] = 2
    (tmp_path / "good.json").write_text(json.dumps(edited))
    assert "lacks this row" in problems(tmp_path / "good.json")[0].reason


def test_columns_can_be_named(tmp_path, clip):
    file = write_parquet(tmp_path / "x.parquet", [{"speech": clip, "text": "a", "raw": "A."}])
    [utterance] = open_corpus(file, audio_field="speech", text_field="raw")
    assert (utterance.text, utterance.fields) == ("A.", {"text": "a"})
    with pytest.raises(UserError, match=r"data.text_field=rw names no .*Did you mean raw"):
        open_corpus(file, audio_field="speech", text_field="rw")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a", "label": 1}, r"no column holds audio \(the columns are: text, label\)"),
        ({"audio": b"x", "said": "a"}, "no column holds transcripts.*said.*data.text_field"),
        ({"audio": {"array": [0.1], "sampling_rate": 8, "path": "a"}, "text": "a"}, "decoded"),
        ({"audio": 3, "text": "a"}, "holds int64"),
    ],
)
def test_unusable_columns_are_one_message(tmp_path, row, message):
    for n in range(4):  # enough to be read on several cores
        write_parquet(tmp_path / f"{n}.parquet", [row])
    with pytest.raises(UserError, match=rf"^{tmp_path}/0.parquet: [^\n]*{message}[^\n]*$"):
        open_corpus(tmp_path)


def test_faults_of_rows_and_of_files(tmp_path, clip):
    rows = [{"audio": clip, "text": ""}, {"audio": None, "text": "a"}, {"audio": clip}]
    file = write_parquet(tmp_path / "x.parquet", rows)
    found = [(x.line, x.reason.partition(".")[0]) for x in problems(file)]
    assert found == [(2, '"audio" is null'), (3, '"text" is null')]
    file.write_bytes(file.read_bytes()[:-100])
    [problem] = problems(file)
    assert "is truncated" in problem.reason


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["data/train-00000-of-00001", "data/test-00000-of-00001"], "data/train-*"),
        (["clean/train/0000", "other/train/0000"], "clean/train/*"),
        (["train", "validation"], "train"),
    ],
)
def test_splits_are_not_merged(tmp_path, clip, names, pattern):
    for name in names:
        write_parquet(tmp_path / f"set/{name}.parquet", [{"audio": clip, "text": name}])
    with pytest.raises(UserError, match="several splits") as refusal:
        open_input(tmp_path / "set")
    assert f"'{(offered := tmp_path / f'set/{pattern}.parquet')}'" in str(refusal.value)
    assert texts(open_corpus(offered)) == names[:1]


def test_many_shards_keep_their_order_and_are_not_overwritten(tmp_path, clip, cli, caplog):
    for n in range(5):
        file = tmp_path / f"set/data/dev-{n:05}-of-00006.parquet"
        write_parquet(file, [{"audio": clip, "text": str(n)}])
    assert texts(open_corpus(tmp_path / "set")) == [*"01234"]
    assert "holds 5 of its 6 shards" in caplog.text
    for data in (tmp_path / "set", tmp_path / "set/*/dev-*.parquet"):
        assert_refused(cli("check", data, "--write-good", file), "one of the inputs")
