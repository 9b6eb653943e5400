"""Imported Canary models against what NeMo computed, and the files that must be refused."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.nemo.canary import EMBEDDING, OUTPUT, POSITIONS, TIMESTAMPS_MODEL
from asrkit.errors import UserError
from asrkit.heads import heads_of
from asrkit.training.objective import Objective
from asrkit.types import Batch, Padded
from tests.checkpoint.nemo_files import NemoFile

PROMPTS = {"0": "en_pnc", "1": "en_nopnc", "2": "de_pnc", "wrong": "de_pnc"}  # by npz suffix
LOSSES = {
    "loss": {},
    "loss_masked": {"mask_prompt": True},
    "loss_smoothed": {"label_smoothing": 0.1},
}
DECODER = "transf_decoder.config_dict"


@pytest.fixture(scope="module", params=["canary2_aggregate", "canary2_unified"])
def canary(request, test_data, tmp_path_factory):
    path = test_data / f"nemo/{request.param}.nemo"
    older = NemoFile(path).set("prompt_format", "canary").set("prompt_defaults", None)
    older_path = older.write(tmp_path_factory.mktemp("canary") / "v1.nemo")
    return SimpleNamespace(
        bundles={"canary2": load_bundle(path), "canary": load_bundle(older_path)},
        stored=json.loads(path.with_suffix(".json").read_text()),
        arrays={key: torch.from_numpy(x) for key, x in np.load(path.with_suffix(".npz")).items()},
    )


@pytest.fixture
def nemo(test_data):
    return NemoFile(test_data / "nemo/canary2_aggregate.nemo")


def assert_unreadable(nemo, folder, *phrases):
    with pytest.raises(UserError) as error:
        load_bundle(path := nemo.write(folder / "m.nemo"))
    for phrase in (str(path), *phrases):
        assert phrase in str(error.value)


def batch_of(canary, suffixes):
    """The stored utterances as one batch, with their prompts."""
    audio = [canary.arrays["wav_1" if x == "wrong" else f"wav_{x}"] for x in suffixes]
    tokens = [canary.arrays[f"tokens_{x}"][canary.arrays[f"prompt_len_{x}"] : -1] for x in suffixes]
    rows = [canary.stored["prompts"][PROMPTS[x]]["keys"] for x in suffixes]
    batch = Batch(
        Padded.stack(audio), Padded.stack([x.long() for x in tokens]), [], [*suffixes], []
    )
    return replace(batch, prompts=canary.bundles["canary2"].prompter().prompts(rows))


def test_prompts_and_training_sequences_have_nemos_ids(canary):
    for case in canary.stored["prompts"].values():
        assert [*canary.bundles[case["format"]].prompter().prompt(case["keys"]).tokens] == case[
            "ids"
        ]
    for case in canary.stored["examples"]:
        bundle = canary.bundles[case["format"]]
        prompt = bundle.prompter().prompt(case["keys"])
        assert [*prompt.tokens] == case["prompt_ids"]
        text = bundle.tokenizer.encode(case["text"], bundle.prompter().language(case["keys"]))
        tokens = Padded.stack([torch.tensor(text, dtype=torch.int64)])
        sequences = heads_of(bundle.model)["attention"].sequences(tokens, [prompt])
        assert sequences.values.tolist() == [case["ids"]]


def test_the_default_prompt_is_the_configs(canary, nemo, tmp_path):
    prompts = canary.stored["prompts"]
    assert [*canary.bundles["canary2"].prompter().prompt({}).tokens] == prompts["en_pnc"]["ids"]
    nemo.config["prompt_defaults"][0]["slots"] |= {"target_lang": "<|de|>", "pnc": "no"}
    prompter = load_bundle(nemo.write(tmp_path / "m.nemo")).prompter()
    assert prompter.prompt({}) == prompter.prompt(prompts["de_pnc"]["keys"] | {"pnc": "no"})
    with pytest.raises(UserError, match=r"no target_lang 'fr'\. Choose from en, de"):
        prompter.prompt({"target_lang": "fr"})  # it has the token, but no tokenizer


def test_tokens_give_nemos_text(canary):
    tokenizer = canary.bundles["canary2"].tokenizer
    for utterance in canary.stored["utterances_noise_floor"].values():
        for found in (utterance[name]["greedy"] for name in canary.stored["prompts"]):
            assert tokenizer.decode(found["tokens"]) == found["text"].removeprefix(" ")
    assert tokenizer.decode(tokenizer.encode("one .", "en")) == "one ."  # NeMo keeps this space


@torch.no_grad()
def test_states_and_log_probabilities_are_nemos(canary):
    model, batch = canary.bundles["canary2"].model, batch_of(canary, PROMPTS)
    encoded = model(batch.audio)
    for number, states in enumerate(encoded.unbind()[:3]):
        assert len(states) == canary.arrays[f"enc_len_{number}"]
        for name, own in {"enc": states, "memory": model.attention.project(states)}.items():
            theirs = canary.arrays[f"{name}_{number}"][: len(states)]
            torch.testing.assert_close(own, theirs, atol=1e-4, rtol=0)
    log_probs, targets = heads_of(model)["attention"].outputs(encoded, batch)
    for suffix, own in zip(PROMPTS, targets.with_values(log_probs).unbind(), strict=True):
        torch.testing.assert_close(own, canary.arrays[f"logprobs_{suffix}"], atol=2e-4, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("name", LOSSES)
def test_losses_are_nemos_alone_and_batched(canary, name):
    objective = Objective(LOSSES[name], canary.bundles["canary2"].model)

    def mean_and_count(suffixes):
        batch = batch_of(canary, suffixes)
        batch = objective.prompted(batch, batch.prompts)
        return float(objective(batch, 0).total) / batch.count, batch.count

    means, counts = zip(*(mean_and_count([suffix]) for suffix in PROMPTS), strict=True)
    theirs = [float(canary.arrays[f"{name}_{suffix}"]) for suffix in PROMPTS]
    assert means == pytest.approx(theirs, abs=1e-4)
    together = np.average(theirs, weights=counts), sum(counts)
    assert mean_and_count(PROMPTS) == pytest.approx(together, abs=1e-4)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prompt_format", "llama2"),
        ("transf_encoder.num_layers", 2),
        ("transf_decoder._target_", "os.system"),
        ("transf_decoder.encoder", True),
        ("transf_decoder.pre_ln_final_layer_norm", False),
        (f"{DECODER}.pre_ln", False),
        (f"{DECODER}.hidden_act", "gelu"),
        (f"{DECODER}.learn_positional_encodings", True),
        (f"{DECODER}.num_token_types", 2),
        (f"{DECODER}.inner_size", 100),
        (f"{DECODER}.not_yet_invented", 1),
        ("head.num_layers", 2),
        ("head.log_softmax", False),
        ("tokenizer.custom_tokenizer._target_", "mine.Tokenizer"),
        ("tokenizer.langs.de.type", "wpe"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(nemo, tmp_path, key, value):
    assert_unreadable(nemo.set(key, value), tmp_path, f"{key} is {value}")


@pytest.mark.parametrize(
    ("key", "value", "phrase"),
    [
        ("prompt_defaults", [{"role": "user", "slots": {"new": "x"}}], "slots.new is x"),
        ("prompt_defaults", [{"role": "user", "slots": {"pnc": "maybe"}}], "pnc is 'maybe'"),
        ("prompt_defaults", "en", "prompt_defaults is en"),
        ("tokenizer.langs", {}, "tokenizer.langs is {}"),
        ("tokenizer.langs.de.model_path", "nemo:gone.model", "gone.model, is not in the archive"),
        (f"{DECODER}.max_sequence_length", 10**9, f"{POSITIONS} has shape (128, 64)"),
        (f"{DECODER}.num_layers", 1, "nothing takes tensor transf_decoder._decoder.layers.1."),
        (f"{DECODER}.num_attention_heads", 5, "a multiple of heads=5"),
    ],
)
def test_a_damaged_config_is_refused(nemo, tmp_path, key, value, phrase):
    assert_unreadable(nemo.set(key, value), tmp_path, phrase)


@pytest.mark.parametrize(
    ("name", "change", "phrase"),
    [
        (OUTPUT, lambda x: x + 1e-3, "differs from the token embedding"),
        (POSITIONS, lambda x: x * 8, "is not the usual table"),
        (EMBEDDING, lambda x: x[:162], "has shape (162, 64)"),
        ("log_softmax.mlp.layer0.bias", lambda x: x * torch.nan, "is not finite"),
        (OUTPUT, None, "is missing"),
        ("encoder_decoder_proj.bias", None, "is missing"),
    ],
)
def test_a_damaged_tensor_is_refused(nemo, tmp_path, name, change, phrase):
    tensor = nemo.weights.pop(name)
    if change:
        nemo.weights[name] = change(tensor)
    assert_unreadable(nemo, tmp_path, f"tensor {name} {phrase}")


def test_a_model_in_bfloat16_opens(nemo, tmp_path):
    nemo.weights = {key: x.bfloat16() for key, x in nemo.weights.items()}
    model = load_bundle(nemo.write(tmp_path / "m.nemo")).model
    assert model.attention.embedding.weight.equal(nemo.weights[EMBEDDING].float())


def test_what_is_not_taken_over_is_named(nemo, test_data, tmp_path, caplog):
    assert not load_bundle(nemo.write(tmp_path / "m.nemo")).trained_with
    assert load_bundle(test_data / "nemo/canary2_unified.nemo").trained_with == [TIMESTAMPS_MODEL]
    nemo.set("loss.label_smoothing", 0.1).set("use_loss_mask_for_prompt", True)
    bundle = load_bundle(nemo.set("decoding.beam.length_penalty", 0.6).write(tmp_path / "m.nemo"))
    assert bundle.trained_with == ["loss.label_smoothing=0.1", "loss.mask_prompt=true"]
    assert "length_penalty is 0.6" in caplog.text
