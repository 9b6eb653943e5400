"""What commands write: rows that join to the input, and no file that is read or is a run's."""

import json
import re
import shutil

import numpy as np
import pytest
import soundfile
import torch

from asrkit.checkpoint.build import build_model
from asrkit.checkpoint.model_file import ModelBundle, write_model_file
from asrkit.data.records import Utterance
from asrkit.inference.formats import render
from asrkit.inference.transcript import Transcript, Word
from asrkit.text.sentencepiece import SentencePieceTokenizer
from tests.data.formats import write_every_format
from tests.helpers import (
    MICRO,
    MICRO_TRANSDUCER,
    assert_refused,
    model_config,
    read_rows,
    snapshot,
    write_rows,
)

ESCAPES = "\x1b[2J\x9b0m\x07\x7f"
CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def write_model(path, characters):
    tokenizer = SentencePieceTokenizer.of_characters(characters)
    config = model_config(*MICRO, *MICRO_TRANSDUCER)
    model = build_model(config, len(tokenizer), trust_code=False)
    write_model_file(ModelBundle(model, tokenizer, config), path)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(
        tmp_path_factory.mktemp("model") / "m.safetensors", " abcdefghijklmnopqrstuvw"
    )


@pytest.fixture
def call(tmp_path):
    soundfile.write(tmp_path / "call.wav", np.random.default_rng(0).random((32000, 2)) - 0.5, 16000)
    return {"audio_filepath": "call.wav", "text": "a b"}


@pytest.mark.parametrize("command", ["transcribe", "align"])
def test_jsonl_has_a_line_for_each_row_that_says_which_part_it_is(
    cli, model, call, tmp_path, command
):
    (tmp_path / "bad.wav").write_text("not audio")
    rows = [call, call | {"offset": 0.5, "duration": 1}, call | {"channel_selector": 1}]
    rows.insert(1, call | {"audio_filepath": "bad.wav", "duration": 1})
    result = cli(command, model, write_rows(tmp_path / "m.jsonl", rows), "--format=jsonl")
    lines = [*map(json.loads, result.stdout.splitlines())]
    assert (result.returncode, lines[1]["words"]) == (1, [])
    assert "m.jsonl:2" in lines[1].pop("error")
    assert [{k: x for k, x in line.items() if k not in ("text", "words")} for line in lines] == [
        {"id": "call.wav"},
        {"id": "bad.wav"},
        {"id": "call.wav", "offset": 0.5, "duration": 1},
        {"id": "call.wav", "channel": 1},
    ]


def test_ctm_has_the_channel_and_never_merges_ids(cli, model, call, tmp_path):
    def sources(*ids):
        data = write_rows(tmp_path / "m.jsonl", [call | {"id": x, "text": "a"} for x in ids])
        result = cli("align", model, data, "--format=ctm", "data.channels=split")
        return [" ".join(line.split()[:2]) for line in result.stdout.splitlines()]

    assert sources("a b") == ["a_b 1", "a_b 2"]
    assert sources("a b", "a_b", "a%20b", ";;")[::2] == ["a%20b 1", "a_b 1", "a%2520b 1", "%3B; 1"]


@pytest.mark.parametrize("kind", ["txt", "jsonl", "ctm", "srt", "vtt"])
def test_no_format_holds_an_escape_code(kind):
    transcript = Transcript(ESCAPES, ESCAPES, [Word(ESCAPES, 0.0, 1.0, 1.0)])
    [text] = render([transcript], [Utterance(ESCAPES, "a.wav", "m.jsonl", 1)], kind)
    assert not CONTROL.search(text)
    assert json.loads(text)["text"] == ESCAPES if kind == "jsonl" else r"\x1b[2J" in text


def test_evaluate_and_align_print_no_escape_code(cli, model, call, tmp_path):
    row = call | {"id": ESCAPES, "speaker": ESCAPES, "text": f"a {ESCAPES}"}
    data, page = write_rows(tmp_path / f"{ESCAPES}.jsonl", [row]), tmp_path / "errors.html"
    for command, *more in (["align"], ["evaluate", "--json"], ["evaluate", "--report", page]):
        result = cli(command, model, data, *more)
        assert (result.returncode, CONTROL.search(result.stdout + result.stderr)) == (0, None)
    assert not CONTROL.search(page.read_text())


def test_no_file_of_a_corpus_is_replaced(cli, model, speech, tmp_path):
    (folder := tmp_path / "data").mkdir()
    formats, link = write_every_format(read_rows(speech)[:4], folder), tmp_path / "link.txt"
    before, tried = snapshot(folder), set()
    for name in ("kaldi", "shar", "tarred folder"):
        for file in (x for x in formats[name].rglob("*") if x.is_file() and x.suffix != ".yaml"):
            link.unlink(missing_ok=True)
            link.hardlink_to(file)
            assert_refused(cli("lm", model, formats[name], "-o", link), "is an input")
            tried.add(file.name)
    assert {"text", "wav.scp", "tarred_audio_manifest.json", "recording.000000.tar"} <= tried
    assert snapshot(folder) == before


def test_what_lies_behind_an_argument_is_not_replaced(cli, model, call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("lh", "hf"):
        (tmp_path / folder).mkdir()
    names = "lh/supervisions.jsonl", "lh/recordings.jsonl", "hf/config.json", "hf/tokenizer.json"
    for name in (*names, "p_0.jsonl", "p_1.jsonl", "words.html"):
        write_rows(tmp_path / name, [call])
    shutil.copy("call.wav", "audio.html")
    write_rows(tmp_path / "odd.jsonl", [call | {"audio_filepath": "audio.html"}])
    (tmp_path / "link.txt").symlink_to("p_1.jsonl")
    (tmp_path / "hard.txt").hardlink_to("call.wav")
    before = snapshot(tmp_path)
    for arguments in (
        ["transcribe", model, "lh", "-o", "lh/supervisions.jsonl"],
        ["align", model, "lh", "-o", "lh/recordings.jsonl"],
        ["align", model, "lh/recordings.jsonl", "-o", "lh/supervisions.jsonl"],
        ["transcribe", model, "p_{0..1}.jsonl", "-o", "p_0.jsonl"],
        ["lm", model, "p_{0..1}.jsonl", "-o", "link.txt"],
        ["transcribe", model, "p_0.jsonl", "-o", "hard.txt"],
        ["transcribe", "hf", "call.wav", "-o", "hf/tokenizer.json"],
        ["transcribe", model, "call.wav", "decoding.boost=words.html", "-o", "words.html"],
        ["evaluate", model, "p_0.jsonl", "scoring.substitutions=words.html", "--report=words.html"],
        ["evaluate", model, "odd.jsonl", "--report=audio.html"],
    ):
        assert_refused(cli(*arguments), "is an input")
    assert snapshot(tmp_path) == before


def test_a_runs_files_are_kept_and_an_output_beside_them_is_written_again(
    cli, train, model, call, tmp_path
):
    train()
    run, audio = tmp_path / "run", tmp_path / "call.wav"
    (tmp_path / "link.txt").symlink_to(run / "train.log")
    before = snapshot(run)
    for file in [x for x in before if x.name != ".lock"] + [tmp_path / "link.txt"]:
        assert_refused(cli("transcribe", model, audio, "-o", file), "a run's own")
    assert_refused(cli("average", model, "-o", next(run.glob("top/*"))), "a run's own")
    assert_refused(cli("export", model, run / "loggers.json", "--format=nemo"), "a run's own")
    assert snapshot(run) == before
    (kaldi := tmp_path / "kaldi").mkdir()
    (kaldi / "wav.scp").write_text(f"a {audio}\n")
    for _ in range(2):
        assert cli("average", run, "-o", run / "average.safetensors").returncode == 0
        for data, output in ((audio, run / "a.ctm"), (kaldi, kaldi / "hyp"), (tmp_path, "a.srt")):
            assert cli("transcribe", run, data, "-o", tmp_path / output).returncode == 0


def test_a_beam_too_wide_for_the_vocabulary_is_refused(cli, call, tmp_path):
    model = write_model(tmp_path / "m.safetensors", [chr(0x20000 + n) for n in range(70_000)])
    result = cli("transcribe", model, tmp_path / "call.wav", "decoding.beam=256")
    assert_refused(result, "decoding.beam=256", "70,001 tokens", "239 or less")


def test_a_wide_beam_searches_some_of_the_batch_at_a_time(cli, model, call, tmp_path, monkeypatch):
    rows = [call | {"offset": n / 10, "duration": 0.2 + n / 10} for n in range(5)]
    arguments = "transcribe", model, write_rows(tmp_path / "m.jsonl", rows), "--format=jsonl"
    arguments += "decoding.beam=4", "decoding.nbest=4", "decoding.head=ctc"

    def nbest():
        lines = map(json.loads, cli(*arguments).stdout.splitlines())
        return [[x["text"] for x in line["nbest"]] for line in lines]

    whole = nbest()
    monkeypatch.setattr("asrkit.inference.options.MAX_CANDIDATES", 200)  # two utterances
    assert (nbest(), len(whole)) == (whole, 5)


@pytest.mark.parametrize(
    ("command", "remedy"),
    [("transcribe", "decoding.window"), ("evaluate", "decoding.window"), ("align", "cut the")],
)
def test_lack_of_memory_names_what_to_lower(cli, model, call, tmp_path, command, remedy):
    def ask_for_too_much(*_):
        torch.empty(2**60, dtype=torch.uint8)

    with torch.nn.modules.module.register_module_forward_pre_hook(ask_for_too_much):
        result = cli(command, model, write_rows(tmp_path / "m.jsonl", [call]))
    assert_refused(result, "Out of memory", "data.batch_duration", remedy)
