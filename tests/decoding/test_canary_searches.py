"""The searches of imported Canary models against the tokens and scores that NeMo stored."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from asrkit.checkpoint.load import load_bundle
from asrkit.data.dataset import SpeechDataset
from asrkit.data.index import open_corpus
from asrkit.decoding.attention_beam import AT_LIMIT, LOOPS, beam_attention
from asrkit.decoding.search import GREEDY, Method, encode
from asrkit.heads.search import decode, search
from asrkit.types import Padded, Prompt

BEAM = Method(4, 4)
LOOPING = "lucas-dev-009"
FAULTS = {(LOOPING, "en_pnc"): AT_LIMIT, (LOOPING, "en_nopnc"): LOOPS}  # of canary2_aggregate


@pytest.fixture(scope="module", params=["canary2_aggregate", "canary2_unified"])
def canary(request, test_data):
    stem = test_data / "nemo" / request.param
    stored = json.loads(stem.with_suffix(".json").read_text())
    prompts = {
        name: Prompt(tuple(x["ids"]), x["keys"]["source_lang"], x["keys"]["target_lang"])
        for name, x in stored["prompts"].items()
    }
    return SimpleNamespace(
        model=load_bundle(stem.with_suffix(".nemo")).model,
        prompts=prompts,
        utterances=stored["utterances_noise_floor"],
        length_limit=stored["length_limit"],
        states=torch.from_numpy(np.load(stem.with_suffix(".npz"))["enc_2"]),
        faults=FAULTS if request.param == "canary2_aggregate" else {},
    )


@pytest.fixture(scope="module")
def clips(test_data):
    dataset = SpeechDataset([open_corpus(test_data / "digits/dev")], sample_rate=16000)
    batch = dataset[range(len(dataset))]
    return {
        name: x + torch.from_numpy(1e-4 * np.random.RandomState(0).standard_normal(len(x))).float()
        for name, x in zip(batch.ids, batch.audio.unbind(), strict=True)
    }


@torch.no_grad()
def assert_as_nemos(canary, clips, cases):
    """`cases` are pairs of an utterance and a prompt, and make one batch."""
    audio = Padded.stack([clips[name] for name, _ in cases])
    encoded = encode(canary.model, audio, torch.float32)
    prompts = [canary.prompts[key] for _, key in cases]
    greedy, beam, nbest = (
        decode(canary.model, encoded, ["attention"], method, prompts)["attention"]
        for method in (GREEDY, Method(4), BEAM)
    )
    for row, case in enumerate(cases):
        expected = canary.utterances[case[0]][case[1]]
        assert greedy[row].tokens == expected["greedy"]["tokens"]
        assert beam[row].tokens == nbest[row].tokens == expected["beam4"]["tokens"]
        assert (greedy[row].fault, beam[row].fault) == (canary.faults.get(case), None)
        scores = [x.score for x in (nbest[row], *nbest[row].runners_up)]
        assert scores == pytest.approx(expected["beam4"]["scores"], abs=1e-3), case


def test_every_prompt_in_one_batch_and_one_of_each_alone(canary, clips):
    short = next(name for name, x in clips.items() if len(x) < 16000)
    names = [LOOPING, short, *[*clips][::20]]
    assert_as_nemos(canary, clips, [(name, key) for name in names for key in canary.prompts])
    for case in zip(names[1:], canary.prompts, strict=False):
        assert_as_nemos(canary, clips, [case])


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 400])
def test_the_whole_dev_set(canary, clips, batch_size):
    cases = [(name, key) for name in clips for key in canary.prompts]
    assert len(cases) >= 3 * 79
    for first in range(0, len(cases), batch_size):
        assert_as_nemos(canary, clips, cases[first : first + batch_size])


def test_short_clips_without_their_padding(canary, clips, monkeypatch):
    monkeypatch.setattr(canary.model.attention, "shortest_audio", 0.0)
    names = [name for name, x in clips.items() if len(x) < 16000]
    assert len(names) == 16
    audio = Padded.stack([clips[name] for name in names])
    for key, prompt in canary.prompts.items():
        found = search(canary.model, audio, ["attention"], prompts=[prompt] * 16)["attention"]
        expected = [canary.utterances[name][key]["greedy_unpadded"]["tokens"] for name in names]
        assert [x.tokens for x in found] == expected


@pytest.mark.parametrize(("key", "method", "limit"), [("greedy", GREEDY, 12), ("beam4", BEAM, 13)])
def test_the_length_limit(canary, key, method, limit):
    prompt, expected = canary.prompts["de_pnc"].tokens, canary.length_limit[key]
    encoded = Padded.stack([canary.states[:12]])
    [best] = beam_attention(
        canary.model.attention, encoded, [prompt], [limit - len(prompt)], method
    )
    assert (best.tokens, best.fault) == (expected["tokens"], AT_LIMIT)
    if "scores" in expected:
        scores = [x.score for x in (best, *best.runners_up)]
        assert scores == pytest.approx(expected["scores"], abs=1e-3)
