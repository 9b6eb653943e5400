"""`asrkit segment` with the demo's model, on recordings that are joined from its speech."""

import json
import shutil
import signal
from itertools import accumulate

import numpy as np
import pytest
import soundfile

from tests.helpers import assert_refused, read_rows, write_rows
from tests.processes import Launched

GAP = 2.0  # seconds, so that each utterance becomes a segment


@pytest.fixture(scope="module")
def model(demo):
    return demo[0] / "run/best.safetensors"


@pytest.fixture(scope="module")
def talk(demo, tmp_path_factory):
    """The recording, and each sentence with its start and end."""
    data, path = demo[0] / "demo-data", tmp_path_factory.mktemp("talk") / "talk.wav"
    rows = read_rows(data / "train.jsonl")[:16]
    clips, rates = zip(*(soundfile.read(data / row["audio_filepath"]) for row in rows), strict=True)
    padded = [np.pad(clip, (0, round(GAP * rates[0]))) for clip in clips]
    soundfile.write(path, np.concatenate(padded), rates[0])
    edges = [0, *accumulate(len(clip) / rates[0] for clip in padded)]
    texts = [f"{row['text'].capitalize()}!" for row in rows]
    return path, [(text, edges[n], edges[n + 1] - GAP) for n, text in enumerate(texts)]


def as_srt(sentences):
    cue = "{}\n00:59:00,000 --> 00:59:01,000\nANN: <i>{}</i> [music]\n\n"
    return "".join(cue.format(n + 1, text) for n, (text, *_) in enumerate(sentences))


def assert_cut_right(rows, sentences, offset=0.0):
    """The model may get a few of them wrong."""
    assert len(rows) >= 0.75 * len(sentences)
    for row in rows:
        first = row["offset"] - offset
        last = first + row["duration"]
        [(text, start, end)] = [x for x in sentences if x[1] < last and x[2] > first]
        assert row["text"] == text
        assert (first, last) == pytest.approx((start, end), abs=0.8)


@pytest.fixture
def folder(talk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "talks").mkdir()
    shutil.copy(talk[0], folder / "good.wav")
    (folder / "good.srt").write_text(as_srt(talk[1]))
    return folder


def test_bad_transcripts_are_named_and_the_rest_is_written(cli, model, talk, folder, tmp_path):
    bad = {
        "other.txt": "It was the best of times, it was the worst of times. " * 9,
        "empty.txt": "\n",
        "broken.srt": as_srt(talk[1]).replace("-->", "to"),
    }
    for name, text in (bad | {"unwritten.en.vtt": "WEBVTT"}).items():
        (folder / name).write_text(text)
        shutil.copy(talk[0], folder / f"{name.partition('.')[0]}.wav")
    result = cli("segment", model, "talks", "-o", "rows.jsonl", "--json")
    errors = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert (result.returncode, len(errors)) == (1, 3), result.stderr
    assert all(name in error for name, error in zip(sorted(bad), errors, strict=True))
    assert "Pseudo-labels for talks/unwritten.wav:" in result.stderr
    rows, summary = read_rows(tmp_path / "rows.jsonl"), json.loads(result.stdout)
    good, unwritten = (
        [row for row in rows if row["audio_filepath"] == str(folder / name)]
        for name in ("good.wav", "unwritten.wav")
    )
    assert rows == good + unwritten
    assert_cut_right(good, talk[1])
    assert [row["text"] for row in unwritten] == [row["pred_text"] for row in unwritten]
    assert len(unwritten) == len(talk[1])
    assert all(0 < row["confidence"] <= 1 for row in rows)
    hours = soundfile.info(talk[0]).duration / 3600
    assert (summary["failed"], summary["pseudo_labelled"]) == (3, 1)
    assert summary["hours_kept"] == pytest.approx(sum(row["duration"] for row in rows) / 3600)
    assert summary["hours_dropped"]["failed"] == pytest.approx(3 * hours)
    dropped = sum(summary["hours_dropped"].values())
    assert summary["hours_kept"] + dropped == pytest.approx(5 * hours, rel=1e-3)


def test_a_rows_text_is_its_transcript_and_train_reads_the_moved_rows(
    cli, train, model, talk, folder, tmp_path
):
    sentences = talk[1][4:]
    text = " ".join(text for text, *_ in sentences).upper()
    row = {"id": "x", "audio_filepath": "good.wav", "offset": sentences[0][1], "text": text}
    row |= {"speaker": "ann", "lang": "en", "wer": 0.5, "cer": 0.2}
    write_rows(folder / "whole.jsonl", [row])
    result = cli("segment", model, "talks/whole.jsonl", "-o", "rows.jsonl")
    assert result.returncode == 0, result.stderr
    rows = read_rows(tmp_path / "rows.jsonl")
    assert f"in {len(rows)} segments" in result.stdout
    assert_cut_right(rows, [(text.upper(), *times) for text, *times in sentences])
    assert {(row["speaker"], row["lang"], "wer" in row) for row in rows} == {("ann", "en", False)}
    assert not any("cer" in row for row in rows)
    assert len({row["id"] for row in rows}) == len(rows)
    moved = shutil.move("rows.jsonl", folder)
    assert json.loads(cli("check", moved, "--json").stdout)["utterances"] == len(rows)
    assert train(f"data.train={moved}", "heads=ctc", "tokenizer.kind=char").returncode == 0


def test_split_channels_each_keep_their_part_of_one_transcript(cli, model, talk, folder, tmp_path):
    samples, rate = soundfile.read(talk[0])
    is_first = np.arange(len(samples)) < talk[1][8][1] * rate
    soundfile.write(
        folder / "good.wav", np.stack([samples * is_first, samples * ~is_first], 1), rate
    )
    assert cli("segment", model, "talks", "-o", "rows.jsonl", "data.channels=split").returncode == 0
    rows = read_rows(tmp_path / "rows.jsonl")
    for channel, sentences in enumerate([talk[1][:8], talk[1][8:]]):
        assert_cut_right([x for x in rows if x["channel_selector"] == [channel]], sentences)


@pytest.mark.slow
def test_a_killed_job_resumes_and_two_ranks_write_the_same(
    cli, on_ranks, model, talk, folder, tmp_path
):
    gate, out = tmp_path / "gate", tmp_path / "rows.jsonl"
    command = f"while [ -e {gate} ]; do sleep 0.02; done; cat {talk[0]}"
    gated = {"audio_filepath": command, "offset": 0, "duration": 1, "asrkit": {"command": True}}
    data = write_rows(tmp_path / "data.jsonl", [{"audio_filepath": "talks/good.wav"}, gated])
    arguments = ["segment", model, data, "data.allow_commands=true", "data.batch_duration=1", "-o"]
    gate.touch()
    journal = tmp_path / "rows.jsonl.partial"
    with Launched([*arguments, out], tmp_path / "log", 1) as job:
        job.wait_until(lambda: journal.exists() and journal.read_bytes().count(b"\n") > 3)
        job.signal(signal.SIGKILL)
        job.codes()
    gate.unlink()
    assert not out.exists()
    assert "are decoded already" in cli(*arguments, out).stderr
    assert not journal.exists()
    assert on_ranks(2, *arguments, tmp_path / "whole.jsonl").returncode == 0
    assert read_rows(out) == read_rows(tmp_path / "whole.jsonl")
    assert_cut_right([x for x in read_rows(out) if "asrkit" not in x], talk[1])


def test_nothing_is_replaced_when_nothing_is_kept(cli, model, folder, tmp_path):
    (out := tmp_path / "rows.jsonl").write_text("earlier")
    result = cli("segment", model, "gone.wav", "lost.wav", "-o", out)
    assert result.returncode == 2
    assert all(x in result.stderr for x in ("gone.wav", "lost.wav", "No segment was kept"))
    (folder / "good.srt").write_text("")
    assert_refused(cli("segment", model, "talks", "-o", out), "good.srt", "no words")
    assert out.read_text() == "earlier"
    assert cli("segment", model, "talks", "-o", out, "segment.transcripts=false").returncode == 0
    assert all(row["text"] == row["pred_text"] for row in read_rows(out))


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["-o", "talks/good.srt"], "names a transcript"),
        (["-o", "x.jsonl", "segment.min_duration=30"], "no room below max_duration"),
        (["-o", "x.jsonl", "segment.tolerance=2"], "segment.tolerance"),
        (["-o", "x.jsonl", "decoding.nbest=2"], "has no effect"),
    ],
)
def test_bad_arguments_are_refused(cli, folder, arguments, phrase):
    assert_refused(cli("segment", "model.safetensors", "talks", *arguments), phrase)
