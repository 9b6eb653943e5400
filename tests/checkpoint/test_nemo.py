import os

import pytest
import torch

import asrkit
from asrkit.checkpoint.load import load_bundle
from asrkit.text.sentencepiece import SentencePieceTokenizer
from tests.checkpoint.hub_server import serve
from tests.checkpoint.nemo_files import NemoFile
from tests.helpers import assert_refused, run_process


@pytest.fixture
def original(test_data):
    return test_data / "nemo/fastconformer_hybrid.nemo"


@pytest.fixture
def nemo(original):
    return NemoFile(original)


@pytest.fixture
def refused(cli, speech):
    return lambda path, *phrases: assert_refused(cli("transcribe", path, speech), path, *phrases)


def assert_same_weights(first, second):
    one, other = (load_bundle(path).model.state_dict() for path in (first, second))
    assert all(one[name].equal(other[name]) for name in one | other)


def test_an_old_gzipped_file_gets_the_older_features(nemo, original, tmp_path):
    member = nemo.config["tokenizer"].pop("model_path").removeprefix("nemo:")
    nemo.members["tokenizer.model"] = nemo.members.pop(f"./{member}")
    old = nemo.set("nemo_version", "1.6.0rc0").write(tmp_path / "old.nemo", "w:gz")
    assert_same_weights(old, original)
    assert load_bundle(old).model.features.reflect
    for version, is_old in {"2.4.1": True, "2.5.0rc0": False, "2.10.0": False}.items():
        path = nemo.set("nemo_version", version).write(tmp_path / "m.nemo")
        assert load_bundle(path).model.features.reflect == is_old


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("target", "os.system"),
        ("target", "nemo.collections.asr.models.EncDecSpeakerLabelModel"),
        ("encoder._target_", "mine.ConformerEncoder"),
        ("aux_ctc.decoder._target_", "nemo.collections.asr.modules.LSTMDecoder"),
        ("encoder.self_attention_model", "abs_pos"),
        ("encoder.subsampling", "vggnet"),
        ("encoder.conv_norm_type", "group_norm4"),
        ("encoder.reduction", "pooling"),
        ("encoder.att_context_style", "not_yet_invented"),
        ("encoder.not_yet_invented", 1),
        ("preprocessor.normalize", "all_features"),
        ("preprocessor.n_fft", 1024),
        ("preprocessor.mag_power", 1.0),
        ("decoder.blank_as_pad", False),
        ("joint.num_extra_outputs", 3),
        ("tokenizer.type", "wpe"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(nemo, refused, tmp_path, key, value):
    refused(nemo.set(key, value).write(tmp_path / "m.nemo"), f"{key} is {value}")


def test_an_interpolation_in_the_config_is_not_resolved(nemo, refused, tmp_path):
    path = nemo.set("encoder.d_model", "${oc.env:HOME}").write(tmp_path / "m.nemo")
    refused(path, "encoder.d_model is '${oc.env:HOME}'")


def test_training_options_that_are_not_taken_over_are_named(nemo, cli, speech, tmp_path):
    nemo.set("encoder.stochastic_depth_drop_prob", 0.1).set("aux_ctc.ctc_loss_weight", 0.5)
    places = f"data.train={speech}", f"data.val={speech}", f"run_dir={tmp_path / 'run'}"
    keys = "trainer.max_steps=0", "loss.backend=torch"
    result = cli("finetune", nemo.write(tmp_path / "m.nemo"), *places, *keys)
    assert "ctc_loss_weight=0.5, encoder.stochastic_depth_drop_prob" in result.stderr


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("encoder.d_model", 10**30),
        ("preprocessor.window_size", 1e308),
        ("spec_augment.time_masks", 10**9),
    ],
)
def test_absurd_sizes(nemo, refused, tmp_path, key, value):
    refused(nemo.set(key, value).write(tmp_path / "m.nemo"))


def test_files_that_would_take_endless_memory(nemo, refused, tmp_path):
    nemo.weights["view"] = torch.zeros(1).expand(10**6, 10**6)
    refused(nemo.write(tmp_path / "m.nemo"), "claim more numbers")
    nested = [1]
    for _ in range(30):
        nested = [nested, nested]
    refused(nemo.set("encoder.dropout", nested).write(tmp_path / "m.nemo"), "aliases")


def test_no_space_is_written_before_a_closing_mark_as_in_nemo(original):
    tokenizer = load_bundle(original).tokenizer
    assert tokenizer.attaches_punctuation
    assert tokenizer.decode(tokenizer.encode("get 'em")) == "get 'em"
    marked = SentencePieceTokenizer.train(["¿a? ¡b! .5,"], kind="char", size=1)
    marked = marked.attaching_punctuation()
    assert marked.decode(marked.encode("¿a ? ¡b ! a , .5")) == "¿a? ¡b! a, .5"
    own = SentencePieceTokenizer.train(["one ? two"], kind="char", size=1)
    assert own.decode(own.encode("one ? two")) == "one ? two"


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("fraction", [0, 0.001, 0.5, 0.85])
def test_a_truncated_archive(nemo, refused, tmp_path, mode, fraction):
    path = nemo.write(tmp_path / "m.nemo", mode)
    os.truncate(path, int(fraction * path.stat().st_size))
    refused(path, "truncated")


def test_a_missing_tokenizer(nemo, refused, tmp_path):
    nemo.members.clear()
    refused(nemo.write(tmp_path / "m.nemo"), "its tokenizer", "is not in the archive")


def test_every_tensor_is_accounted_for(nemo, refused, tmp_path):
    name, path = "encoder.layers.1.self_attn.linear_k.weight", tmp_path / "m.nemo"
    tensor = nemo.weights.pop(name)
    refused(nemo.write(path), f"{name} is missing")
    nemo.weights[name] = tensor.reshape(40, -1)
    refused(nemo.write(path), f"{name} has shape (40, 160)")
    nemo.weights |= {name: tensor, "encoder.adapter.weight": tensor}
    refused(nemo.write(path), "nothing takes tensor encoder.adapter.weight")


def test_a_pickle_that_names_a_function_runs_nothing(nemo, refused, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    nemo.weights["trap"] = Trap()
    refused(nemo.write(tmp_path / "m.nemo"), "pickle", "mkdir")
    assert not (tmp_path / "made").exists()


def test_a_vocabulary_of_characters(test_data, tmp_path):
    """The same weights, with a character in place of each piece."""
    original = test_data / "nemo/conformer_ctc.nemo"
    labels = [" ", *map(chr, range(0x430, 0x430 + 35))]
    nemo = NemoFile(original).set("target", "nemo.collections.asr.models.ctc_models.EncDecCTCModel")
    nemo.set("decoder.vocabulary", labels).members.clear()
    pieces, characters = map(asrkit.load, (original, nemo.write(tmp_path / "m.nemo")))
    [decoded], [spelt] = (r.transcribe(test_data / "digits/dev")[:1] for r in (pieces, characters))
    tokens = pieces.bundle.tokenizer.encode(decoded.text)
    assert spelt.text == "".join(labels[token] for token in tokens) != ""
    assert characters.bundle.tokenizer.encode("ба в") == [2, 1, 0, 3]


@pytest.fixture
def hub(original, tmp_path):
    files = {"other.nemo": original.read_bytes(), "model.safetensors": b"another library's"}
    with serve({"acme/digits": files}, tmp_path / "hf") as served:
        yield served


@pytest.mark.slow
def test_a_hugging_face_id(hub, test_data, tmp_path):
    variables, asked = hub
    data = test_data / "digits/dev"
    for more in ({}, {"HF_HUB_OFFLINE": "1"}):
        result = run_process("evaluate", "acme/digits", data, **variables | more)
        assert "WER 1.67%" in result.stdout, result.stderr
    assert not any(path.endswith("model.safetensors") for _, path in asked)
    assert_refused(run_process("evaluate", "acme/absent", data, **variables), "Hugging Face")
    (tmp_path / "runs").mkdir()
    asked.clear()
    slip = run_process("evaluate", "runs/frist", data, cwd=tmp_path, **variables)
    assert_refused(slip, "No such file")
    assert not asked
