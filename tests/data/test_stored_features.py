"""Features that lhotse and Kaldi stored, written by their own writers."""

import json
from pathlib import Path

import kaldi_native_io
import numpy as np
import pytest
from lhotse import CutSet, Features, MonoCut, SupervisionSegment
from lhotse.features.io import get_writer

from asrkit.data.records import Problem, RowError, Utterance
from asrkit.data.scan import scan
from asrkit.data.stored_features import feature_format, load_features

MATRIX = np.random.default_rng(0).normal(size=(700, 6)).astype(np.float32)  # 14 s at 20 ms
STORAGES = [
    "numpy_files",
    "lilcom_files",
    "lilcom_chunky",
    "numpy_hdf5",
    "lilcom_hdf5",
    "chunked_lilcom_hdf5",
    "kaldiio",
]


def stored_cut(storage: str = "numpy_files", matrix: np.ndarray = MATRIX) -> MonoCut:
    """With no recording, two supervisions, and a path from the working directory."""
    with get_writer(storage)("feats") as writer:
        writer.write("other", np.zeros_like(matrix))
        key = writer.write("long", matrix.copy())
    features = Features("ssl", 700, 6, 0.02, 16000, 3.0, 14.0, storage, writer.storage_path, key)
    spans = ("a", 0.0, 2.0), ("b", 8.0, 4.0)
    supervisions = [SupervisionSegment(n, "r", start, s, text=n) for n, start, s in spans]
    return MonoCut("long", 4.0, 13.0, 0, supervisions, features)


def read(path: str, **options: object) -> list:
    return list(scan(path, **{"strict": True, "features": True, **options}))


def read_cut(cut: MonoCut, name: str = "cuts.jsonl", **options: object) -> list:
    CutSet([cut]).to_file(name)
    return read(name, **options)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("storage", STORAGES)
def test_each_supervision_gets_its_own_frames(storage, monkeypatch):
    a, b = read_cut(stored_cut(storage))
    monkeypatch.chdir("/")
    assert (a.text, b.duration, feature_format(b)) == ("a", 4.0, (6, 0.02, "ssl"))
    np.testing.assert_allclose(load_features(a), MATRIX[50:150], atol=0.05)
    np.testing.assert_allclose(load_features(b), MATRIX[450:650], atol=0.05)
    part = load_features(b.part(1, 2))
    np.testing.assert_allclose(part, MATRIX[500:550], atol=0.05)
    assert part.dtype == np.float32
    assert part.flags.writeable
    assert part.flags.c_contiguous


@pytest.mark.parametrize("compression", ["numpy", "lilcom"])
def test_shar_of_features(compression):
    Path("shar").mkdir()
    CutSet([stored_cut()]).to_shar("shar", {"features": compression})
    np.testing.assert_allclose(load_features(read("shar")[1]), MATRIX[450:650], atol=0.02)


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        (MATRIX * np.nan, "NaN or infinite"),
        (MATRIX[:500], "holds 50 of them"),
        (MATRIX[:, :5], r"shape \(200, 5\)"),
    ],
)
def test_a_matrix_that_is_not_what_its_cut_says(matrix, cause):
    with pytest.raises(RowError, match=cause):
        load_features(read_cut(stored_cut(matrix=matrix))[1])


@pytest.mark.parametrize("storage", STORAGES)
def test_truncated_storage(storage):
    row = read_cut(stored_cut(storage))[1]
    file = Path(row.audio)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(RowError, match="truncated"):
        load_features(row)


def test_no_pickle_is_loaded():
    row = read_cut(stored_cut())[0]
    np.save(row.audio, np.array([{}], dtype=object), allow_pickle=True)
    with pytest.raises(RowError, match="cannot decode"):
        load_features(row)
    cut = stored_cut().to_dict()
    cut["features"]["storage_type"] = "memory_raw"
    Path("raw.jsonl").write_text(json.dumps(cut))
    assert "pickle" in read("raw.jsonl")[0].reason


def test_the_wrong_kind_of_row_names_the_key():
    cut = stored_cut()
    assert "features=precomputed" in read_cut(cut, features=False)[0].reason
    cut.features = None
    assert "features=precomputed" in read_cut(cut)[0].reason


def kaldi_folder(writer=kaldi_native_io.FloatMatrixWriter, *method, **files: str) -> str:
    Path("data").mkdir()
    with writer("ark,scp:feats.ark,data/feats.scp") as ark:
        ark.write("a", MATRIX[:98], *method)
        ark.write("b", MATRIX[100:149], *method)
    for name, content in {"text": "a one\nb two\n", **files}.items():
        Path("data", name).write_text(content)
    return "data"


@pytest.mark.parametrize(
    ("files", "shift"),
    [
        ({"segments": "a r 5 6\nb r 7 7.5\n"}, 0.01),
        ({"frame_shift": "0.03\n"}, 0.03),
        ({"utt2dur": "a 1.0\nb 0.51\n", "utt2num_frames": "a 98\nb 49\n"}, 0.01),
        ({"utt2dur": "a 1.99\nb 1.0\n"}, 0.02),
    ],
)
def test_kaldi_folder(files, shift):
    _, b = read(kaldi_folder(**files))
    assert (b.text, b.duration) == ("two", pytest.approx(49 * shift))
    assert feature_format(b) == (6, shift, "kaldi")
    np.testing.assert_array_equal(load_features(b), MATRIX[100:149])


@pytest.mark.parametrize("options", ["ark,scp", "ark,t,scp"])
def test_kaldi_segments_cut_the_features_of_whole_recordings(options):
    """A binary matrix is mapped, and one in text goes through Kaldi's reader."""

    def writer(files):
        return kaldi_native_io.FloatMatrixWriter(files.replace("ark,scp", options))

    segments = "b b 0.2 -1\nx a 0.5 0.7\ny a 0.1 0.4\nlate b 0.6 0.9\nlost c 0 1\n"
    text = "late -\nlost -\nx one\ny two\nb three\n"
    folder = kaldi_folder(writer, segments=segments, text=text)
    [unknown] = read(folder)
    assert "a file frame_shift" in unknown.reason
    Path(folder, "frame_shift").write_text("0.01\n")
    *rows, late, lost = read(folder)
    assert [(x.id, x.text, x.line) for x in rows] == [
        ("b", "three", 1),
        ("x", "one", 2),
        ("y", "two", 3),
    ]
    for row, frames in zip(rows, [MATRIX[120:149], MATRIX[50:70], MATRIX[10:40]], strict=True):
        np.testing.assert_allclose(load_features(row), frames, rtol=1e-5)
    assert "its features end at 0.49 s" in late.reason
    assert "c is not in" in lost.reason
    Path("feats.ark").write_bytes(Path("feats.ark").read_bytes()[:-200])
    with pytest.raises(RowError, match="truncated"):
        load_features(rows[0])


def test_kaldi_compression_ranges_and_commands():
    method = kaldi_native_io.CompressionMethod.kSpeechFeature
    folder = kaldi_folder(kaldi_native_io.CompressedMatrixWriter, method)
    script = Path(folder, "feats.scp")
    script.write_text("a feats.ark:2[10:19,1:2]\nb touch ran; tail -c +3 feats.ark |\n")
    a, b = read(folder)
    np.testing.assert_allclose(load_features(a), MATRIX[10:20, 1:3], atol=0.05)
    assert feature_format(a).width == 2
    assert isinstance(b, Problem)
    assert "data.allow_commands" in b.reason
    assert not Path("ran").exists()
    b = read(folder, allow_commands=True)[1]
    assert isinstance(b, Utterance)
    np.testing.assert_allclose(load_features(b), MATRIX[:98], atol=0.05)
    assert "features=precomputed" in read(folder, features=False)[0].reason


def test_a_command_in_the_script_that_a_cut_names_is_not_run():
    cut = stored_cut("kaldiio")
    Path("feats/feats.scp").write_text("long touch ran |\n")
    assert "data.allow_commands" in read_cut(cut)[0].reason
    assert not Path("ran").exists()
