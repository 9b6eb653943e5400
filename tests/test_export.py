"""Exported models, run by the real onnx-asr and sherpa-onnx."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_asr
import pytest
import torch
from onnxruntime import InferenceSession
from onnxruntime.quantization import quantize_dynamic

from asrkit.checkpoint.card import base_in_folder
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import ModelBundle, write_model_file
from asrkit.errors import UserError
from asrkit.export.graphs import DecoderJoint, Joiner
from asrkit.export.tracing import Exported, compare
from asrkit.text.sentencepiece import SentencePieceTokenizer
from benchmarks.runtimes import clips_of, word_error_rates
from tests.export_models import BASE
from tests.helpers import MICRO, MICRO_TRANSDUCER, ROOT, assert_refused, micro_model, model_config


@pytest.mark.parametrize(
    "name", ["fastconformer_hybrid", pytest.param("parakeet_tdt_ctc", marks=pytest.mark.slow)]
)
def test_both_runtimes_score_as_asrkit_does(cli, test_data, tmp_path, name):
    model, folder = test_data / f"nemo/{name}.nemo", tmp_path / "onnx"
    result = cli("export", model, folder)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert not any(bytes(ROOT) in path.read_bytes() for path in folder.iterdir())
    clips, texts = clips_of(str(test_data / "digits/dev"), noise=1e-4)
    for head in ("transducer", "ctc"):
        rates = word_error_rates(str(model), folder, head, clips, texts)
        assert rates["onnx-asr"] == pytest.approx(rates["asrkit"], abs=0.005)
        assert rates["sherpa-onnx"] == pytest.approx(
            rates["asrkit"], abs=0.02
        )  # its features differ
    runtime = onnx_asr.load_model("nemo-conformer-ctc", folder)
    assert runtime.recognize(clips[:5]) == [runtime.recognize(clip) for clip in clips[:5]]


def stored(path, *overrides):
    tokenizer = SentencePieceTokenizer.train(["abc cab"], kind="char", size=5)
    model = micro_model(*overrides, vocabulary_size=len(tokenizer))
    config = model_config(*MICRO, *MICRO_TRANSDUCER, *overrides)
    write_model_file(ModelBundle(model, tokenizer, config), path)
    return path


@pytest.mark.parametrize(
    ("overrides", "phrases"),
    [
        ([], ["onnx-asr cannot", "mels is 16", "--runtime sherpa-onnx"]),
        (["model.features.mels=80", "encoder=streaming"], ["normalise", "--runtime sherpa-onnx"]),
        (["model.features.sample_rate=8000"], ["sample_rate is 8000", "--format nemo"]),
        (["model.transducer.joint.durations=[0,1,4]"], ["durations are [0, 1, 4]"]),
    ],
)
def test_a_model_that_a_runtime_cannot_run_is_refused(cli, tmp_path, overrides, phrases):
    model = stored(tmp_path / "model.safetensors", *overrides)
    assert_refused(cli("export", model, tmp_path / "onnx"), *phrases)
    assert [*tmp_path.iterdir()] == [model]


@pytest.mark.slow
def test_a_streaming_model_with_a_stateless_predictor_exports_for_sherpa(cli, tmp_path):
    model = stored(tmp_path / "model.safetensors", "encoder=streaming", "predictor=stateless")
    result = cli("export", model, tmp_path / "onnx", "--runtime", "sherpa-onnx")
    assert result.returncode == 0, result.stderr
    names = {"model.onnx", "encoder.onnx", "decoder.onnx", "joiner.onnx", "tokens.txt"}
    names.add("README.md")
    assert {path.name for path in (tmp_path / "onnx").iterdir()} == names
    assert_refused(cli("export", model, tmp_path / "onnx", "--runtime=sherpa-onnx"), "not an empty")


@torch.no_grad()
def test_the_comparison_notices_a_wrong_file(tmp_path):
    graph = DecoderJoint(micro_model().transducer)
    Exported(graph).write(tmp_path / "a.onnx")
    graph.joiner.joint.output.bias[0] += 0.1
    with pytest.raises(UserError, match="its outputs differ"):
        compare(graph, tmp_path / "a.onnx")


def test_both_runtimes_run_an_int8_export(cli, test_data, tmp_path):
    model, folder = tmp_path / "model.safetensors", tmp_path / "int8"
    bundle = load_bundle(test_data / "nemo/parakeet_tdt_ctc.nemo")
    write_model_file(replace(bundle, base=BASE), model)
    result = cli("export", model, folder, "--int8", "decoding.head=transducer")
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    parts = ["encoder-model", "decoder_joint-model", "encoder", "decoder", "joiner"]
    others = {"vocab.txt", "tokens.txt", "config.json", "README.md"}
    assert {path.name for path in folder.iterdir()} == {f"{x}.int8.onnx" for x in parts} | others
    assert not any(bytes(ROOT) in path.read_bytes() for path in folder.iterdir())
    assert base_in_folder(folder) == BASE
    nodes = [node.op_type for node in onnx.load(folder / "encoder.int8.onnx").graph.node]
    assert nodes.count("MatMulInteger") == 2 * 9  # each block's linear layers, and no others
    clips, texts = clips_of(str(test_data / "digits/dev"), noise=1e-4)
    rates = word_error_rates(str(model), folder, "transducer", clips, texts)
    assert rates["onnx-asr"] == pytest.approx(rates["asrkit"], abs=0.01)
    assert rates["sherpa-onnx"] == pytest.approx(rates["asrkit"], abs=0.03)


@torch.no_grad()
def test_int8_has_onnxruntimes_weights_and_a_scale_for_each_frame(tmp_path):
    graph = Joiner(micro_model().transducer)
    plain, own, reference = (tmp_path / f"{name}.onnx" for name in "abc")
    (exported := Exported(graph)).write(plain)
    exported.int8 = True
    exported.write(own)
    quantize_dynamic(plain, reference, per_channel=True, reduce_range=True)

    def matrices(path):
        tensors = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
        return sorted(x.tolist() for x in tensors if x.dtype == np.int8 and x.ndim == 2)

    assert matrices(own) == matrices(reference) != []

    inputs = graph.example(2, 1)
    inputs[0][0] *= 1000  # beside a frame that is far louder
    feed = {name: x.numpy() for name, x in zip(graph.inputs, inputs, strict=True)}
    exact, ours, theirs = (
        InferenceSession(x).run(None, feed)[0][1] for x in (plain, own, reference)
    )
    assert 10 * np.abs(ours - exact).max() < np.abs(theirs - exact).max()

    graph.joint.output.weight.mul_(-3)
    with pytest.raises(UserError, match="without --int8"):
        compare(graph, own, int8=True)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--int8", "--format", "nemo"], "--int8 is only for --format onnx"),
        (["--runtime", "onnx-asr", "--format", "transformers"], "--runtime is only for"),
        (["decoding.head=both"], "decoding.head cannot be"),
        (["decoding.beam=4"], "There is no key decoding.beam"),
        (["+trainer.precision=int8"], "There is no key trainer"),
    ],
)
def test_an_argument_without_effect_is_refused(cli, tmp_path, arguments, phrase):
    assert_refused(cli("export", "absent.nemo", tmp_path / "out", *arguments), phrase)
