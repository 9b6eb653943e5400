"""Opening what Transformers has written."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import soundfile
import torch

import asrkit
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import BaseModel
from asrkit.types import Padded
from benchmarks.recognizers import fetch_for_transformers, in_transformers, read_speech
from tests.checkpoint.transformers_files import TEXT, write_parakeet
from tests.helpers import assert_refused, read_rows

UNBIASED = {"attention_bias": False, "convolution_bias": False, "scale_input": False}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    write_parakeet(folder := tmp_path_factory.mktemp("sharded"), "TDT", max_shard_size="60KB")
    assert len([*folder.glob("*.safetensors")]) > 2
    return folder


@pytest.fixture
def folder(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "model")


@pytest.mark.parametrize(
    ("kind", "encoder", "shard"),
    [("CTC", {}, "1GB"), ("RNNT", {"subsampling_factor": 4}, "1GB"), ("TDT", UNBIASED, "60KB")],
)
@torch.no_grad()
def test_it_computes_what_transformers_does(tmp_path, speech, kind, encoder, shard):
    model, processor = write_parakeet(tmp_path, kind, encoder, max_shard_size=shard)
    clips = read_speech(str(speech))[0][::10]
    recognizer = asrkit.load(tmp_path, device="cpu")
    own = recognizer.model(Padded.stack([*map(torch.from_numpy, clips)])).unbind()
    states = model.encoder(**processor(clips, sampling_rate=16000)).last_hidden_state
    for actual, expected in zip(own, states, strict=True):
        torch.testing.assert_close(actual, expected[: len(actual)], atol=2e-3, rtol=0)
    texts = [result.text for result in recognizer.transcribe(clips, sample_rate=16000)]
    assert len({*texts, ""}) == len(clips) + 1
    theirs = in_transformers(tmp_path)
    assert texts == [theirs([clip])[0] for clip in clips]
    tokens = recognizer.bundle.tokenizer.encode(TEXT)
    assert tokens == processor.tokenizer.encode(TEXT)
    assert recognizer.bundle.tokenizer.decode(tokens) == TEXT


def test_it_opens_without_transformers(sharded):
    code = "import asrkit, sys; asrkit.load(sys.argv[1]); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code, sharded], capture_output=True, text=True)
    imported = set(result.stdout.split())
    assert "asrkit.checkpoint.transformers" in imported, result.stderr
    assert not {"transformers", "tokenizers", "pytorch_lightning"} & imported


@pytest.mark.parametrize(
    ("card", "base"),
    [
        ("---\nlicense: mit\n---\n# A model", BaseModel("model", "mit")),
        ("---\r\nbase_model: [a/b]\r\nlicense: mit\r\n---\r\n", BaseModel("a/b", "mit")),
        ("---\nlicense: [\n---\n", BaseModel("model")),
        ("---\ntags: [asrkit]\n---\n", None),
    ],
)
def test_the_card_gives_the_base_model(folder, card, base):
    (folder / "README.md").write_bytes(card.encode())
    assert load_bundle(folder).base == base


@pytest.mark.parametrize(
    ("file", "key", "value", "phrase"),
    [
        ("config", "model_type", "whisper", "model_type is whisper"),
        ("config", "encoder_config.hidden_size", 16, "has shape"),
        ("config", "encoder_config.hidden_size", "wide", "hidden_size is wide"),
        ("config", "encoder_config.num_hidden_layers", 1, "nothing takes tensor encoder.layers.1."),
        ("config", "encoder_config.num_hidden_layers", 3, "encoder.layers.2."),
        ("config", "encoder_config.num_hidden_layers", 10**9, "layers"),
        ("config", "encoder_config.hidden_act", "gelu", "encoder_config.hidden_act is gelu"),
        ("config", "encoder_config.convolution_bias", False, "convolution_bias"),
        ("config", "encoder_config.sliding_window", 70, "encoder_config.sliding_window is 70"),
        ("config", "quantization_config", {"bits": 4}, "quantization_config"),
        ("config", "blank_token_id", 0, "blank_token_id is 0"),
        ("processor_config", "feature_extractor.n_fft", 1024, "n_fft is 1024"),
        ("processor_config", "feature_extractor.feature_size", 15, "num_mel_bins is 16"),
        ("tokenizer", "model.type", "WordPiece", "model.type is WordPiece"),
        ("tokenizer", "model.vocab", {"a": 1}, "its config asks for ids"),
        ("tokenizer", "model.vocab", None, "does not describe a tokenizer"),
        ("tokenizer", "normalizer", {"type": "Lowercase"}, "Lowercase"),
        ("model.safetensors.index", "weight_map.x", "../other.safetensors", "is missing"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(cli, folder, speech, file, key, value, phrase):
    path, (*parents, last) = folder / f"{file}.json", key.split(".")
    section = content = json.loads(path.read_text())
    for parent in parents:
        section = section[parent]
    section[last] = value
    path.write_text(json.dumps(content))
    assert_refused(cli("transcribe", folder, speech), folder, phrase)


def test_each_missing_or_truncated_file_is_named(cli, folder, speech):
    needed = "tokenizer.json", "processor_config.json", "config.json"
    for path in [min(folder.glob("*.safetensors")), *map(folder.joinpath, needed)]:
        content = path.read_bytes()
        path.write_bytes(content[:-9])
        assert_refused(cli("transcribe", folder, speech), folder, path.name)
        path.unlink()
        assert_refused(cli("transcribe", folder, speech), folder, path.name)
        path.write_bytes(content)


def test_a_folder_in_the_hubs_cache_is_named_by_its_id(sharded, tmp_path):
    snapshot = tmp_path / "models--nvidia--parakeet-tdt-0.6b-v3/snapshots/541d1f99"
    base = load_bundle(shutil.copytree(sharded, snapshot)).base
    assert base == BaseModel("nvidia/parakeet-tdt-0.6b-v3", "cc-by-4.0")


def test_pickled_weights_are_refused_by_name(cli, folder, speech):
    (folder / "model.safetensors.index.json").rename(folder / "pytorch_model.bin")
    assert_refused(cli("transcribe", folder, speech), "pytorch_model.bin", "save_pretrained")


def test_weights_in_16_bits_are_widened(folder, sharded):
    for path in folder.glob("*.safetensors"):
        tensors = {name: x.bfloat16() for name, x in safetensors.torch.load_file(path).items()}
        safetensors.torch.save_file(tensors, path)
    rounded, exact = (
        load_bundle(x).model.transducer.joint.output.weight for x in (folder, sharded)
    )
    assert torch.equal(rounded, exact.bfloat16().float())


@pytest.mark.skipif(
    not os.environ.get("ASRKIT_TEST_HUB"), reason="set ASRKIT_TEST_HUB to download 2.5 GB"
)
def test_a_published_model_transcribes_natural_speech(test_data):
    name, folder = "nvidia/parakeet-tdt-0.6b-v3", test_data / "librispeech"
    rows = sorted(read_rows(folder / "small.jsonl"), key=lambda row: row["duration"])[10:13]
    clips = [soundfile.read(folder / row["audio_filepath"], dtype="float32")[0] for row in rows]
    recognizer = asrkit.load(name, device="cpu")
    assert recognizer.bundle.base == BaseModel(name, "cc-by-4.0")
    texts = [result.text for result in recognizer.transcribe(clips, sample_rate=16000)]
    fetch_for_transformers(name)
    assert texts == in_transformers(name)(clips)
    quantized = asrkit.load(name, device="cpu", precision="int8")
    for found in texts, [x.text for x in quantized.transcribe(clips, sample_rate=16000)]:
        words = ["".join(c for c in text.lower() if c not in ",.?!") for text in found]
        assert words == [row["text"] for row in rows]
