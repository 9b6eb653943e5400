"""Exports, beside the files that NeMo wrote. `benchmarks.exports` has NeMo itself load them."""

import pytest

from asrkit.checkpoint.build import only_affects_training, with_defaults
from asrkit.checkpoint.load import load_bundle
from asrkit.settings import flatten
from asrkit.text.sentencepiece import SentencePieceTokenizer
from benchmarks.exports import in_asrkit, is_same_model
from tests.checkpoint.nemo_files import NemoFile
from tests.export_models import BASE, TEXTS, noises, random_bundle, stored, tokenizer_of
from tests.helpers import assert_refused

NEMO_FILES = (
    *("fastconformer_hybrid", "conformer_transducer", "parakeet_tdt_ctc", "conformer_ctc"),
    "fastconformer_streaming",
)


@pytest.mark.parametrize("name", NEMO_FILES)
def test_a_file_of_nemos_comes_back_as_it_was(cli, test_data, tmp_path, name):
    source, target = test_data / f"nemo/{name}.nemo", tmp_path / "m.nemo"
    assert cli("export", source, target).returncode == 0
    theirs, ours = NemoFile(source), NemoFile(target)
    assert ours.weights.keys() == theirs.weights.keys()
    for key, tensor in theirs.weights.items():
        assert key.endswith("num_batches_tracked") or ours.weights[key].equal(tensor), key
    before, after = flatten(theirs.config), flatten(ours.config)
    modules = ("target", "preprocessor.", "encoder.", "decoder.", "joint.", "aux_ctc.decoder.")
    shared = [key for key in before.keys() & after.keys() if key.startswith(modules)]
    assert len(shared) > 30
    assert {key: after[key] for key in shared} == {key: before[key] for key in shared}
    again = load_bundle(target)
    assert again.tokenizer.serialized == load_bundle(source).tokenizer.serialized
    assert again.base.name == name


@pytest.mark.parametrize(
    ("heads", "vocabulary", "overrides"),
    [
        ("hybrid", ("bpe", "extend"), ["encoder=streaming", "model.features.normalize=false"]),
        ("tdt", ("unigram", "extend"), ["model.transducer.joint.durations=[0,1,4]"]),
        ("transducer", ("word", "replace"), ["encoder=conformer", "++model.features.reflect=true"]),
        (
            "ctc",
            ("char", "replace"),
            [
                "++model.encoder.contexts=[[4,4]]",
                "++model.encoder.global_tokens=1",
                "++model.encoder.convolution_lookahead=2",
                "model.features.window_seconds=0.0625625",  # 1001 samples; floats make it 1000.99
            ],
        ),
    ],
)
def test_export_and_import_give_the_same_model(cli, tmp_path, heads, vocabulary, overrides):
    bundle = random_bundle(heads, *overrides, tokenizer=tokenizer_of(*vocabulary))
    result = cli("export", stored(bundle, tmp_path), tmp_path / "out", "--format", "nemo")
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert ("mirrors the audio" in result.stderr) == bundle.model.features.reflect
    assert f"license: {BASE.license}" in (tmp_path / "out/README.md").read_text()
    again = load_bundle(tmp_path / "out")
    assert is_same_model(bundle, again, TEXTS)
    assert (again.base, again.longest_training_utterance) == (BASE, 12.5)
    before, after = (flatten(with_defaults(x.config)) for x in (bundle, again))
    assert all(only_affects_training(key) for key in before if before[key] != after.get(key))
    assert in_asrkit(again, None, noises()) == in_asrkit(bundle, None, noises())


def test_one_head_of_a_hybrid(cli, tmp_path):
    model, target = stored(bundle := random_bundle(), tmp_path), tmp_path / "new/ctc.nemo"
    assert cli("export", model, "decoding.head=ctc", target).returncode == 0
    assert NemoFile(target).config["target"].endswith(".EncDecCTCModelBPE")
    assert BASE.name.encode() in NemoFile(target).members["./README.md"]
    assert in_asrkit(load_bundle(target), None, noises()) == in_asrkit(bundle, "ctc", noises())
    written = target.read_bytes()
    assert_refused(cli("export", model, target), "exists already")
    assert_refused(cli("export", target, tmp_path / "b.nemo", "decoding.head=transducer"), "has no")
    assert target.read_bytes() == written


@pytest.mark.parametrize(
    ("overrides", "pieces", "phrases"),
    [
        (["encoder=streaming"], [], ["features.normalize is fixed", "with asrkit itself"]),
        (["predictor=stateless"], [], ["StatelessPredictor", "decoding.head=ctc"]),
        (["++model.encoder.contexts=[[4,2]]", "++model.encoder.global_tokens=1"], [], ["global"]),
        ([], ["${a}"], ["its piece '${a}'", "--format transformers"]),
    ],
)
def test_what_the_format_cannot_hold_is_refused(cli, tmp_path, overrides, pieces, phrases):
    tokenizer = SentencePieceTokenizer.train(["abc"], kind="char", size=1, pieces=pieces)
    model = stored(random_bundle("hybrid", *overrides, tokenizer=tokenizer), tmp_path)
    assert_refused(cli("export", model, tmp_path / "m.nemo"), "NeMo cannot hold", *phrases)
    assert [*tmp_path.iterdir()] == [model]
