"""Exports, as the real Transformers reads them."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

from asrkit.checkpoint.load import load_bundle
from asrkit.export.formats import with_heads
from asrkit.text.sentencepiece import SentencePieceTokenizer
from asrkit.types import Padded
from benchmarks.exports import in_asrkit, in_transformers, is_same_model
from tests.export_models import BASE, TEXTS, noises, random_bundle, stored, tokenizer_of
from tests.helpers import assert_refused


@pytest.fixture
def export(cli, tmp_path):
    def run(bundle, *arguments):
        model, folder = stored(bundle, tmp_path), tmp_path / "hf"
        return cli("export", model, folder, "--format", "transformers", *arguments), folder

    return run


@pytest.mark.parametrize(
    ("heads", "auto_class", "vocabulary", "overrides"),
    [
        ("ctc", "AutoModelForCTC", ("bpe", "extend"), ["model.features.hop_seconds=0.005"]),
        ("transducer", "AutoModelForRNNT", ("unigram", "replace"), ["model.encoder.subsampling=4"]),
        ("tdt", "AutoModelForTDT", ("bpe", "extend"), ["++model.encoder.bias=false"]),
        ("tdt", "AutoModelForTDT", ("word", "replace"), ["++model.encoder.scale_input=false"]),
    ],
)
@torch.no_grad()
def test_transformers_gives_our_text(export, heads, auto_class, vocabulary, overrides):
    bundle = random_bundle(heads, *overrides, tokenizer=tokenizer_of(*vocabulary))
    result, folder = export(bundle)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    own = in_asrkit(bundle, None, clips := noises())
    assert all(own)
    assert len(set(own)) == len(own)
    model, report = getattr(transformers, auto_class).from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor(clips, sampling_rate=16000)
    encoded = bundle.model(Padded(torch.tensor(clips[0])[None], torch.tensor([len(clips[0])])))
    states = model.encoder(**inputs).last_hidden_state[:1, : encoded.lengths[0]]
    torch.testing.assert_close(states, encoded.values, atol=1e-3, rtol=0)
    found = model.generate(**inputs)
    tokens = found if heads == "ctc" else found.sequences
    assert processor.batch_decode(tokens, skip_special_tokens=True) == own
    assert in_transformers(folder, clips) == own
    if heads != "ctc":
        _, times = processor.decode(tokens, durations=found.durations, skip_special_tokens=True)
        assert ["".join(token["token"] for token in row) for row in times] == own
    again = load_bundle(folder)
    assert is_same_model(bundle, again, TEXTS)
    assert again.base == BASE


@pytest.mark.parametrize("vocabulary", ["extend", "replace"])
@pytest.mark.parametrize("kind", ["bpe", "unigram", "char", "word"])
def test_the_tokenizer_behaves_the_same(export, tmp_path, kind, vocabulary):
    own = tokenizer_of(kind, vocabulary)
    own = own.attaching_punctuation() if vocabulary == "extend" else own
    _, folder = export(bundle := random_bundle("ctc", tokenizer=own))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert len(theirs) == len(own) + 1
    scores = [piece.score for piece in own.proto().pieces]
    for text in TEXTS:
        found, expected = theirs.encode(text), own.encode(text)
        if kind == "unigram":  # rounding decides between two spellings of the same score
            assert sum(scores[x] for x in found) == pytest.approx(sum(scores[x] for x in expected))
            found, expected = own.decode(found), own.decode(expected)
        assert found == expected, text
        tokens = own.encode_known(text)
        assert theirs.decode(tokens, group_tokens=False) == own.decode(tokens)
    theirs.save_pretrained(folder)  # as after fine-tuning there
    again = load_bundle(folder)
    assert is_same_model(bundle, again, TEXTS)
    assert [x.type for x in again.tokenizer.proto().pieces] == [x.type for x in own.proto().pieces]


@pytest.mark.parametrize(("keys", "head"), [([], "transducer"), (["decoding.head=ctc"], "ctc")])
def test_a_hybrid_gives_one_head(export, keys, head):
    result, folder = export(bundle := random_bundle("hybrid"), *keys)
    assert ("decoding.head=ctc" in result.stderr) == (not keys)
    assert is_same_model(with_heads(bundle, [head]), load_bundle(folder), TEXTS)


def test_the_card_credits_the_base_model(export):
    _, folder = export(random_bundle("ctc"))
    card = transformers.utils.hub.ModelCard.load(folder / "README.md")
    assert (card.data.base_model, card.data.license) == (BASE.name, BASE.license)
    assert f"fine-tuned from `{BASE.name}`" in card.text
    assert not any(str(folder.parent).encode() in file.read_bytes() for file in folder.iterdir())
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["ParakeetForCTC"]


def test_the_card_points_to_a_licence_that_has_no_name(export):
    _, folder = export(replace(random_bundle("ctc"), base=replace(BASE, license="other")))
    card = transformers.utils.hub.ModelCard.load(folder / "README.md")
    assert card.data.license == "other"
    assert "a licence of its own" in card.text


@pytest.mark.parametrize(
    ("overrides", "phrases"),
    [
        (
            ["encoder=streaming"],
            [
                "features.normalize is fixed",
                "encoder.contexts is [[70,13],",
                "causal_subsampling is true",
                "convolution_norm is layer",
                "convolution_lookahead is 0",
            ],
        ),
        (["encoder=conformer"], ["separable_subsampling is false", "--format nemo"]),
        (["predictor=stateless"], ["StatelessPredictor", "decoding.head=ctc"]),
        (["model.transducer.joint.dim=24"], ["joint.dim is 24", "decoding.head=ctc"]),
        (["model.transducer.joint.durations=[0,1,4]"], ["durations are [0, 1, 4]"]),
        (["++model.features.reflect=true"], ["features.reflect is true"]),
        (["model.features.mels=20"], ["mels is not a multiple"]),
    ],
)
def test_what_the_format_cannot_hold_is_refused(export, overrides, phrases):
    result, folder = export(random_bundle("hybrid", *overrides))
    assert_refused(result, "Transformers cannot hold", *phrases)
    assert [path.name for path in folder.parent.iterdir()] == ["model.safetensors"]


def test_other_filters_and_byte_pieces_are_refused(export):
    bundle = random_bundle("ctc")
    bundle.model.features.filters.mul_(2)
    proto = bundle.tokenizer.proto()
    proto.pieces[-1].type = proto.pieces[-1].UNUSED
    result, _ = export(replace(bundle, tokenizer=SentencePieceTokenizer(proto.SerializeToString())))
    assert_refused(result, "mel filters", "byte pieces")
