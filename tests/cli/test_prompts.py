"""Prompts, word times, faults and long audio, with the Canary checkpoints that NeMo wrote."""

import json
import logging
from dataclasses import replace

import jiwer
import numpy as np
import pytest
import soundfile
import soxr
import torch

import asrkit
from asrkit.checkpoint.build import build_model
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import ModelBundle, write_model_file
from asrkit.data.records import Utterance
from asrkit.heads import heads_of
from asrkit.inference.formats import complaints, render
from asrkit.inference.options import Decoding, read_phrases
from asrkit.inference.recognizer import Recognizer
from asrkit.inference.transcript import Transcript, Word
from asrkit.text.sentencepiece import SentencePieceTokenizer
from asrkit.types import Padded
from tests.helpers import MICRO, assert_refused, model_config, read_rows, write_rows

RATE = 16000
ENGLISH, PLAIN, GERMAN = "Zero three nine one.", "zero three nine one", "Null drei neun eins."
TRANSLATES = {"source_lang": "en", "target_lang": "de"}


@pytest.fixture(scope="module")
def bundle(test_data):
    return load_bundle(test_data / "nemo/canary2_aggregate.nemo", trust_code=False)


@pytest.fixture(scope="module")
def canary(bundle, tmp_path_factory):
    write_model_file(bundle, path := tmp_path_factory.mktemp("canary") / "model.safetensors")
    return path


@pytest.fixture(scope="module")
def hybrid(bundle, canary):
    """The same model with an untrained CTC head, which can align though it cannot recognise."""
    torch.manual_seed(0)
    config = bundle.config | {"ctc": model_config("heads=ctc")["ctc"]}
    model = build_model(config, len(bundle.tokenizer), trust_code=False)
    model.load_state_dict(bundle.model.state_dict(), strict=False)
    path = canary.with_name("hybrid.safetensors")
    write_model_file(replace(bundle, model=model, config=config), path)
    return path


@pytest.fixture(scope="module")
def dev(test_data):
    """Each utterance's samples, with the noise floor of NeMo's stored results."""
    folder = test_data / "digits/dev"
    spans = {x[0]: x[2:] for x in map(str.split, (folder / "segments").read_text().splitlines())}

    def samples(name):
        start, stop = (round(float(x) * 8000) for x in spans[name])
        file = folder / f"{name.partition('-')[0]}.flac"
        audio = soxr.resample(soundfile.read(file, start=start, stop=stop)[0], 8000, RATE)
        return (audio + 1e-4 * np.random.RandomState(0).standard_normal(len(audio))).astype("f")

    return samples


@pytest.fixture
def clip(dev, tmp_path):
    soundfile.write(path := tmp_path / "clip.wav", dev("george-dev-000"), RATE, "FLOAT")
    return path


@pytest.fixture
def manifest(clip):
    def write(*fields):
        rows = [{"audio_filepath": str(clip), "id": f"u{n}"} | x for n, x in enumerate(fields)]
        return write_rows(clip.with_name("rows.jsonl"), [{"text": PLAIN} | x for x in rows])

    return write


def texts(results):
    return [result.text for result in results]


def test_a_row_beats_a_call_which_beats_load(canary, clip, dev, manifest):
    recognizer, audio = asrkit.load(canary, target_lang="de"), dev("george-dev-000")
    inputs = [audio, clip, manifest({}, {"target_lang": "en", "pnc": "no"}, {"target_lang": "de"})]
    found = recognizer.transcribe(inputs, sample_rate=RATE, target_lang="en", pnc=True)
    assert texts(found) == [ENGLISH, ENGLISH, ENGLISH, PLAIN, GERMAN]
    found = recognizer.transcribe(inputs, sample_rate=RATE)
    assert texts(found) == [GERMAN, GERMAN, GERMAN, PLAIN, GERMAN]
    assert all(x.start is x.end is None and x.confidence > 0.5 for x in found[0].words)
    with pytest.raises(asrkit.UserError, match="Did you mean target_lang"):
        recognizer.transcribe(clip, target_language="de")


def test_each_kind_of_data_brings_its_prompt(cli, canary, clip, manifest, tmp_path):
    recording = {"id": "r", "sampling_rate": RATE, "num_samples": 42928, "duration": 2.683}
    recording["sources"] = [{"type": "file", "channels": [0], "source": str(clip)}]
    span = {"start": 0, "duration": 2.683, "channel": 0}
    said = {"id": "s", "recording_id": "r", "text": "x", **span}
    cut = {"id": "c", "type": "MonoCut", "recording": recording, **span}
    on_cut = cut | {"supervisions": [said], "custom": TRANSLATES}
    on_supervision = cut | {"supervisions": [said | {"custom": TRANSLATES}]}
    (table := tmp_path / "table.csv").write_text(f"audio,text,target_lang\n{clip},x,de\n")
    entry = {"type": "nemo", "manifest_filepath": str(manifest({})), "tags": TRANSLATES}
    (config := tmp_path / "input_cfg.yaml").write_text(json.dumps([entry]))
    cuts = [
        write_rows(tmp_path / f"{n}.jsonl", [x]) for n, x in enumerate([on_cut, on_supervision])
    ]
    result = cli("transcribe", canary, *cuts, table, config, clip, "decoding.pnc=yes")
    assert result.stdout.splitlines() == [*[GERMAN] * 4, ENGLISH], result.stderr


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"target_lang": "xx"}, {}, r"rows.jsonl:2: the model has no target_lang 'xx'"),
        ({"pnc": "maybe"}, {}, r"rows.jsonl:2: pnc is 'maybe'"),
        ({"pnc": "no"}, {"pnc": "maybe"}, r"decoding.pnc=maybe: pnc is 'maybe'"),
        (TRANSLATES, {"head": "ctc"}, r"rows.jsonl:2: .* only transcribes.* leave out the rows"),
        ({}, {"head": "ctc", "target_lang": "de"}, r"set decoding.target_lang=en"),
        ({}, {"head": "ctc", "pnc": False}, r"decoding.pnc has no effect on the CTC head"),
        ({}, {"rescore": True}, r"Add decoding.beam=8"),
        ({}, {"rescore": True, "beam": 2, "head": "attention"}, r"Set decoding.head=ctc"),
        ({}, {"stream": True}, r"cannot stream"),
    ],
)
def test_a_bad_prompt_or_key_is_refused(hybrid, manifest, row, keys, message):
    with pytest.raises(asrkit.UserError, match=message):
        asrkit.load(hybrid, **keys).transcribe(manifest({}, row))


def test_a_key_that_every_row_overrules_is_told_of(canary, manifest, caplog):
    asrkit.load(canary, target_lang="en", pnc=True).transcribe(manifest(TRANSLATES))
    [message] = caplog.messages
    assert "decoding.target_lang has no effect" in message


def test_a_model_without_prompts_refuses_keys_and_warns_of_rows(test_data, manifest, caplog):
    recognizer = asrkit.load(test_data / "nemo/conformer_ctc.nemo")
    with pytest.raises(asrkit.UserError, match="this model takes none"):
        recognizer.transcribe([], target_lang="de")
    with caplog.at_level(logging.WARNING):
        caplog.clear()
        found = recognizer.transcribe(manifest({}, TRANSLATES, TRANSLATES))
    assert len(set(texts(found))) == 1
    [message] = caplog.messages
    assert "rows.jsonl:2: the row asks for a translation" in message


def test_a_manifest_has_each_rows_languages_and_marks_a_faulty_pseudo_label(
    cli, canary, dev, manifest, tmp_path
):
    soundfile.write(looping := tmp_path / "loop.wav", dev("lucas-dev-009"), RATE, "FLOAT")
    data = manifest({"text": GERMAN}, {"target_lang": "en", "text": ENGLISH}, {"text": ""})
    keys = "decoding.target_lang=de", "decoding.pnc=yes"
    result = cli("transcribe", canary, data, "--format", "manifest", *keys)
    assert [
        (x["source_lang"], x["target_lang"], x["text"], x.get("wer"), x.get("pnc"))
        for x in map(json.loads, result.stdout.splitlines())
    ] == [
        ("en", "de", GERMAN, 0, None),
        ("en", "en", ENGLISH, 0, None),
        ("en", "de", GERMAN, None, "yes"),
    ]
    data = manifest({"audio_filepath": str(looping)})
    result = cli("transcribe", canary, data, looping, "--format", "manifest")
    rows = [*map(json.loads, result.stdout.splitlines())]
    assert all("length limit" in x["fault"] for x in rows)
    assert (result.returncode, ["_skipme" in x for x in rows]) == (1, [False, True])


def test_a_faulty_text_is_written_and_reported(cli, canary, dev, clip, tmp_path, caplog):
    audio = dev("lucas-dev-009")
    [found] = asrkit.load(canary).transcribe(audio, sample_rate=RATE)
    assert "length limit" in found.fault
    assert "input 0: its text is faulty" in caplog.text
    soundfile.write(looping := tmp_path / "loop.wav", audio, RATE, "FLOAT")
    result = cli("transcribe", canary, looping, clip, "-o", output := tmp_path / "out.jsonl")
    bad, good = read_rows(output)
    assert (result.returncode, bad["text"], bad["fault"]) == (1, found.text, found.fault)
    assert f"{looping}: its text is faulty" in result.stderr
    assert (good["text"], good["words"][0]["start"], "fault" in good) == (ENGLISH, None, False)
    joined = Transcript.join("long", [(0.0, replace(found, fault=None)), (7.0, found)])
    assert joined.fault == f"{found.fault} in the chunk at 7.0 s"


def test_what_needs_times_is_refused_without_them(cli, canary, hybrid, manifest, tmp_path):
    rows, output = manifest({}, TRANSLATES), tmp_path / "out.srt"
    assert_refused(cli("transcribe", canary, rows, "-o", output), "srt format", "add_head=ctc")
    assert_refused(cli("transcribe", hybrid, rows, "--format", "ctm"), "rows.jsonl:2", "ctm format")
    assert_refused(cli("align", canary, rows), "add_head=ctc")
    assert_refused(cli("align", hybrid, rows), "rows.jsonl:2", "translation")
    assert not output.exists()


def test_the_ctc_head_times_transcripts_as_align_does(cli, hybrid, manifest):
    rows = manifest({"text": ENGLISH}, TRANSLATES)
    english, german = asrkit.load(hybrid).transcribe(rows)
    assert {word.start for word in german.words} == {None}
    aligned = json.loads(cli("align", hybrid, manifest({"text": ENGLISH})).stdout)["words"]
    assert [(x["word"], x["start"], x["end"]) for x in aligned] == [
        (x.word, x.start, x.end) for x in english.words
    ]


def test_words_that_could_not_be_aligned_stay_in_timed_formats():
    words = [Word("a", 0.0, 1.0, 1), Word("b", None, None, 1), Word("c", None, None, 1)]
    rows = [Transcript("u", "a b c", words)], [Utterance("u", "u.wav", "m", 3, duration=5.0)]
    spans = [line.split()[2:4] for line in render(*rows, "ctm")[0].splitlines()]
    assert spans == [["0.000", "1.000"], ["1.000", "2.000"], ["3.000", "2.000"]]
    assert "a b c" in render(*rows, "srt")[0]
    [message] = complaints(*rows, "srt")
    assert message.startswith("m:3 (u): 2 of its words could not be aligned")
    assert not [*complaints(*rows, "jsonl")]


def test_rescoring_ranks_the_ctc_beam_by_the_attention_head(hybrid, clip):
    def nbest(**keys):
        [found] = asrkit.load(hybrid, beam=4, nbest=4, **keys).transcribe(clip)
        return {x.text: x.score for x in found.nbest}

    first = nbest(head="ctc")
    alone, joint = (nbest(rescore=True, rescore_weight=weight) for weight in (0, 0.25))
    assert joint == pytest.approx({x: alone[x] + 0.25 * first[x] for x in first}, abs=1e-3)
    assert [*alone.values()] == sorted(alone.values(), reverse=True) != [*first.values()]


def test_fusion_works_in_each_language_of_an_aggregate(cli, bundle, canary, manifest, tmp_path):
    rows = manifest({"text": "Null drei neun zwei."} | TRANSLATES, {"text": "Zero three nine two."})
    lm = tmp_path / "lm.arpa"
    assert cli("lm", canary, rows, "-o", lm).returncode == 0
    found = asrkit.load(canary, beam=4, lm=lm, lm_weight=3, token_bonus=0).transcribe(rows)
    assert texts(found) == ["Null drei neun zwei.", "Zero three nine two."]
    (phrases := tmp_path / "phrases.txt").write_text("nein\nfünf\n")
    automaton = read_phrases(str(phrases), bundle.tokenizer)
    for text, language in [("nein", "en"), ("nein", "de"), ("fünf", "de")]:
        first = bundle.tokenizer.encode(text, language)[0]
        assert automaton.follow(torch.tensor([automaton.start]))[0][0, first] == 1


def test_check_reads_each_rows_prompt_and_language(cli, canary, manifest):
    rows = manifest({"text": "fünf"} | TRANSLATES, {"text": "fünf"}, {"source_lang": "xx"})
    result = cli("check", rows, "--model", canary, "--json", "data.num_workers=0")
    reasons = {x["line"]: x["reason"] for x in json.loads(result.stdout)["problems"]}
    assert (result.returncode, [*reasons]) == (1, [2, 3])
    assert "lacks 'ü'" in reasons[2]
    assert "no source_lang 'xx'" in reasons[3]


def test_long_audio_keeps_its_prompt_and_its_words(bundle, canary, test_data, tmp_path):
    """The model trained on 6 s at most, does not say so, and ends its text early on more."""
    file = test_data / "digits/dev/george.flac"
    stored = json.loads((test_data / "nemo/canary2_aggregate.json").read_text())
    said = stored["utterances_noise_floor"].items()
    reference = " ".join(x["de_pnc"]["ref"] for name, x in said if name.startswith("george"))
    rows = write_rows(tmp_path / "long.jsonl", [{"audio_filepath": str(file)} | TRANSLATES])

    def wer(recognizer, *inputs, **keys):
        [found] = recognizer.transcribe(*inputs, **keys)
        return jiwer.wer(*(text.lower().replace(".", "") for text in (reference, found.text)))

    recognizer, (audio, rate) = asrkit.load(canary), soundfile.read(file)
    assert wer(recognizer, rows) < 0.1
    assert wer(recognizer, audio, sample_rate=rate, target_lang="de") < 0.1
    assert wer(asrkit.load(canary, window=30), rows) > 0.5
    told = replace(bundle, longest_training_utterance=6.0)
    assert Decoding().limits(told, heads_of(told.model)["attention"]) == pytest.approx((7.2, 4))
    assert wer(Recognizer(told, torch.device("cpu")), rows) < 0.1


def test_an_ordinary_utterance_is_decoded_once_and_whole(canary, dev):
    """At this length the model drops words, so halves would give another text."""
    recognizer, audio = asrkit.load(canary), np.tile(dev("george-dev-000"), 9)
    for seconds, is_whole in [(9, True), (15, False)]:
        clip = audio[: seconds * RATE]
        [whole] = recognizer.decode(Padded.stack([torch.from_numpy(clip)]), ["0"])
        assert (texts(recognizer.transcribe(clip, sample_rate=RATE)) == [whole.text]) == is_whole


def test_only_a_chunk_that_is_faulty_is_decoded_again_in_halves(canary, dev):
    audio = Padded.stack([torch.from_numpy(dev("lucas-dev-009"))] * 2)
    whole, chunk = asrkit.load(canary, window=7).decode_and_halve(audio, "ab", [], [False, True])
    assert (bool(whole.fault), chunk.fault, chunk.id) == (True, None, "b")
    assert len(chunk.words) < 10 < len(whole.words)


def test_streams_and_alignment_take_the_rows_language(cli, dev, manifest, tmp_path):
    torch.manual_seed(0)
    tokenizer = SentencePieceTokenizer.train([PLAIN], kind="char", size=12)
    config = model_config(*MICRO, "heads=ctc", "encoder=streaming") | {
        "prompt": {"format": "language", "size": 2, "languages": {"en": 0, "de": 1}},
        "conditioning": {"_target_": "asrkit.nn.LanguageConditioning"},
    }
    model = build_model(config, len(tokenizer), trust_code=False).requires_grad_(False)
    model.conditioning.expand.weight.mul_(10), model.conditioning.output.weight.mul_(10)
    write_model_file(ModelBundle(model, tokenizer, config), path := tmp_path / "m.safetensors")
    rows = manifest({"target_lang": "en"}, {"target_lang": "de"})
    english, german = texts(asrkit.load(path).transcribe(rows))
    assert english != german
    assert texts(asrkit.load(path, stream=True).transcribe(rows)) == [english, german]
    stream = asrkit.load(path, target_lang="en").stream(target_lang="de")
    stream.feed(dev("george-dev-000"))
    assert stream.finish().text == german
    first, second = map(json.loads, cli("align", path, rows).stdout.splitlines())
    assert first["words"] != second["words"]
