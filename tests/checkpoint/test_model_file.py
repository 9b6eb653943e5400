import json
import os
import sys

import pytest
import safetensors.torch
import torch

import asrkit
from asrkit.checkpoint.build import build_model
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import ModelBundle, write_model_file
from asrkit.checkpoint.run_checkpoint import RunCheckpoint, write_run_checkpoint
from asrkit.text.sentencepiece import SentencePieceTokenizer
from asrkit.types import Padded
from tests.helpers import MICRO, MICRO_TRANSDUCER, assert_refused, model_config, run_process


@pytest.fixture(scope="module")
def bundle():
    tokenizer = SentencePieceTokenizer.train(["one two three"], kind="char", size=1)
    config = model_config(*MICRO, *MICRO_TRANSDUCER)
    return ModelBundle(
        build_model(config, len(tokenizer), trust_code=False).eval(), tokenizer, config
    )


def write_edited(bundle, path, edit):
    header, tensors = bundle.pack()
    edit(header := json.loads(header), tensors)
    safetensors.torch.save_file(tensors, path, {"asrkit": json.dumps(header)})
    return path


@pytest.mark.parametrize("name", ["model.safetensors", "epoch=3.ckpt"])
def test_a_stored_model_is_the_same_model(bundle, tmp_path, name):
    if name.endswith(".ckpt"):
        write_run_checkpoint(RunCheckpoint(bundle, {}), tmp_path / name)
    else:
        write_model_file(bundle, tmp_path / name)
    loaded, audio = load_bundle(tmp_path / name), Padded.stack([torch.randn(4000)])
    (tmp_path / name).write_bytes(b"")  # the model no longer needs its file
    assert torch.equal(loaded.model(audio).values, bundle.model(audio).values)
    assert loaded.tokenizer.serialized == bundle.tokenizer.serialized
    assert loaded.pack()[0] == bundle.pack()[0]


@pytest.mark.parametrize(
    ("edit", "phrase"),
    [
        (lambda h, t: h.update(format_version=3), "Upgrade asrkit"),
        (lambda h, t: h.update(format_version="1"), "damaged"),
        (lambda h, t: h.pop("model"), "has no 'model'"),
        (lambda h, t: t.pop("ctc.output.bias"), "ctc.output.bias"),
        (lambda h, t: t.update(stray=torch.ones(1)), "stray"),
        (lambda h, t: t.update(tokenizer=torch.ones(9, dtype=torch.uint8)), "SentencePiece"),
        (lambda h, t: h["model"]["encoder"].update(dim=2**20), "shape"),
        (lambda h, t: h["model"]["encoder"].update(layers=10**9), "layers"),
        (lambda h, t: h["model"]["encoder"].update(dim="${oc.env:HOME}"), "'${oc.env:HOME}'"),
        (lambda h, t: h["model"]["ctc"].update(_target_="os.getcwd"), "--trust-code"),
        (
            lambda h, t: h["model"]["ctc"].update(_target_="asrkit.files.write_text"),
            "no model part",
        ),
        (lambda h, t: h["model"]["ctc"].update(_target_="asrkit.nn.Padded"), "no model part"),
    ],
)
def test_a_file_with_wrong_content_is_refused(cli, bundle, speech, tmp_path, edit, phrase):
    path = write_edited(bundle, tmp_path / "model.safetensors", edit)
    assert_refused(cli("evaluate", path, speech), path, phrase)


@pytest.mark.parametrize("kept", [0, 5, 100, -100, -1])
def test_a_truncated_file_is_refused(cli, bundle, speech, tmp_path, kept):
    write_model_file(bundle, tmp_path / "a.safetensors")
    write_run_checkpoint(RunCheckpoint(bundle, {}), tmp_path / "a.ckpt")
    for path in list(tmp_path.iterdir()):
        path.write_bytes(path.read_bytes()[:kept])
        assert_refused(cli("evaluate", path, speech), path, "truncated")


def test_other_peoples_files_are_refused_and_run_nothing(cli, speech, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    safetensors.torch.save_file({"weight": torch.ones(2)}, tmp_path / "other.safetensors")
    torch.save({"state_dict": {}}, tmp_path / "other.ckpt")
    torch.save(MakesAFolder(), tmp_path / "code.ckpt")
    for path in list(tmp_path.iterdir()):
        assert_refused(cli("transcribe", path, speech), path, "not written by asrkit")
    assert not (tmp_path / "made").exists()
    torch.save({"asrkit_checkpoint_version": 3}, tmp_path / "newer.ckpt")
    assert_refused(cli("transcribe", tmp_path / "newer.ckpt", speech), "Upgrade asrkit")
    assert_refused(cli("transcribe", speech, speech), "not asrkit's")
    assert_refused(cli("transcribe", tmp_path, speech), "holds no best.safetensors")
    with pytest.raises(asrkit.UserError, match="No such file"):
        asrkit.load(tmp_path / "absent.safetensors")


@pytest.mark.slow
def test_a_users_own_class_trains_and_loads_only_with_trust(train_arguments, speech, tmp_path):
    (tmp_path / "mine.py").write_text("import asrkit.nn\nclass Head(asrkit.nn.CtcHead): ...\n")
    own = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    trained = run_process(*train_arguments("model.ctc._target_=mine.Head"), **own)
    assert trained.returncode == 0, trained.stderr
    assert_refused(run_process("evaluate", tmp_path / "run", speech, **own), "mine.Head")
    assert "WER" in run_process("evaluate", tmp_path / "run", speech, "--trust-code", **own).stdout
