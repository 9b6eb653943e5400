"""What a row means where names alone could mislead: its times, its id and its split."""

import pytest

from asrkit.data.index import open_corpus, open_input
from asrkit.data.readers.shards.layout import splits_of
from asrkit.data.scan import scan
from asrkit.data.shar import write_shar
from asrkit.data.storage.patterns import expand
from asrkit.errors import UserError
from asrkit.inference.lm import sentences_in
from tests.data.files import problems, row, write_audio, write_rows
from tests.data.formats import write_parquet, write_tar


@pytest.fixture(autouse=True)
def wav(tmp_path):
    write_audio(tmp_path / "a.wav")
    write_audio(tmp_path / "b.wav")
    return (tmp_path / "a.wav").read_bytes()


def spans(data):
    return [(x.offset, x.duration) for x in open_corpus(data)]


def ids(data):
    return [x.id for x in open_corpus(data)]


def test_times_in_the_audios_object_are_read_or_refused(tmp_path):
    part = {"audio": {"path": "a.wav", "start_time": 0.25, "end_time": 0.75}, "sentence": "a"}
    assert spans(write_rows(tmp_path / "m.jsonl", part)) == [(0.25, 0.5)]
    with pytest.raises(UserError, match="start_time may bound"):
        open_corpus(write_parquet(tmp_path / "m.parquet", [part]))


@pytest.mark.parametrize(("second", "warnings"), [("a.wav", 1), ("b.wav", 0)])
def test_a_nemo_row_without_an_offset_is_whole(tmp_path, caplog, second, warnings):
    rows = [{"audio_filepath": x, "sentence": "a", "start": 0.5} for x in ("a.wav", second)]
    assert spans(write_rows(tmp_path / "m.jsonl", *rows)) == [(0, 1)] * 2
    assert caplog.text.count("give offset and duration") == warnings


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("key", ["file_name", "speech_file_name"])
def test_an_audiofolders_rows_are_whole_unless_files_repeat(tmp_path, kind, key):
    def write(names, **more):
        rows = [
            {key: x, "text": "a", "path": "x.mp3", "start": 0.5, "end": 1} | more for x in names
        ]
        if kind == "csv":
            rows = [",".join(map(str, x)) for x in (rows[0], *map(dict.values, rows))]
        file = tmp_path / f"metadata.{kind}"
        return write_parquet(file, rows) if kind == "parquet" else write_rows(file, *rows)

    write(["a.wav", "b.wav"], channel="BBC News")
    assert spans(tmp_path) == [(0, 1)] * 2
    assert open_input(tmp_path)[0].fields.keys() == {"path", "start", "end", "channel"}
    write(["a.wav", "a.wav"])
    assert spans(tmp_path) == [(0.5, 0.5)] * 2


def test_clips_that_share_a_name_get_their_own_ids(tmp_path, wav):
    rows = [{"audio": {"bytes": wav, "path": x}, "text": "a"} for x in ("a.wav", "a.wav", "b.wav")]
    first, _ = (write_parquet(tmp_path / f"set/{n}.parquet", rows) for n in "01")
    assert ids(first) == [f"{first}#1", f"{first}#2", "b.wav"]
    (tmp_path / "shar").mkdir()
    assert not [*write_shar(open_corpus(tmp_path / "set"), tmp_path / "shar", 10)]
    assert len({*ids(tmp_path / "shar")}) == 6


@pytest.mark.parametrize(("key", "wanted"), [("0", ["a.tar/0", "b.tar/0"]), ("1", ["0", "1"])])
def test_numbers_that_restart_take_their_shards_name(tmp_path, wav, caplog, key, wanted):
    write_tar(tmp_path / "set/a.tar", {"README.md": "About", "0.wav": wav, "0.txt": "a"})
    write_tar(tmp_path / "set/b.tar", {f"{key}.wav": wav, f"{key}.txt": "a"})
    assert ids(tmp_path / "set") == wanted
    assert caplog.text.count("passed over 1 of its samples") == 1


@pytest.mark.parametrize(
    "splits",
    [
        ["trainclean100", "devclean", "testclean"],
        ["libriTrain-0 libriTrain-1", "libriTest-0"],
        ["train-0-of-2 train-1-of-2", "train-clean-0-of-1"],
        ["train-09 train-10", "train-other-0", "rest"],
        ["train-0-of-2.snappy train-1-of-2.snappy"],
        ["train-0-of-2-3fa9c0de train-1-of-2-77b1e2aa"],
        ["shard_0_train shard_1_train", "shard_0_test"],
        [" ".join(f"train-{'-'.join(x * n for n in (8, 4, 4, 4, 12))}.c000" for x in "1a")],
        ["dev-0-9f3ab2c1 dev-1-be77d0aa"],
        ["anna bert"],
    ],
)
def test_each_split_has_a_pattern_of_its_own(tmp_path, splits):
    groups = [[tmp_path / f"{name}.parquet" for name in names.split()] for names in splits]
    for file in (files := [file for group in groups for file in group]):
        file.touch()
    assert [*map(expand, splits_of(files))] == [[*map(str, group)] for group in groups]


def test_a_fault_of_every_row_is_said_once(tmp_path):
    bad, good = {"wav": "a.wav", "text": "a", "segment_start": 0}, {"wav": "a.wav", "text": "a"}
    [problem] = problems(write_rows(tmp_path / "m.jsonl", bad, bad, bad))
    assert problem.reason.startswith("in all 3 rows, the column 'segment_start'")
    assert len(problems(write_rows(tmp_path / "m.jsonl", bad, bad, good))) == 2


def test_rows_of_stored_features_give_no_audio_but_their_text(tmp_path):
    stored = {"type": "fbank", "storage_type": "numpy_files", "storage_path": "x"}
    stored |= {"storage_key": "a.npy", "frame_shift": 0.01, "start": 0, "duration": 1}
    stored |= {"sampling_rate": 16000, "num_features": 40}
    good = write_rows(tmp_path / "good.jsonl", row(duration=1, asrkit={"features": stored}))
    said = [{"id": "s", "duration": 1, "text": "hello"}]
    cut = {"id": "c", "duration": 1, "features": stored, "supervisions": said}
    (tmp_path / "kaldi").mkdir()
    write_rows(tmp_path / "kaldi/feats.scp", "u a.ark:2")
    write_rows(tmp_path / "kaldi/text", "u hello")
    for data in (good, write_rows(tmp_path / "cuts.jsonl", cut), tmp_path / "kaldi"):
        [problem] = scan(str(data), strict=False)
        assert "Give data with audio" in problem.reason
        assert [*sentences_in(str(data))] == ["hello"]
