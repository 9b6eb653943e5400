"""Exports of attention heads, prompts and aggregate tokenizers."""

from dataclasses import replace

import pytest
import torch

from asrkit.checkpoint.build import build_model
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.checkpoint.nemo.weights import NEVER
from asrkit.export.formats import with_heads
from asrkit.heads.attention import Attention
from asrkit.settings import flatten
from asrkit.text.aggregate import AggregateTokenizer
from asrkit.text.prompts.canary import CanaryFormat
from asrkit.text.sentencepiece import SentencePieceTokenizer
from benchmarks.exports import in_asrkit, is_same_model
from tests.checkpoint.nemo_files import NemoFile
from tests.export_models import TEXTS, noises, random_bundle, stored, tokenizer_of
from tests.helpers import MICRO, assert_refused, model_config

DEFAULTS = {"source_lang": "de", "target_lang": "fr", "pnc": "nopnc"}


def from_scratch(size, *, spare_rows=1):
    """A hybrid with a `canary` prompt and `size` tokens."""
    pieces = CanaryFormat(tokenizer_of("char"), "canary").pieces_for([DEFAULTS])
    letters = "abcdefghijklmnopqrstuvwxyz"[: size - len(pieces) - 2]
    tokenizer = SentencePieceTokenizer.train([letters], kind="char", size=1, pieces=pieces)
    config = model_config(*MICRO, "heads=attention_ctc", "model.attention.layers=1")
    config["attention"] = Attention.section_for(config["attention"], tokenizer)
    config["attention"]["spare_rows"] = spare_rows
    languages = {"source_langs": ["de"], "target_langs": ["fr"]}
    config["prompt"] = {"format": "canary", **languages, "defaults": DEFAULTS}
    torch.manual_seed(0)
    return ModelBundle(build_model(config, size, trust_code=False).eval(), tokenizer, config)


@pytest.fixture(scope="module")
def aggregate():
    parts = {"en": tokenizer_of("bpe"), "de": tokenizer_of("unigram", "replace")}
    return random_bundle(tokenizer=AggregateTokenizer(parts))


@pytest.mark.parametrize("name", ["canary2_aggregate", "canary2_unified"])
def test_a_file_of_nemos_comes_back_as_it_was(cli, test_data, tmp_path, name):
    source, target = test_data / f"nemo/{name}.nemo", tmp_path / "m.nemo"
    result = cli("export", source, target)
    assert result.returncode == 0
    assert ("model for timestamps, which is left out" in result.stderr) == ("unified" in name)
    theirs, ours = NemoFile(source), NemoFile(target)
    assert ours.weights.keys() == theirs.weights.keys()
    for key, tensor in theirs.weights.items():
        if not key.endswith("num_batches_tracked"):
            torch.testing.assert_close(ours.weights[key], tensor, rtol=0, atol=1e-6)
    before, after = flatten(theirs.config), flatten(ours.config)
    modules = "target", "transf_decoder.", "head.", "loss.", "tokenizer.custom", "prompt_format"
    shared = [key for key in after if key.startswith(modules)]
    assert {key: after[key] for key in shared} == {key: before[key] for key in shared}
    slots = before["prompt_defaults"][0]["slots"] | {"source_lang": "en", "target_lang": "en"}
    assert after["prompt_defaults"] == [{"role": "user", "slots": slots}]
    first, again = load_bundle(source), load_bundle(target)
    assert (again.config, again.tokenizer.serialized) == (first.config, first.tokenizer.serialized)


@pytest.mark.parametrize(("size", "spare_rows", "classes"), [(17, 1, 24), (22, 6, 24)])
def test_a_model_from_scratch_gets_nemos_rows(cli, tmp_path, size, spare_rows, classes):
    bundle = from_scratch(size, spare_rows=spare_rows)
    result = cli("export", stored(bundle, tmp_path), tmp_path / "out", "--format", "nemo")
    assert result.returncode == 0
    assert "no room for the ctc head" in result.stderr
    assert "pads a clip of under 1 s" in result.stderr
    card = (tmp_path / "out/README.md").read_text()
    assert "source_lang='de', target_lang='fr', pnc='no', taskname='ast'" in card
    assert "CTC" not in card
    again, kept = load_bundle(tmp_path / "out"), min(classes, size + spare_rows)
    prompt = bundle.config["prompt"] | {"takes_context": True}
    assert (again.model.heads, again.config["prompt"]) == (["attention"], prompt)
    assert again.model.attention.shortest_audio == 0
    own, theirs = bundle.model.attention.state_dict(), again.model.attention.state_dict()
    for name, tensor in own.items():
        rows = slice(kept if name in Attention.by_token else None)
        assert tensor[rows].equal(theirs[name][rows]), name
    assert theirs["output_bias"][kept:].tolist() == [NEVER] * (classes - kept)


def test_an_attention_head_goes_only_to_nemo_and_only_with_a_prompt(cli, tmp_path):
    bundle = from_scratch(16)
    model, out = stored(bundle, tmp_path), tmp_path / "out"
    for name in ("onnx", "transformers"):
        result = cli("export", model, out, "--format", name, "decoding.head=attention")
        assert_refused(result, "asrkit writes no attention head in this format")
    result = cli("export", model, out, "--format", "transformers")
    assert "so the export only transcribes" in result.stderr
    assert "prompt" not in (out / "README.md").read_text()
    assert is_same_model(with_heads(bundle, ["ctc"]), load_bundle(out), ["abc"])
    other_end = bundle.config["attention"] | {"end_token": None}
    for change, phrase in [
        ({"prompt": None}, "takes no canary or canary2 prompt"),
        ({"attention": other_end}, "end_token is not the id of <|endoftext|>"),
    ]:
        model = stored(replace(bundle, config=bundle.config | change), tmp_path)
        assert_refused(cli("export", model, tmp_path / "m.nemo"), phrase, "decoding.head=ctc")


def test_a_hybrid_with_an_aggregate_tokenizer_goes_to_nemo_and_back(cli, aggregate, tmp_path):
    result = cli("export", stored(aggregate, tmp_path), target := tmp_path / "m.nemo")
    assert result.returncode == 0
    assert "cannot turn a CTC head's tokens into text" in result.stderr
    assert b"transcribe([samples])" in NemoFile(target).members["./README.md"]
    again = load_bundle(target)
    assert is_same_model(aggregate, again, TEXTS)
    assert again.tokenizer.offsets == aggregate.tokenizer.offsets
    assert in_asrkit(again, None, noises()) == in_asrkit(aggregate, None, noises())


@pytest.mark.parametrize("name", ["onnx", "transformers"])
def test_an_aggregate_tokenizer_goes_only_to_nemo(cli, aggregate, tmp_path, name):
    result = cli("export", stored(aggregate, tmp_path), tmp_path / "out", "--format", name)
    assert_refused(result, "its tokenizer is aggregate", "Pass --format nemo")
