"""A fine-tune holds its model once, and writes nothing twice."""

import errno
import os
from pathlib import Path

import pytest
import torch

from asrkit.checkpoint import run_checkpoint, tensor_file
from asrkit.checkpoint.load import load_bundle
from asrkit.files import link_file, write_text
from asrkit.nn.lora import FrozenLinear
from asrkit.training import run
from tests.helpers import saved_state, snapshot
from tests.training.test_finetune import changed

LORA = "finetune.lora_rank=2", "schedule=noam", "schedule.warmup=2"


@pytest.fixture
def runs(monkeypatch):
    """Each `Run` that gets as far as training, and the storages of its pretrained model."""
    seen, fit = [], run.Run.fit

    def note_and_fit(self, stack):
        seen.append((self, self.pretrained and storages(self.pretrained.model)))
        fit(self, stack)

    monkeypatch.setattr(run.Run, "fit", note_and_fit)
    return seen


@pytest.fixture
def writes(monkeypatch):
    """The names of the model files and checkpoints that are written, in order."""
    names, fsync = [], os.fsync

    def note_and_sync(descriptor):
        name = Path(f"/proc/self/fd/{descriptor}").readlink().name[1:].rsplit(".", 2)[0]
        if name.endswith((".ckpt", ".safetensors")):
            names.append(name)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note_and_sync)
    return names


def storages(model):
    return {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}


def test_each_model_is_written_once_and_a_link_outlives_later_writes(finetune, writes, tmp_path):
    folder = tmp_path / "run"
    last = finetune(*LORA, "trainer.max_steps=3")
    assert (last.step, last.base.name) == (3, "someone/micro")
    assert writes == [
        "last.ckpt",
        "step-0000000.safetensors",
        "step-0000003.safetensors",
        "last.ckpt",
    ]
    third = folder / "top/step-0000003.safetensors"
    assert (folder / "last.safetensors").samefile(third)
    best = load_bundle(folder).step
    assert (folder / "best.safetensors").samefile(folder / f"top/step-{best:07}.safetensors")
    before = third.read_bytes()
    finetune(*LORA, "trainer.max_steps=3")
    assert len(writes) == 4
    assert finetune(*LORA, "trainer.max_steps=4").step == 4
    assert third.read_bytes() == before != (folder / "last.safetensors").read_bytes()


def test_without_top_the_last_model_links_to_the_best(train, writes, tmp_path):
    train("checkpoint.keep_best=0", "trainer.max_steps=2")
    assert writes == ["last.ckpt", "best.safetensors", "last.ckpt"]
    assert (tmp_path / "run/last.safetensors").samefile(tmp_path / "run/best.safetensors")


@pytest.mark.parametrize("has_links", [True, False])
def test_a_linked_file_can_be_replaced_alone(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    source, link = tmp_path / "source", tmp_path / "link"
    write_text(source, "first")
    for _ in range(2):
        link_file(source, link)
    assert link.samefile(source) == has_links
    write_text(source, "second")
    assert snapshot(tmp_path) == {source: b"second", link: b"first"}


def test_the_run_trains_the_tensors_that_were_read_and_copies_none(finetune, runs, new_letter):
    finetune(*new_letter, "finetune.reset=[transducer.joint]", "trainer.max_steps=1")
    [(made, read)] = runs
    own = storages(made.module.model)
    new = {name.rpartition(".")[0] for name in read if own[name] != read[name]}
    joint = {f"transducer.joint.{x}" for x in ("output", "project_encoder", "project_predictor")}
    assert new == {*joint, "ctc.output", "transducer.predictor.embedding"}


@pytest.mark.parametrize(
    ("keys", "recomputes"),
    [([], False), (LORA, True), ([*LORA, "speed.activation_checkpointing=false"], False)],
)
def test_lora_recomputes_activations_unless_told_not_to(finetune, runs, keys, recomputes):
    finetune(*keys, "trainer.max_steps=0", "trainer.limit_val_batches=0")
    assert runs[0][0].config.speed.activation_checkpointing == recomputes


def test_a_mapped_model_trains_without_changing_its_file(
    finetune, pretrained, monkeypatch, tmp_path
):
    before = pretrained.read_bytes()
    finetune(*LORA, "trainer.max_steps=2")
    for module in (tensor_file, run_checkpoint):
        monkeypatch.setattr(module, "SMALLEST_MAPPED", 0)
    checkpoint = (tmp_path / "run/last.ckpt").read_bytes()
    assert not changed(tmp_path / "run/last.safetensors", load_bundle(tmp_path / "run/last.ckpt"))
    assert (tmp_path / "run/last.ckpt").read_bytes() == checkpoint
    finetune(f"run_dir={tmp_path / 'mapped'}", "trainer.max_steps=2")
    assert changed(pretrained, load_bundle(tmp_path / "mapped/last.safetensors"))
    assert not changed(pretrained, load_bundle(tmp_path / "mapped/top/step-0000000.safetensors"))
    assert pretrained.read_bytes() == before


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_the_frozen_base_has_16_bits_and_is_saved_once_in_32(
    finetune, pretrained, runs, monkeypatch, tmp_path, precision
):
    keys = *LORA, "finetune.lora_layers=[*.attention]", f"trainer.precision={precision}"
    keys += "ema.decay=0.5", "monitor.train_wer_every_n_steps=1", "trainer.limit_val_batches=1"
    keys += ("data.batch_duration=4",)
    finetune(*keys, "trainer.max_steps=2")
    tuned = finetune(*keys, "trainer.max_steps=4")
    module = runs[-1][0].module
    trained, averaged = (
        [part for part in bundle.model.modules() if isinstance(part, FrozenLinear)]
        for bundle in (module.bundle, module.eval_bundle)
    )
    assert len(trained) == 10
    for layer, average in zip(trained, averaged, strict=True):
        assert (layer.weight.element_size(), layer.weight is average.weight) == (2, True)
    assert not any("feed_forward" in name for name in changed(pretrained, tuned))
    name = "encoder.blocks.0.attention.output"
    stored = torch.load(tmp_path / "run/last.ckpt", weights_only=True)["tensors"][f"{name}.weight"]
    assert stored.equal(load_bundle(pretrained).model.get_parameter(f"{name}.weight"))
    state = saved_state(tmp_path / "run")
    assert state["lora"][name].keys() == {"up", "down", "scale"}
    assert f"{name}.weight" not in state["unaveraged"]
    # The reference never stops, and leaves the casts to autocast.
    monkeypatch.setattr("asrkit.training.module.cast_frozen_weights", lambda *_: None)
    finetune(*keys, "trainer.max_steps=4", f"run_dir={tmp_path / 'plain'}")
    assert not changed(tmp_path / "plain/last.safetensors", tuned)
