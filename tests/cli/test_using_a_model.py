"""`demo`, and then `evaluate`, `transcribe` and `asrkit.load` on the model that it trained."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import soxr
import torch

import asrkit
from asrkit.data.public.demo import CORPUS, PARTS
from tests.data.formats import write_every_format
from tests.helpers import ROOT, assert_refused, read_rows, write_rows


@pytest.fixture(scope="module")
def model(demo, tmp_path_factory):
    """Copied alone, away from its run."""
    return shutil.copy(demo[0] / "run/best.safetensors", tmp_path_factory.mktemp("alone"))


@pytest.fixture(scope="module")
def clips(speech):
    return [row["audio_filepath"] for row in read_rows(speech)[:3]]


def test_the_demo_learns_voices_it_has_not_heard(demo):
    _, result = demo
    assert float(re.search(r"test.jsonl: WER ([\d.]+)%", result.stdout)[1]) < 10
    assert "warning" not in result.stderr.lower()
    voices = [{row["speaker"] for row in read_rows(CORPUS / f"{part}.jsonl")} for part in PARTS]
    assert len(set.union(*voices)) == sum(map(len, voices))
    assert sum(path.stat().st_size for path in CORPUS.iterdir()) <= 2_000_000


def test_evaluate_scores_against_the_manifests_own_text(cli, model, speech, tmp_path):
    rows = read_rows(speech)
    heard = cli("transcribe", model, speech).stdout.splitlines()
    exact = [{**row, "text": text} for row, text in zip(rows, heard, strict=True)]
    edited = [{**row, "text": row["text"] + " žluť"} for row in exact]  # beyond the tokenizer
    manifests = write_rows(tmp_path / "a.jsonl", exact), write_rows(tmp_path / "b.jsonl", edited)
    first, second = map(
        json.loads, cli("evaluate", model, *manifests, "--json").stdout.splitlines()
    )
    words = sum(len(text.split()) for text in heard)
    assert first.items() >= {"data": str(manifests[0]), "utterances": 30, "words": words}.items()
    assert (first["wer"], first["cer"], first["rtfx"] > 0) == (0, 0, True)
    assert [second[kind] for kind in ("substitutions", "deletions", "insertions")] == [0, 30, 0]
    assert second["wer"] == 30 / (words + 30)


def test_every_format_gives_the_same_counts(cli, model, speech, tmp_path):
    rows = [{**row, "text": row["text"].replace("the", "a")} for row in read_rows(speech)]
    formats = write_every_format(rows, tmp_path).values()
    lines = cli("evaluate", model, *formats, "--json", "data.allow_commands=true").stdout
    scores = [
        (line["words"], line["wer"], line["cer"]) for line in map(json.loads, lines.splitlines())
    ]
    assert scores == [scores[0]] * len(formats)
    assert 0 < scores[0][1] < 0.5


@pytest.mark.parametrize("head", ["transducer", "ctc"])
def test_batching_does_not_change_the_text(cli, model, speech, head):
    batched = cli("transcribe", model, speech, f"decoding.head={head}").stdout
    alone = cli(
        "transcribe", model, "data.batch_duration=0.1", speech, f"decoding.head={head}"
    ).stdout
    assert batched == alone
    assert len(batched.split()) > 90


def test_jsonl_has_ids_and_timed_words_in_input_order(cli, model, speech, tmp_path):
    result = cli(
        "transcribe", model, speech, "-o", tmp_path / "out.jsonl", "trainer.precision=bf16"
    )
    assert (result.returncode, result.stdout) == (0, "")
    for row, line in zip(read_rows(speech), read_rows(tmp_path / "out.jsonl"), strict=True):
        assert line["id"] == row["audio_filepath"]
        assert line["text"] == " ".join(word["word"] for word in line["words"])
        for word in line["words"]:
            assert 0 <= word["start"] < word["end"] <= row["duration"] + 1e-3
            assert 0 < word["confidence"] <= 1


def test_tiny_clips_are_empty_and_a_bad_file_spoils_only_itself(cli, model, clips, tmp_path):
    samples, rate = soundfile.read(clips[0])
    for number, length in enumerate((0, 16, 640)):
        soundfile.write(tmp_path / f"{number}.wav", samples[8000 : 8000 + length], rate)
    shutil.copy(clips[0], tmp_path / "3.wav")
    alone = cli("transcribe", model, clips[0]).stdout
    result = cli("transcribe", model, tmp_path)
    assert (result.returncode, result.stdout) == (0, "\n\n\n" + alone)

    (tmp_path / "0.wav").write_text("not audio")
    soundfile.write(tmp_path / "1.wav", np.zeros(301 * 8000), 8000)
    result = cli("transcribe", model, tmp_path)
    assert (result.returncode, result.stdout) == (1, "\n\n\n" + alone)
    assert "0.wav" in result.stderr
    assert_refused(cli("transcribe", model, tmp_path / "0.wav"), "0.wav")


def test_evaluate_names_what_it_could_not_score(cli, model, speech, tmp_path):
    (tmp_path / "broken.wav").write_text("not audio")
    broken = {"audio_filepath": "broken.wav", "duration": 1, "text": "on"}
    result = cli("evaluate", model, write_rows(tmp_path / "a.jsonl", [*read_rows(speech), broken]))
    assert result.returncode == 1
    assert "a.jsonl:31" in result.stderr
    assert "1 more could not be read" in result.stdout
    assert_refused(cli("evaluate", model, write_rows(tmp_path / "b.jsonl", [broken])), "no score")


@pytest.mark.parametrize(
    ("argument", "phrase"),
    [
        ("decoding.haed=ctc", "Did you mean decoding.head?"),
        ("+decoding.haed=ctc", "Did you mean decoding.head?"),
        ("decoding.head=rnnt", "transducer, attention, ctc"),
        ("absent.jsonl", "absent.jsonl"),
        ("-oout.srt", "one recording"),
        ("-obest.safetensors", "names audio or a model"),
        ("-okeep.WAV", "names audio or a model"),
        ("--format=doc", "invalid choice"),
        ("-o/absent/out.txt", "cannot write"),
    ],
)
def test_bad_arguments(cli, model, speech, argument, phrase):
    assert_refused(cli("transcribe", model, speech, argument), phrase)


def test_the_output_never_replaces_an_input(cli, model, speech):
    assert_refused(cli("transcribe", model, speech, "-o", speech), "one of the inputs")


def test_a_tilde_that_no_shell_expanded_is_the_home(cli, model, clips, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(model, tmp_path / "m.safetensors")
    assert cli("transcribe", "~/m.safetensors", clips[0], "--output=~/a.txt").returncode == 0
    assert cli("lm", "~/m.safetensors", "~/a.txt", "-o~/a.arpa").returncode == 0
    assert "ngram 1=" in (tmp_path / "a.arpa").read_text()
    assert_refused(cli("lm", model, "~/a.txt", "-o", tmp_path / "a.txt"), "one of the inputs")
    assert_refused(cli("average", "~/m.safetensors", "-o~/m.safetensors"), "this is an input")


def test_the_output_goes_through_a_link_or_a_pipe(cli, model, clips, tmp_path):
    (tmp_path / "link.txt").symlink_to("real.txt")
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    for name in ("link.txt", "pipe"):
        assert cli("transcribe", model, clips[0], "-o", tmp_path / name).returncode == 0
    assert os.read(reader, 1000) == (tmp_path / "real.txt").read_bytes() != b""
    os.close(reader)


def test_python_takes_paths_and_arrays_in_any_mix(model, clips):
    recognizer = asrkit.load(model, device="cpu")
    expected = [result.text for result in recognizer.transcribe(clips)]
    assert len(set(expected)) == 3
    first, _, third = (soxr.resample(soundfile.read(clip)[0], 16000, 44100) for clip in clips)
    mixed = [np.stack([first, first], axis=1), clips[1], torch.from_numpy(third), np.zeros(0)]
    assert [r.text for r in recognizer.transcribe(mixed, sample_rate=44100)] == [*expected, ""]
    assert recognizer.transcribe([]) == []
    with pytest.raises(asrkit.UserError, match="sample_rate="):
        recognizer.transcribe([first])
    with pytest.raises(asrkit.UserError, match="samples alone"):
        recognizer.transcribe([(first, 44100)], sample_rate=44100)
    assert recognizer.transcribe(torch.from_numpy(first).bfloat16(), sample_rate=44100)[0].text


def test_the_example_script_runs_without_lightning_or_lhotse(model, clips):
    script = [sys.executable, "-X", "importtime", ROOT / "examples/word_times.py", model, clips[0]]
    result = subprocess.run(script, capture_output=True, text=True, check=True)
    assert result.stdout.startswith(f"{clips[0]}: {asrkit.load(model).transcribe(clips)[0].text}\n")
    assert "sentencepiece" in result.stderr
    assert not re.search("pytorch_lightning| lhotse$|numba", result.stderr, re.MULTILINE)
