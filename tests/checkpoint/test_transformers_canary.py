"""Opening a Canary that Transformers has written."""

import os
import shutil

import pytest
import safetensors.torch
import torch

import asrkit
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import BaseModel
from asrkit.heads.search import search
from asrkit.types import Padded
from benchmarks.recognizers import read_speech
from tests.checkpoint.transformers_files import TEXT, write_canary
from tests.helpers import assert_refused, read_rows

PROMPT = (
    "<|startofcontext|><|startoftranscript|><|emo:undefined|><|en|><|de|><|pnc|><|noitn|>"
    "<|notimestamp|><|nodiarize|>"
)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("canary")), *write_canary(folder)


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written[0], tmp_path / "model")


@torch.no_grad()
def test_it_computes_what_transformers_does(written, speech):
    folder, theirs, processor = written
    recognizer = asrkit.load(folder, device="cpu", target_lang="de")
    model, prompt = recognizer.model, recognizer.prompter.prompt({})
    # NeMo, which trains these models, starts the prompt with a space. Transformers does not.
    space = processor.tokenizer.convert_tokens_to_ids("▁")
    assert [*prompt.tokens] == [space, *processor.tokenizer.encode(PROMPT)]
    assert recognizer.bundle.tokenizer.encode(TEXT) == processor.tokenizer.encode(TEXT)
    for clip in [x for x in read_speech(str(speech))[0] if len(x) > 16000][:2]:
        audio, inputs = Padded.stack([torch.from_numpy(clip)]), processor(clip)
        tokens = torch.tensor([prompt.tokens])
        while tokens.shape[1] < 30 and tokens[0, -1] != 3:
            expected = theirs(**inputs, decoder_input_ids=tokens).logits.log_softmax(-1)
            tokens = torch.cat([tokens, expected[:, -1:].argmax(-1)], 1)
        actual = model.attention(model(audio), tokens[:, :-1])
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
        found = search(model, audio, ["attention"], torch.float32, recognizer.method, [prompt])
        assert found["attention"][0].tokens == [x for x in tokens[0, 10:].tolist() if x != 3]
        assert len(found["attention"][0].tokens) > 3


def test_audio_is_cut_as_for_the_published_model_and_decoded_once(written):
    recognizer = asrkit.load(written[0], device="cpu")
    assert (recognizer.longest_uncut, recognizer.halving.trained) == (45, 40)


def test_the_card_names_the_languages(cli, folder, speech):
    assert load_bundle(folder).config["prompt"]["source_langs"] == ["en", "de"]
    (folder / "README.md").write_text("---\nlanguage: [en, no, multilingual]\n---\n")
    result = cli("transcribe", folder, speech, "decoding.source_lang=ja")
    assert_refused(result, "no source_lang 'ja'. Choose from en, no,")


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ('"relu"', '"gelu"', "hidden_act is gelu"),
        ('"head_dim": 16', '"head_dim": 8', "decoder_config.head_dim is 8"),
        ('"head_dim"', '"sliding_window": 4, "head_dim"', "decoder_config.sliding_window is 4"),
        ('"eos_token_id": 3', '"eos_token_id": 5', "eos_token_id is 5"),
        ('"tie_word_embeddings": true', '"tie_word_embeddings": false', "tie_word_embeddings"),
        ("<|endoftext|>", "<|end|>", "not a Canary's (its tokenizer has no <|endoftext|>)"),
        ("<|noitn|>", "<|other|>", "not a Canary's (the model has no token <|noitn|>)"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(cli, folder, speech, old, new, phrase):
    for path in folder / "config.json", folder / "tokenizer.json":
        path.write_text(path.read_text().replace(old, new))
    assert_refused(cli("transcribe", folder, speech), folder, phrase)


def test_a_stored_output_layer_must_be_the_embedding(folder):
    tensors = safetensors.torch.load_file(path := folder / "model.safetensors")
    tensors = {name: x.clone() for name, x in tensors.items()}
    embedding = tensors["model.decoder.embed_tokens.weight"]
    safetensors.torch.save_file(tensors | {"proj_out.weight": embedding.clone()}, path)
    load_bundle(folder)
    safetensors.torch.save_file(tensors | {"proj_out.weight": -embedding}, path)
    with pytest.raises(asrkit.UserError, match="differs from the token embedding"):
        load_bundle(folder)


@pytest.mark.skipif(
    not os.environ.get("ASRKIT_TEST_HUB"), reason="set ASRKIT_TEST_HUB to download 3.9 GB"
)
@pytest.mark.slow
def test_the_published_model_transcribes_natural_speech(test_data):
    recognizer = asrkit.load(name := "nvidia/canary-1b-v2", device="cpu")
    assert recognizer.bundle.base == BaseModel(name, "cc-by-4.0")
    assert recognizer.prompter.prompt({}).tokens == (16053, 7, 4, 16, 64, 64, 5, 9, 11, 13)
    row = read_rows(test_data / "librispeech/small.jsonl")[1]
    [found] = recognizer.transcribe(test_data / "librispeech" / row["audio_filepath"])
    assert found.text.lower().strip(".,") == row["text"]
