"""Nemotron 3.5 and Parakeet Unified, against what NeMo wrote: see nemo_streaming/make.py."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import asrkit
from asrkit.checkpoint.build import build_model, with_defaults
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import write_model_file
from asrkit.errors import UserError
from asrkit.heads.search import search
from asrkit.nn import ConformerEncoder
from asrkit.nn.attention import chunk_mask
from asrkit.nn.cpu import packed
from asrkit.text.prompts.language import LanguageFormat
from asrkit.training.config import SpeedConfig
from asrkit.training.objective import Objective
from asrkit.training.speed.paths import speed_up
from asrkit.types import Batch, Padded
from tests.checkpoint.nemo_files import NemoFile
from tests.helpers import read_rows, write_rows
from tests.kernels.host.build import kernels_on_the_cpu, serial_launcher

STORED = Path(__file__).with_name("nemo_streaming")
NEMOTRON, UNIFIED = STORED / "nemotron.nemo", STORED / "unified.nemo"
NEMO = dict(np.load(STORED / "outputs.npz"))
CLIPS = [torch.from_numpy(NEMO[f"audio/{n}"]).float() for n in (0, 1)]
CONTEXTS = [[-1, -1, -1], [6, 1, 0], [5, 2, 3], [70, 7, 2]]
QUICK = "trainer.max_steps=2", "loss.backend=torch", "data.num_workers=0"


def assert_is_nemos(actual, key, limit=1e-4):
    torch.testing.assert_close(actual, torch.from_numpy(NEMO[key]), atol=limit, rtol=1e-5)


def nemos_text(case, clip):
    return " ".join(str(NEMO[f"{case}/{clip}/text"]).split())


@torch.no_grad()
def assert_computes_as_nemo(bundle, cases, prompts):
    """Each clip under its own case, in one batch and alone."""
    model, tokens = bundle.model, torch.tensor(bundle.tokenizer.encode("a cab"))
    for numbers in ([0, 1], [1]):
        audio = Padded.stack([CLIPS[n] for n in numbers])
        own = [prompts[n] for n in numbers if prompts]
        keys = [f"{cases[n]}/{n}" for n in numbers]
        found = search(model, audio, ["transducer"], prompts=own)["transducer"]
        for key, encoded, best in zip(keys, model(audio, own).unbind(), found, strict=True):
            assert_is_nemos(encoded, f"{key}/encoded")
            frames, prefixes = model.transducer(encoded[None], tokens[None])
            logits = model.transducer.joint(frames[0, :, None], prefixes[0, None])
            assert_is_nemos(logits, f"{key}/logits", 5e-4)
            assert best.tokens == NEMO[f"{key}/tokens"].tolist()
    batch = Batch(audio, Padded.stack([tokens]), [""], ["clip"], [0], prompts=own)
    assert_is_nemos(Objective({"backend": "torch"}, model)(batch, 1).total, f"{keys[0]}/loss")


@pytest.mark.parametrize("languages", [("en-US", "de-DE"), ("de-DE", "auto"), ("auto", "en-US")])
def test_a_language_prompt_gives_nemos_outputs(languages):
    bundle = load_bundle(NEMOTRON)
    prompts = bundle.prompter().prompts({"target_lang": name} for name in languages)
    assert_computes_as_nemo(bundle, languages, prompts)


def test_no_prompt_is_auto():
    assert_computes_as_nemo(load_bundle(NEMOTRON), ["auto", "auto"], [])


@pytest.mark.parametrize("context", CONTEXTS)
def test_a_chunk_context_gives_nemos_outputs(context):
    bundle = load_bundle(UNIFIED)
    if context[0] >= 0:
        bundle.model.encoder.chunk_context = context
    assert_computes_as_nemo(bundle, [context, context], [])


@pytest.mark.parametrize("stream", ["false", "true"])
def test_transcribe_takes_each_rows_language(cli, tmp_path, stream):
    rows = []
    for n, fields in [(0, {"target_lang": "en-US"}), (1, {"lang": "de"}), (1, {})]:
        soundfile.write(path := tmp_path / f"{len(rows)}.wav", CLIPS[n], 16000, "FLOAT")
        rows.append({"audio_filepath": str(path), "duration": len(CLIPS[n]) / 16000, **fields})
    data = write_rows(tmp_path / "rows.jsonl", rows)
    result = cli("transcribe", NEMOTRON, data, "--format", "jsonl", f"decoding.stream={stream}")
    texts = [json.loads(line)["text"] for line in result.stdout.splitlines()]
    assert texts == [nemos_text("en-US", 0), nemos_text("de-DE", 1), nemos_text("auto", 1)]
    assert len(set(texts)) == 3


def test_lookahead_chooses_a_chunk_context():
    [found] = asrkit.load(UNIFIED, lookahead=[5, 2, 3], agc=False).transcribe(
        [CLIPS[1]], sample_rate=16000
    )
    assert found.text == nemos_text([5, 2, 3], 1)
    with pytest.raises(UserError, match=r"decoding.lookahead=\[6,7,3\]"):
        asrkit.load(UNIFIED, lookahead=1)
    with pytest.raises(UserError, match=r"Choose one of \[3, 0\]"):
        asrkit.load(NEMOTRON, lookahead=[5, 2, 3])


def test_a_second_run_replaces_the_default_language_and_averages_with_the_first(
    cli, speech, tmp_path
):
    first, second = tmp_path / "first.safetensors", tmp_path / "second.safetensors"
    for model, key, out in (
        (NEMOTRON, "source_lang=en-US", first),
        (first, "target_lang=sw", second),
    ):
        asrkit.build([f"data.train={speech}", "vocabulary=extend", f"decoding.{key}"], model=model)[
            0
        ].save(out)
    assert cli("average", first, second, "-o", tmp_path / "mean.safetensors").returncode == 0
    assert asrkit.load(tmp_path / "mean.safetensors").prompter.prompt({}).target_lang == "sw"


def test_a_stream_takes_a_language():
    stream = asrkit.load(NEMOTRON).stream(target_lang="de-DE")
    for part in CLIPS[1].split(777):
        stream.feed(part)
    assert stream.finish().text == nemos_text("de-DE", 1)


def test_language_tags_are_not_written():
    tokenizer = load_bundle(NEMOTRON).tokenizer
    space, tag = map(tokenizer.pieces.index, ("▁", "<de-DE>"))
    tokens = [*tokenizer.encode("a"), space, tag, *tokenizer.encode("cab"), tag]
    assert [word for word, _ in tokenizer.words(tokens)] == ["a", "cab"]
    assert tag not in tokenizer.encode_known("a cab <de-DE>")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"source_lang": "en"}, 0),
        ({"source_lang": "en", "target_lang": "en-GB"}, 1),
        ({"source_lang": "de", "target_lang": "auto"}, 5),
        ({"language": "en_gb"}, 1),
        ({"lang": "en", "target_lang": "de"}, 2),
        ({"source_lang": "en", "target_lang": "de"}, "does not translate"),
        ({"target_lang": "de-CH"}, "no language 'de-CH'. Choose from auto, de-DE, "),
        ({"lang": "fr"}, "no language 'fr'"),
    ],
)
def test_a_rows_language(row, expected):
    prompter = load_bundle(NEMOTRON).prompter()
    if isinstance(expected, str):
        with pytest.raises(UserError, match=f"^a.jsonl:3: .*{expected}"):
            prompter.prompt(row, "a.jsonl:3")
    else:
        assert prompter.prompt(row).tokens == (expected,)
        assert not prompter.prompt(row).translates


def test_new_languages_take_free_indices_while_there_are_any():
    layout = LanguageFormat(None, "language", 4, {"en-US": 0, "en-GB": 3})
    for asked, message in [({}, "be told the language"), ({"target_lang": "en"}, "no language")]:
        with pytest.raises(UserError, match=message):
            layout.prompt(asked)
    layout = layout.taught([{"target_lang": "ml-IN"}, {"source_lang": "ml"}, {"lang": "ta"}, {}])
    assert layout.languages == {"en-US": 0, "en-GB": 3, "ml-IN": 2, "ta": 1}
    with pytest.raises(UserError, match="All 4 of the model's language prompts are taken"):
        layout.taught([{"target_lang": "te"}])


def test_training_gives_half_the_utterances_auto():
    bundle = load_bundle(NEMOTRON)
    model, [prompt] = bundle.model, bundle.prompter().prompts([{"target_lang": "de"}])
    encoded = Padded.stack([torch.ones(1, 16)] * 400)
    own, auto = (model.conditioned(encoded, x).values for x in ([prompt] * 400, []))
    torch.manual_seed(0)
    drawn = model.train().conditioned(encoded, [prompt] * 400).values
    counts = [int((drawn == x).all(-1).sum()) for x in (own, auto)]
    assert sum(counts) == 400
    assert 160 < counts[0] < 240


def test_training_draws_every_chunk_context_and_full_attention():
    encoder, valid = load_bundle(UNIFIED).model.encoder.train(), torch.ones(1, 20, dtype=bool)
    torch.manual_seed(0)
    drawn = Counter(encoder.describe(valid).attention_mask.numpy().tobytes() for _ in range(400))
    assert 70 < drawn.pop(bytes(20 * 20)) < 130  # the file's offline_loss_weight is 0.25
    contexts = [[6, chunk, right] for chunk in (1, 2, 7) for right in (0, 1, 3)]
    assert {*drawn} == {chunk_mask(20, x, valid.device).numpy().tobytes() for x in contexts}


def test_the_packed_path_keeps_the_chunk_context(monkeypatch):
    encoder = (model := load_bundle(UNIFIED).model).encoder
    encoder.chunk_context = context = CONTEXTS[2]
    # With converted weights, attention has a form that takes no mask.
    monkeypatch.setattr(packed, "is_plain_linear", lambda layer: False)
    monkeypatch.setattr(packed, "has_bfloat16", lambda: True)
    with torch.no_grad():
        encoded = packed.encode_packed(encoder, model.features(Padded.stack(CLIPS)))
    for n, states in enumerate(encoded.unbind()):
        assert_is_nemos(states, f"{context}/{n}/encoded")


@pytest.mark.slow
@pytest.mark.parametrize("path", ["kernels", "compile"])
def test_the_speed_options_keep_the_drawn_context(path, host_library):
    torch.compiler.reset()
    encoder = (model := load_bundle(UNIFIED).model).encoder
    for part in (encoder, encoder.subsample, *encoder.blocks):
        part.training = True  # turns the options on, and leaves dropout and batch norm as they are
    encoder.chunk_contexts = [[size] for size in CONTEXTS[2]]
    config = SpeedConfig(path == "compile", True, kernels=path == "kernels")
    with kernels_on_the_cpu(serial_launcher):
        assert path in speed_up(model, config, torch.float32, 1)[-2]
        for encoder.offline_share, context in [(0, CONTEXTS[2]), (1, CONTEXTS[0])]:
            for n, states in enumerate(model(Padded.stack(CLIPS)).unbind()):
                assert_is_nemos(states, f"{context}/{n}/encoded")


def test_fine_tuning_adds_a_language(cli, speech, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", read_rows(speech)[:2])
    keys = f"data.train={data}", f"data.val={data}", "decoding.target_lang=ml-IN", *QUICK
    refused = cli("finetune", NEMOTRON, *keys, f"run_dir={tmp_path / 'kept'}", "vocabulary=keep")
    assert refused.returncode == 2
    assert "no language 'ml-IN'" in refused.stderr
    keys += f"run_dir={tmp_path / 'run'}", "+model.conditioning.auto_share=0"
    result = cli("finetune", NEMOTRON, *keys, "vocabulary=extend")
    assert result.returncode == 0, result.stderr
    before, after = load_bundle(NEMOTRON), load_bundle(tmp_path / "run/last.safetensors")
    assert after.prompter().prompt(None).tokens == (7,)
    weights = [x.model.conditioning.expand.weight[:, 16:] for x in (before, after)]
    assert (weights[0] - weights[1]).abs().sum(0).argmax() == 7


@pytest.mark.parametrize("path", [NEMOTRON, UNIFIED])
def test_a_model_file_and_an_export_hold_the_same_model(cli, tmp_path, path):
    write_model_file(source := load_bundle(path), stored := tmp_path / "m.safetensors")
    assert source.format_version == 2
    assert cli("export", stored, tmp_path / "m.nemo").returncode == 0
    again, (ours, nemos) = (
        load_bundle(tmp_path / "m.nemo"),
        map(NemoFile, [tmp_path / "m.nemo", path]),
    )
    assert with_defaults(again.config) == with_defaults(source.config)
    assert ours.config["target"] == nemos.config["target"]
    torch.testing.assert_close(ours.weights, nemos.weights, atol=0, rtol=0)
    assert again.tokenizer.serialized == source.tokenizer.serialized


def test_other_models_files_lack_the_new_arguments():
    section = with_defaults({"_target_": "asrkit.nn.ConformerEncoder"})
    assert not section.keys() & {"chunk_contexts", "offline_share"}


@pytest.mark.parametrize("target", ["onnx", "transformers"])
def test_a_format_without_prompts_refuses(cli, tmp_path, target):
    result = cli("export", NEMOTRON, tmp_path / "out", "--format", target)
    assert result.returncode == 2
    assert "it takes a prompt" in result.stderr
    assert "--format nemo" in result.stderr


def test_a_unified_model_has_no_cache_aware_stream():
    with pytest.raises(UserError, match="chunked_limited_with_rc"):
        asrkit.load(UNIFIED).stream()


@pytest.mark.parametrize(
    ("path", "key", "value"),
    [
        (NEMOTRON, "model_defaults.prompt_dictionary", {}),
        (NEMOTRON, "model_defaults.prompt_dictionary", {"en": 8}),
        (NEMOTRON, "model_defaults.prompt_dictionary", {"en": -1}),
        (NEMOTRON, "model_defaults.prompt_dictionary", {False: 1}),
        (NEMOTRON, "model_defaults.prompt_dictionary", {"en": "1"}),
        (UNIFIED, "encoder.att_chunk_context_size", [[70], [0], [1]]),
        (UNIFIED, "encoder.att_chunk_context_size", [[70], [], [1]]),
        (UNIFIED, "encoder.att_chunk_context_size", [70, 2, 1]),
        (UNIFIED, "encoder.self_attention_model", "rel_pos_local_attn"),
    ],
)
def test_a_bad_config_is_refused_by_its_key(tmp_path, path, key, value):
    with pytest.raises(UserError, match=f"{key} is "):
        load_bundle(NemoFile(path).set(key, value).write(tmp_path / "m.nemo"))


def test_options_that_need_each_other():
    config, sizes = (
        load_bundle(NEMOTRON).config,
        {"input_dim": 8, "dim": 8, "layers": 1, "heads": 1},
    )
    for key in ("prompt", "conditioning"):
        with pytest.raises(UserError, match="need each other"):
            build_model(config | {key: None}, 15, trust_code=False)
    with pytest.raises(ValueError, match="no effect without chunk_contexts"):
        ConformerEncoder(**sizes, offline_share=1.0)
    with pytest.raises(ValueError, match="both limit attention"):
        ConformerEncoder(**sizes, contexts=[[1, 1]], chunk_contexts=[[1], [1], [1]])
