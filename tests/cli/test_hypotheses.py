"""`transcribe --format manifest` and `evaluate -o` write rows that train, score and filter."""

import json
from pathlib import Path
from statistics import fmean

import jiwer
import numpy as np
import pytest
import soundfile

from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus
from tests.cli.test_resuming import noise, write_babbling_model
from tests.data.formats import write_every_format
from tests.helpers import assert_refused, read_rows, write_rows

MANIFEST = ("--format", "manifest")
ERRORS = {"words", "errors", "wer", "cer"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_babbling_model(tmp_path_factory.mktemp("model") / "m.safetensors")


@pytest.fixture
def data(tmp_path):
    """Writes a manifest whose rows have these fields, and a clip each under a relative path."""

    def write(*fields):
        clips = [noise(tmp_path / f"{n}.wav", 1, n).name for n in range(len(fields))]
        rows = [
            {"audio_filepath": x, "duration": 1.0} | y for x, y in zip(clips, fields, strict=True)
        ]
        return write_rows(tmp_path / "data.jsonl", rows)

    return write


def printed(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_the_rows_of_every_format_read_back_from_another_folder(
    cli, model, speech, tmp_path, monkeypatch
):
    formats = write_every_format(read_rows(speech)[:2], tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    inputs = [Path(x).relative_to(tmp_path) for x in formats.values()]
    given = [row for x in inputs for row in open_corpus(x, allow_commands=True)]
    samples = [load_audio(row, 16000) for row in given]
    (folder := tmp_path / "elsewhere").mkdir()
    keys = "decoding.head=ctc", "data.allow_commands=true"
    assert cli("evaluate", model, *inputs, *keys, "-o", folder / "e.jsonl").returncode == 0
    rows = printed(cli("transcribe", model, *inputs, *keys, *MANIFEST))
    evaluated = read_rows(folder / "e.jsonl")
    assert [x.pop("confidence") for x in rows] == pytest.approx(
        [x.pop("confidence") for x in evaluated], abs=1e-3
    )
    assert rows == evaluated
    monkeypatch.chdir(folder)
    written = open_corpus("e.jsonl", allow_commands=True)
    for before, audio, after in zip(given, samples, written, strict=True):
        assert (after.text, after.speaker) == (before.text, before.speaker)
        assert after.fields.items() >= (before.fields or {}).items()
        np.testing.assert_array_equal(load_audio(after, 16000), audio)


def test_the_rows_outlast_the_folder_that_the_job_ran_in(cli, model, data, tmp_path, monkeypatch):
    data({"text": "a"})
    (tmp_path / "job").mkdir()
    (link := tmp_path / "job" / "link").symlink_to(tmp_path / "job")
    monkeypatch.chdir(link.parent)
    rows = printed(cli("transcribe", model, "../data.jsonl", "link/../0.wav", *MANIFEST))
    assert [row["audio_filepath"] for row in rows] == [str(tmp_path / "0.wav")] * 2


def test_a_row_has_its_own_fields_its_prediction_and_any_errors(cli, model, data, tmp_path):
    path = data({"text": "a b c", "id": "x", "mood": [1]}, {}, {"text": ""})
    timed = printed(cli("transcribe", model, path, "--format", "jsonl"))
    first, *others = rows = printed(cli("transcribe", model, path, *MANIFEST))
    for row, own in zip(rows, timed, strict=True):
        assert row["pred_text"] == own["text"] != ""
        confidence = fmean(word["confidence"] for word in own["words"])
        assert row["confidence"] == pytest.approx(confidence, abs=1e-4)
    wer = jiwer.wer("a b c", first["pred_text"])
    expected = {"id": "x", "mood": [1], "text": "a b c", "words": 3, "wer": wer}
    assert first.items() >= (expected | {"errors": round(3 * wer)}).items()
    assert first["audio_filepath"] == str(tmp_path / "0.wav")
    assert all(x["text"] == x["pred_text"] and ERRORS.isdisjoint(x) for x in others)


def test_to_evaluate_an_empty_text_is_a_reference(cli, model, data, tmp_path):
    cli("evaluate", model, data({"text": "a"}, {"text": ""}), "-o", out := tmp_path / "out.jsonl")
    row = read_rows(out)[1]
    assert (row["text"], row["words"]) == ("", 0)
    assert row["errors"] == len(row["pred_text"].split()) > 0


def test_an_earlier_hypothesis_is_replaced(cli, model, data):
    stale = {"pred_text": "old", "confidence": 7, "wer": 7, "errors": 77, "words": 7, "fault": "x"}
    fresh = printed(cli("transcribe", model, data({"text": "a"}, {}), *MANIFEST))
    assert printed(cli("transcribe", model, data({"text": "a"} | stale, stale), *MANIFEST)) == fresh


@pytest.mark.parametrize(
    ("keys", "errors"),
    [
        ([], [0, 1]),
        (["scoring.normalize=[case,punctuation]"], [0, 1]),
        (["scoring.normalize=[]"], 0),
    ],
)
def test_the_errors_add_up_to_the_figure_that_evaluate_reports(
    cli, model, data, tmp_path, keys, errors
):
    said = [x["text"].upper() for x in printed(cli("transcribe", model, data({}, {}), *MANIFEST))]
    path, out = data({"text": f"{said[0]}!"}, {"text": f"{said[1]}, A."}), tmp_path / "out.jsonl"
    [result] = printed(cli("evaluate", model, path, "--json", "-o", out, *keys))
    rows, figures = read_rows(out), result["normalized"] if errors else result
    assert sum(x["errors"] for x in rows) / sum(x["words"] for x in rows) == figures["wer"]
    assert [x["errors"] for x in rows] == (errors or [x["words"] for x in rows])
    assert rows[0].get("normalizers") == figures.get("normalizers")
    assert printed(cli("transcribe", model, path, *MANIFEST, *keys)) == rows


@pytest.mark.parametrize("command", [["evaluate"], ["transcribe", *MANIFEST]], ids=lambda x: x[0])
def test_an_unreadable_row_keeps_its_line_and_is_left_out_of_training(
    cli, model, data, tmp_path, command
):
    path, out = data({"text": "a"}, {"text": "b"}), tmp_path / "out.jsonl"
    (tmp_path / "0.wav").write_bytes(b"no audio")
    assert cli(*command, model, path, "-o", out).returncode == 1
    assert ["pred_text" in row for row in read_rows(out)] == [False, True]
    assert "data.jsonl:1" in read_rows(out)[0]["_skipme"]
    assert [row.text for row in open_corpus(out)] == ["b"]
    noise(tmp_path / "0.wav", 1)
    mended = printed(cli("transcribe", model, out, *MANIFEST))
    assert mended == printed(cli("transcribe", model, path, *MANIFEST))


def test_split_channels_of_a_folder_become_rows_that_pass_the_check(cli, model, tmp_path):
    (folder := tmp_path / "calls").mkdir()
    soundfile.write(folder / "a.wav", np.random.default_rng(0).random((16000, 2)) - 0.5, 16000)
    out = tmp_path / "out.jsonl"
    keys = "data.channels=split", "decoding.head=ctc"
    cli("transcribe", model, folder, *keys, *MANIFEST, "-o", out)
    assert [row.channels for row in open_corpus(out)] == [(0,), (1,)]
    [report] = printed(cli("check", out, "--json", "filter.min_confidence=0"))
    assert report["utterances"] == 2


def test_keys_and_outputs_that_cannot_be_honoured_are_refused(cli, model, data, tmp_path):
    path, key, page = data({}), "scoring.normalize=[case]", tmp_path / "a.html"
    assert_refused(cli("transcribe", model, path, key), "without --format manifest")
    assert_refused(cli("transcribe", model, path, key, *MANIFEST), "no row has a text")
    assert_refused(cli("evaluate", model, path, "-o", path), "is an input")
    assert_refused(cli("evaluate", model, path, "-o", page, "--report", page), "the same file")
    assert_refused(cli("evaluate", model, path, "-o", tmp_path / "no/a.jsonl"), "cannot write")


def test_filters_drop_and_count_rows_which_are_no_fault(cli, data, tmp_path):
    good = {"text": "five.", "confidence": 0.9, "wer": 0.25, "cer": 0}
    doubtful = [
        {"confidence": 0, "text": "", "wer": 1},  # counted once, and not as an empty transcript
        {"confidence": "0.89", "duration": None},
        {"wer": 0.26},
        {"text": "four"},
        {"text": "eleven"},
    ]
    path, out = data(good, *(good | x for x in doubtful)), tmp_path / "good.jsonl"
    counts = {"min_confidence": 2, "max_wer": 1, "max_cer": 0}
    counts |= {"min_chars_per_second": 1, "max_chars_per_second": 1}
    bounds = dict(zip(counts, [0.9, 0.25, 0, 5, 5], strict=True))
    keys = [f"filter.{key}={bound}" for key, bound in bounds.items()]
    [report] = printed(cli("check", path, "--json", "--write-good", out, *keys))
    assert (report["utterances"], report["problems"]) == (1, [])
    assert report["dropped"] == {
        key: {"bound": bounds[key], "utterances": n, "hours": pytest.approx(n / 3600)}
        for key, n in counts.items()
    }
    [row] = read_rows(out)
    assert row.items() >= good.items()
    result = cli("check", path, "filter.min_confidence=1")
    assert result.returncode == 0
    assert "filter.min_confidence=1 drops: 6, 0.002 h" in result.stdout


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({}, "has none"), *(({"wer": x}, "a number") for x in ("low", True, [0], float("nan")))],
)
def test_a_filter_needs_its_field_in_every_row(cli, data, tmp_path, fields, cause):
    path = data({"text": "a", "wer": 0, "confidence": 1}, {"text": "b", "confidence": 0} | fields)
    keys, out = ["filter.min_confidence=0.5", "filter.max_wer=0.1"], tmp_path / "good.jsonl"
    assert_refused(cli("check", path, *keys, "--write-good", out), "data.jsonl:2", '"wer"', cause)
    assert not out.exists()


def test_bounds_that_cannot_be_meant_are_refused(cli, data):
    path, rates = data({"text": "a"}), "filter.{}_chars_per_second={}"
    assert_refused(cli("check", path, "filter.max_wer=20"), "from 0 to 1")
    assert_refused(cli("check", path, rates.format("min", 9), rates.format("max", 3)), "Swap")
