"""The attention head beside a CTC head: times, rescoring, short clips, its loss and its faults."""

import copy
import json
import pickle
from dataclasses import replace

import pytest
import torch

from asrkit import nn
from asrkit.decoding.loops import has_loop
from asrkit.decoding.search import Method, centred, encode
from asrkit.errors import UserError
from asrkit.heads import attention, heads_of
from asrkit.heads.base import Forward
from asrkit.heads.search import decode
from asrkit.nn.cpu.int8 import Int8Linear, has_int8
from asrkit.nn.model import SpeechModel
from asrkit.types import Batch, Hypothesis, Padded, Prompt
from tests.decoding import attention_reference as reference

SIZE, WIDTH = 9, 16
PROMPTS = [Prompt((1, 2, 3), "en", "en"), Prompt((4,), "en", "de"), Prompt((5, 6), "de", "de")]


def model_with(*heads, **options):
    torch.manual_seed(0)
    sizes = {"input_dim": WIDTH, "vocabulary_size": SIZE}
    options = {"dim": 16, "layers": 2, "heads": 2, "max_length": 8} | options
    both = {"attention": nn.AttentionDecoder(**sizes, **options), "ctc": nn.CtcHead(**sizes)}
    encoder = nn.ConformerEncoder(input_dim=80, dim=WIDTH, layers=1, heads=2)
    own = {name: both[name] for name in heads}
    return SpeechModel(features=nn.LogMel(), augment=None, encoder=encoder, heads=own).eval()


def states(*lengths):
    return Padded.stack([torch.randn(n, WIDTH) for n in lengths])


def loss_of(model, encoded, counts, prompts=(), **options):
    tokens = Padded.stack([torch.arange(n) % SIZE for n in counts])
    names = [""] * len(counts)
    batch = Batch(encoded, tokens, names, names, [], prompts=[*prompts])
    forward = Forward(model, encoded, encoded, [encoded])
    forward.outputs["attention"] = heads_of(model)["attention"].outputs(encoded, batch)
    return attention.cross_entropy(attention.AttentionOptions(**options), forward, batch, 1)


def test_ctc_times_a_transcript_that_it_can_align_and_no_translation():
    model = model_with("attention", "ctc")
    model.attention.output_bias.data[SIZE] = -50  # it never ends
    encoded = states(20, 20, 2)
    plain, timed = (
        decode(model, encoded, ["attention"], Method(timed=x), PROMPTS)["attention"]
        for x in (False, True)
    )
    assert [(len(x.tokens), x.frames) for x in plain] == [(5, []), (7, []), (6, [])]
    path = heads_of(model)["ctc"].align(encoded.values[0], plain[0].tokens)
    assert timed == [replace(plain[0], frames=path.frames), *plain[1:]]


def test_the_length_limit_is_each_utterances_own():
    model = model_with("attention", max_length=70)
    model.attention.output_bias.data[SIZE] = -50
    found = decode(model, states(1, 30, 4), ["attention"], Method(timed=True), PROMPTS)
    assert [len(x.tokens) for x in found["attention"]] == [53, 69, 62]


@pytest.mark.parametrize(("prompts", "weight", "count"), [(PROMPTS, 0.5, 3), ((), 0.0, 1)])
@torch.no_grad()
def test_rescoring_equals_the_plain_one(prompts, weight, count, monkeypatch):
    monkeypatch.setattr(attention, "MAX_CANDIDATES", 200)  # two or three candidates at a time
    model = model_with("attention", "ctc")
    model.ctc.output.bias.zero_()  # which favoured blank
    encoded = states(6, 1, 4)
    beams = decode(model, encoded, ["ctc"], Method(5, 5))["ctc"]
    found = decode(model, encoded, ["ctc"], Method(5, count, rescore=weight), prompts)["ctc"]
    starts = [x.tokens for x in prompts] or [(SIZE,)] * 3
    for best, first, own, start in zip(found, beams, encoded.unbind(), starts, strict=True):
        expected = [
            (reference.score(model.attention, own, start, x.tokens) + weight * x.score, x)
            for x in (first, *first.runners_up)
        ]
        expected = sorted(expected, key=lambda pair: -pair[0])[:count]
        for actual, (score, x) in zip([best, *best.runners_up], expected, strict=True):
            assert (actual.tokens, actual.frames) == (x.tokens, x.frames)
            assert actual.score == pytest.approx(score, abs=1e-4)
    assert [x.tokens for x in found] != [x.tokens for x in beams]


def test_rescoring_needs_a_head_that_can():
    with pytest.raises(UserError, match="The ctc head cannot rescore"):
        decode(model_with("ctc"), states(3), ["ctc"], Method(2, rescore=0.5))


@torch.no_grad()
def test_short_clips_are_centred_unless_a_head_gives_times():
    ones = centred(Padded.stack([torch.ones(2), torch.ones(7)]), 6).unbind()
    assert [x.tolist() for x in ones] == [[0, 0, 1, 1, 0, 0], [1] * 7]
    audio = Padded.stack([torch.randn(n) for n in (400, 6400, 19200)])
    alone = model_with("attention", shortest_audio=1.0)
    hybrid = model_with("attention", "ctc", shortest_audio=1.0)
    assert encode(hybrid, audio, torch.float32).lengths.tolist() == [0, 5, 15]
    assert (encoded := encode(alone, audio, torch.float32)).lengths.tolist() == [0, 13, 15]
    assert decode(alone, encoded, ["attention"])["attention"][0] == Hypothesis([], [], [], 0.0)


@pytest.mark.parametrize(
    "weight", ["output_bias", "embedding.weight", "blocks.0.feed_forward.norm.bias"]
)
@pytest.mark.parametrize("width", [1, 3])
def test_damaged_weights_are_an_error_and_not_an_empty_text(weight, width):
    model = model_with("attention")
    model.attention.get_parameter(weight).data[3] = torch.nan
    with pytest.raises(UserError, match="scores are not finite"):
        decode(model, states(3, 4), ["attention"], Method(width))


@pytest.mark.parametrize("prompts", [PROMPTS, ()])
@pytest.mark.parametrize(
    ("frames", "counts"), [((0, 5, 3), (4, 0, 2)), ((0, 0, 0), (1, 2, 3)), ((2, 5, 3), (0, 0, 0))]
)
def test_a_batchs_loss_and_gradients_are_the_sum_of_its_rows(frames, counts, prompts):
    model, encoded = model_with("attention", dim=24), states(*frames)
    encoded.values[~encoded.mask()] = torch.nan
    weights, options = (
        [*model.attention.parameters()],
        {"label_smoothing": 0.1, "mask_prompt": True},
    )
    together = loss_of(model, encoded, counts, prompts, **options)
    alone = sum(
        loss_of(model, Padded.stack([own]), [counts[row]], prompts[row : row + 1], **options)
        for row, own in enumerate(encoded.unbind())
    )
    found, expected = ((x, *torch.autograd.grad(x, weights)) for x in (together, alone))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_loss_under_autocast_is_near_that_in_float32(dtype):
    model, encoded = model_with("attention", dim=24), states(7, 0, 3)
    with torch.autocast("cpu", dtype):
        loss = loss_of(model, encoded.with_values(encoded.values.to(dtype)), [3, 1, 0], PROMPTS)
    loss.backward()
    torch.testing.assert_close(loss, loss_of(model, encoded, [3, 1, 0], PROMPTS), atol=0, rtol=0.02)
    assert all(x.grad.isfinite().all() for x in model.attention.parameters())


def test_copies_and_pickles_search_alike():
    model, encoded = model_with("attention"), states(5, 3, 4)
    expected = decode(model, encoded, ["attention"], Method(2), PROMPTS)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert decode(other, encoded, ["attention"], Method(2), PROMPTS) == expected


def test_int8_blocks_score_near_float32():
    if not has_int8():
        pytest.skip("this CPU has no exact int8 product")
    model, encoded = model_with("attention", dim=256, layers=1), states(5, 3, 4)
    expected = decode(model, encoded, ["attention"], Method(2), PROMPTS)["attention"]
    heads_of(model)["attention"].quantize()
    assert sum(isinstance(x, Int8Linear) for x in model.modules()) == 7
    found = decode(model, encoded, ["attention"], Method(2), PROMPTS)["attention"]
    assert [x.tokens for x in found] == [x.tokens for x in expected]
    assert [x.score for x in found] == pytest.approx([x.score for x in expected], abs=0.1)


@pytest.mark.parametrize(
    ("text", "loops"),
    [
        ("sieben " * 16, False),
        ("call " + "nine one " * 8, False),
        ("1" + "0" * 15, False),
        ("we shall fight them on the beaches and on the hills " * 3, False),
        ("nine seven " + "one " * 21 + "two", True),
        ("o" * 30, True),
        ("and then " + "we shall fight them on the beaches " * 4, True),
    ],
)
def test_loops_in_characters(text, loops):
    assert has_loop([*map(ord, text)]) == loops


@pytest.mark.parametrize("rows", [30, pytest.param(None, marks=pytest.mark.slow)])
def test_no_real_transcript_is_a_loop(test_data, rows):
    manifests = [*test_data.glob("*/*.jsonl")]
    lines = [line for path in manifests for line in path.read_text().splitlines()[:rows]]
    assert lines
    for text in (json.loads(line)["text"] for line in lines):
        assert not has_loop([*map(ord, text)])
        assert not has_loop([*map(hash, text.split())])
