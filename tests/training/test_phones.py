"""A model of phones, from training to each command that takes it."""

import json
from itertools import chain
from pathlib import Path

import kaldi_native_io
import numpy as np
import pytest
import torch

import asrkit
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import write_model_file
from asrkit.data.dataset import SpeechDataset, batch_loader
from asrkit.data.index import open_corpus
from asrkit.errors import UserError
from asrkit.training.validation.scorer import Scorer
from tests.helpers import MICRO, assert_refused, metrics, read_rows, write_rows

KEYS = [*(x for x in MICRO if "tokenizer" not in x), "model.encoder.subsampling=4", "heads=ctc"]


def write_lexicon(path, words):
    """In upper case, with a word's first letters as its phones."""
    lines = [f"{x} {' '.join(x[:size])}\n" for x in map(str.upper, words) for size in (3, 2)]
    path.write_text("".join(["!SIL SIL\n", *lines]))
    return path


@pytest.fixture(scope="module")
def words(speech):
    return sorted({word for row in read_rows(speech) for word in row["text"].split()} - {"door"})


@pytest.fixture(scope="module")
def places(speech, tmp_path_factory):
    val = tmp_path_factory.mktemp("val") / "val.jsonl"
    rows = [{**x, "text": x["text"].capitalize() + "."} for x in read_rows(speech)[:4]]
    return [f"data.train={speech}", f"data.val={write_rows(val, rows)}"]


@pytest.fixture(scope="module")
def val(places):
    return places[1].partition("=")[2]


@pytest.fixture(scope="module")
def run(tmp_path_factory, places, words):
    folder = tmp_path_factory.mktemp("phones")
    lexicon = write_lexicon(folder / "lexique (1).txt", [*words, "zq", "zz"])
    keys = [f"tokenizer.lexicon={lexicon}", f"run_dir={folder / 'run'}", "trainer.max_steps=2"]
    asrkit.train([*KEYS, *places, *keys])
    lexicon.unlink()  # the model has it whole
    return folder / "run"


@pytest.fixture(scope="module")
def talkative(run):
    """Its outputs vary from frame to frame, and are seldom blank."""
    bundle = load_bundle(run)
    output = bundle.model.ctc.output
    output.weight.data = torch.randn(
        output.weight.shape, generator=torch.Generator().manual_seed(0)
    )
    output.bias.data[-1] = -10
    write_model_file(bundle, path := run.with_name("talkative.safetensors"))
    return path


def test_start_up_names_the_unknown_words(run):
    log = (run / "train.log").read_text()
    assert "optional silence: SIL" in log
    assert "learnt as <unk>, pronounced SPN: 'door'" in log
    assert "will not learn them" in log
    assert "have each: 'Z' (2), 'Q' (1)." in log


def test_validation_and_evaluate_give_the_same_rates(cli, run, talkative, val):
    logged = metrics(run)[-1]
    scores = json.loads(cli("evaluate", run / "last.safetensors", val, "--json").stdout)
    assert scores["per"] == pytest.approx(float(logged["val/per"]))
    assert scores["wer"] == pytest.approx(float(logged["val/val/ctc_wer_raw"]))
    assert f"PER {scores['per']:.2%}" in (run / "train.log").read_text()
    printed = cli("evaluate", run / "last.safetensors", val, "--report", run / "report.html").stdout
    assert f"PER {scores['per']:.2%}" in printed
    assert f"PER {scores['per']:.2%}" in (run / "report.html").read_text()
    scorer = Scorer(load_bundle(talkative), ["ctc"])
    for batch in batch_loader(
        SpeechDataset([open_corpus(val)], sample_rate=16000), [[0, 1, 2, 3]], num_workers=0
    ):
        scorer.add(batch)
    scores = json.loads(cli("evaluate", talkative, val, "--json", "decoding.agc=false").stdout)
    assert scores["per"] == scorer.phone_errors.rate != 1
    assert scores["cer"] == scorer.raw["ctc"].main.characters.rate


@pytest.mark.parametrize("keys", [{}, {"beam": 4, "nbest": 3}, {"window": 1}])
def test_transcripts_have_timed_words_of_the_lexicon(talkative, val, words, keys):
    recognizer = asrkit.load(talkative, **keys)
    assert recognizer.method.beam == keys.get("beam", 16)
    for result in recognizer.transcribe([val]):
        assert result.text.split() == [x.word for x in result.words] != []
        assert set(result.text.split()) <= {*words, "zq", "zz", "<unk>"}
        assert {x.word for x in result.phones} <= {*recognizer.bundle.tokenizer.pieces} - {"SIL"}
        for timed in (result.words, result.phones):
            times = [time for x in timed for time in (x.start, x.end)]
            assert times == sorted(times) != []
        assert (1 < len({x.text for x in result.nbest}) <= 3) == ("nbest" in keys)


def test_align_and_segment_give_words(cli, talkative, val, words, tmp_path):
    rows = read_rows(Path(val))
    aligned = map(json.loads, cli("align", talkative, val).stdout.splitlines())
    for row, found in zip(rows, aligned, strict=True):
        assert [x["word"] for x in found["words"]] == row["text"].split()
        assert all(x["start"] < x["end"] for x in found["words"])
    audio, output = rows[0]["audio_filepath"], tmp_path / "segments.jsonl"
    assert cli("segment", talkative, audio, "-o", output).returncode == 0
    written = {word for row in read_rows(output) for word in row["text"].split()}
    assert set() < written <= {*words, "zq", "zz", "<unk>"}


def test_lm_writes_a_model_of_words_which_decoding_takes(cli, talkative, val, tmp_path):
    lm = tmp_path / "words.arpa"
    (text := tmp_path / "text.txt").write_text("Kitchen kitchen kitchen\n" * 20)
    assert cli("lm", talkative, text, "-o", lm).returncode == 0
    found = cli(
        "transcribe",
        talkative,
        val,
        f"decoding.lm={lm}",
        "decoding.lm_weight=1000",
        "decoding.beam=128",
    ).stdout
    assert set(found.split()) == {"kitchen"}


def test_check_lists_unknown_words_which_are_no_problem(cli, run, val):
    result = cli("check", val, "--model", run, "--json", "data.num_workers=0")
    assert (result.returncode, json.loads(result.stdout)["unknown_words"]) == (0, {"door": 1})


def test_what_phones_cannot_do_is_refused(cli, run, val, tmp_path):
    assert_refused(cli("transcribe", run, val, "decoding.stream=true"), "phones cannot stream")
    assert_refused(cli("transcribe", run, val, f"decoding.boost={val}"), "model of phones")
    with pytest.raises(UserError, match="phones cannot stream"):
        asrkit.load(run).stream().feed(np.zeros(16000, np.float32))
    for kind in ("onnx", "transformers", "nemo"):
        result = cli("export", run, tmp_path / f"out.{kind}", "--format", kind)
        assert_refused(result, "its tokenizer is lexicon")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["heads=hybrid"], "Add heads=ctc"),
        (["tokenizer.size=30"], "no effect beside tokenizer.lexicon"),
        (["tokenizer.path=x.model"], "no effect beside tokenizer.lexicon"),
        (["tokenizer.lexicon=null", "tokenizer.silence=sp"], "without tokenizer.lexicon"),
        (["tokenizer.lexicon=absent.txt"], "absent.txt: cannot read it"),
        ([], "words in data.train"),
    ],
)
def test_bad_configs_are_refused(cli, places, tmp_path, keys, message):
    lexicon = f"tokenizer.lexicon={write_lexicon(tmp_path / 'lexicon.txt', ['the'])}"
    assert_refused(cli("train", *KEYS, *places, f"run_dir={tmp_path}/run", lexicon, *keys), message)


def test_a_run_resumes_unless_its_lexicon_has_changed(cli, places, words, tmp_path):
    lexicon = write_lexicon(tmp_path / "lexicon.txt", words)
    command = ["train", *KEYS, *places, f"run_dir={tmp_path}/run", f"tokenizer.lexicon={lexicon}"]
    assert cli(*command, "trainer.max_steps=1").returncode == 0
    write_lexicon(lexicon, [*words, "door"])
    assert_refused(cli(*command, "trainer.max_steps=2"), lexicon, "has changed")
    write_lexicon(lexicon, words)
    assert cli(*command, "trainer.max_steps=1").returncode == 0
    lexicon.unlink()
    assert "Resuming from step 1" in cli(*command, "trainer.max_steps=2").stderr


def test_finetune_keeps_the_lexicon_or_takes_another(cli, run, places, words, tmp_path):
    def finetune(name, *keys):
        fixed = "trainer.max_steps=0", "data.num_workers=0", "trainer.accelerator=cpu"
        return cli("finetune", old, *places, f"run_dir={tmp_path / name}", *fixed, *keys)

    old, new = run / "last.safetensors", tmp_path / "new/last.safetensors"
    lexicon = (
        f"tokenizer.lexicon={write_lexicon(tmp_path / 'more.txt', [*words, 'door', 'zq', 'xj'])}"
    )
    assert_refused(finetune("a", "vocabulary=extend"), "vocabulary=replace")
    assert_refused(finetune("a", "finetune.add_head=transducer"), "only head is CTC")
    assert_refused(finetune("a", lexicon), "without vocabulary=replace")
    assert finetune("kept").returncode == 0
    assert finetune("new", "vocabulary=replace", lexicon).returncode == 0
    before, after = load_bundle(old), load_bundle(new)
    assert "door" in after.tokenizer.entries.keys() - before.tokenizer.entries.keys()
    rows = [*map(after.tokenizer.pieces.index, before.tokenizer.pieces), -1]
    assert torch.equal(after.model.ctc.output.weight[rows], before.model.ctc.output.weight)
    mean = tmp_path / "mean.safetensors"
    assert finetune("pieces", "vocabulary=replace", "tokenizer.size=40").returncode == 0
    assert load_bundle(tmp_path / "pieces/last.safetensors").tokenizer.kind == "sentencepiece"
    assert_refused(cli("average", old, new, "-o", mean), "cannot be averaged")
    assert cli("average", old, tmp_path / "kept/last.safetensors", "-o", mean).returncode == 0
    assert load_bundle(mean).tokenizer.entries == before.tokenizer.entries


def write_untrimmed(folder, lexicon, count, added_share):
    """Two recordings' features, which show each phone, cut by shuffled segments.

    The text has a word that was never said after `added_share` of those that were.
    """
    folder.mkdir()
    draws, phones = np.random.default_rng(count), sorted(set("".join(lexicon)))
    frames, segments, texts = {"a": [], "b": []}, [], []
    for number in range(count):
        own = frames[recording := "ab"[number % 2]]
        start, spoken = len(own), draws.choice(lexicon, 3)
        own += [x for phone in "".join(spoken) for x in [phones.index(phone)] * 4 + [-1] * 2]
        segments.append(f"u{number} {recording} {start / 50} {len(own) / 50}\n")
        own += [0] * 10  # speech of no segment
        added = [draws.choice(lexicon) * (draws.random() < added_share) for _ in spoken]
        texts.append(f"u{number} {' '.join(chain(*zip(spoken, added, strict=True)))}\n")
    with kaldi_native_io.FloatMatrixWriter(f"ark,scp:{folder}/ark,{folder}/feats.scp") as ark:
        for recording, own in frames.items():
            ark.write(recording, np.eye(len(phones) + 1, dtype=np.float32)[own])
    (folder / "segments").write_text("".join(draws.permutation(segments)))
    (folder / "text").write_text("".join(texts))
    (folder / "frame_shift").write_text("0.02\n")
    return folder


def test_otc_learns_phones_from_stored_features_and_untrimmed_segments(cli, tmp_path):
    words = ["cat", "tack", "act", "kit"]
    train = write_untrimmed(tmp_path / "train", words, 40, added_share=0.3)
    dev = write_untrimmed(tmp_path / "dev", words, 6, added_share=0)
    lines = [f"{word} {' '.join(word)}\n" for word in words]
    (lexicon := tmp_path / "lexicon.txt").write_text("".join([*lines, "cat k a t\n!SIL SIL\n"]))
    run = asrkit.train(
        [
            *(x for x in MICRO if not any(y in x for y in ("tokenizer", "mels", "augment"))),
            *("heads=ctc", "features=precomputed", f"tokenizer.lexicon={lexicon}"),
            *("loss.otc=true", "loss.bypass_weight=-6", "model.encoder.subsampling=2"),
            *(f"data.train={train}", f"data.val={dev}", f"run_dir={tmp_path / 'run'}"),
            *("model.augment=null", "optim.lr=0.02", "schedule.warmup=5", "trainer.max_steps=60"),
            "trainer.val_check_interval=60",
        ]
    )
    scores = json.loads(cli("evaluate", run.best_model, dev, "--json").stdout)
    assert (scores["words"], scores["wer"]) == (18, 0)
    assert scores["per"] < 0.05
    assert 0.1 < run.metrics["train/bypassed_share"] < 0.4  # 0.3 of 1.3 words were added
