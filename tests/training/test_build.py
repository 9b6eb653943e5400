"""`asrkit.build`'s module and data under a stock Trainer."""

import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet, Recording, load_kaldi_data_dir
from lhotse.cut import MixedCut
from lhotse.dataset import DynamicBucketingSampler, SimpleCutSampler
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, StochasticWeightAveraging
from torch.utils.data import DataLoader

import asrkit
from asrkit.checkpoint.load import load_bundle
from asrkit.data.dataset import collate
from asrkit.training.datamodule import warn_if_unsharded
from tests.helpers import MICRO, MICRO_TRANSDUCER
from tests.processes import Launched
from tests.training.test_callbacks import Seen

pytestmark = pytest.mark.filterwarnings(
    "ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning"
)
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
BARE = QUIET | {"logger": False, "enable_checkpointing": False}


@pytest.fixture
def overrides(speech):
    own = [key for key in MICRO if not key.startswith("trainer.")]
    return [*own, *MICRO_TRANSDUCER, f"data.train={speech}", f"data.val={speech}"]


def weights(path):
    return load_bundle(path).model.state_dict()


def test_a_stock_trainer_takes_the_steps_that_a_run_does(overrides, tmp_path):
    overrides += ["ema.decay=0.5"]
    run = asrkit.train([*overrides, "trainer.max_steps=9", f"run_dir={tmp_path / 'run'}"])
    module, data = asrkit.build(overrides)
    trainer = Trainer(max_steps=9, gradient_clip_val=1.0, default_root_dir=tmp_path, **QUIET)
    trainer.fit(module, data)
    module.save(tmp_path / "new folder/model.safetensors")
    assert trainer.current_epoch >= 1
    expected = weights(run.run_dir / "last.safetensors")
    actual = weights(tmp_path / "new folder/model.safetensors")
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    [scores] = trainer.validate(module, data, verbose=False)
    assert scores["val/loss"] == pytest.approx(run.metrics["val/loss"])
    assert "convolution_norm" in next(tmp_path.rglob("hparams.yaml")).read_text()


def test_a_stock_trainer_resumes_from_its_own_checkpoint(overrides, pretrained, tmp_path):
    keys = [key for key in overrides if key.startswith(("data.", "loss."))]
    keys += ["finetune.lora_rank=2", "schedule=noam", "schedule.warmup=2", "ema.decay=0.5"]

    def fit(epochs, checkpoint=None):
        # A copy, as ddp_spawn makes.
        module, data = pickle.loads(pickle.dumps(asrkit.build(keys, model=pretrained)))
        (trainer := Trainer(max_epochs=epochs, **BARE)).fit(module, data, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module.state_dict()

    fit(1)
    torch.testing.assert_close(fit(2, tmp_path / "1.ckpt"), fit(2), atol=0, rtol=0)


def test_stock_ddp_shards_the_planned_epoch_once_and_agrees_on_the_metrics(overrides, tmp_path):
    def work():
        module, data = asrkit.build(overrides)
        callbacks = [seen := Seen(), EarlyStopping("val/wer", patience=0, min_delta=9)]
        sharing = []
        callbacks += [
            LambdaCallback(on_train_end=lambda *_: sharing.append(module.optimizer.ranks))
        ]
        trainer = Trainer(max_epochs=1, devices=2, strategy="ddp", callbacks=callbacks, **BARE)
        trainer.fit(module, data)
        assert (len(sharing[0]), module.optimizer.ranks) == (2, None)
        logged = {
            name: float(trainer.callback_metrics[name]) for name in ("val/loss", "train/loss")
        }
        ids = [name for batch in seen.ids for name in batch]
        (tmp_path / f"{trainer.global_rank}.json").write_text(json.dumps([ids, logged]))
        # No utterance is readable on rank 1, and rank 0 must not wait for it.
        batch = collate([], {0: "bad"}) if trainer.global_rank else module.latest_batch
        Trainer(max_steps=2, devices=2, strategy="ddp", **BARE).fit(module, iter([batch] * 2))

    with Launched(work, tmp_path / "output", 2) as job:
        assert job.codes() == [0, 0], job.output
    (first, own), (second, other) = (json.loads((tmp_path / f"{n}.json").read_text()) for n in "01")
    assert len(first + second) == len({*first, *second}) == 30
    assert own == other


def test_what_a_stock_trainer_cannot_do_is_said(overrides, speech, capfd, caplog):
    with pytest.raises(asrkit.UserError, match=r"auto needs asrkit\.train"):
        asrkit.build([*overrides, "data.batch_duration=auto"])
    module, data = asrkit.build([*overrides[:-1], "trainer.precision=bf16-mixed"])
    assert "ignores them: trainer.precision." in capfd.readouterr().err
    batch = next(iter(data.train_dataloader()))
    with pytest.raises(asrkit.UserError, match="Give the Trainer max_steps"):
        Trainer(max_epochs=1, **BARE).fit(module, iter([batch]))
    with pytest.raises(asrkit.UserError, match="yields a Tensor"):
        Trainer(max_steps=1, **BARE).fit(module, DataLoader([torch.zeros(3)]))
    with pytest.raises(asrkit.UserError, match="weights stay in 32 bits"):
        Trainer(max_steps=1, precision="bf16-true", **BARE).fit(module, data)
    sampler = SimpleCutSampler(CutSet(), max_duration=1, rank=0, world_size=1)
    warn_if_unsharded(
        SimpleNamespace(
            train_dataloader=DataLoader([], sampler=sampler), global_rank=1, world_size=2
        )
    )
    assert "Give it rank=trainer.global_rank" in caplog.text + capfd.readouterr().err
    (trainer := Trainer(max_steps=2, **BARE)).fit(module, data)  # which has no validation set
    assert trainer.global_step == 2


def test_a_scheduler_that_a_callback_adds_takes_over_the_rate(overrides):
    module, data = asrkit.build(overrides[:-1])
    averaging = StochasticWeightAveraging(0.007, swa_epoch_start=1, annealing_epochs=1)
    trainer = Trainer(max_epochs=2, limit_train_batches=1, callbacks=[averaging], **BARE)
    trainer.fit(module, data)
    assert trainer.callback_metrics["lr"] == pytest.approx(0.007)


@pytest.mark.slow
def test_lhotses_sampler_over_mixed_and_padded_cuts_learns_the_digits(
    cli, test_data, tmp_path, monkeypatch
):
    digits = test_data / "digits"
    monkeypatch.chdir(digits / "train")  # where lhotse looks for the audio of wav.scp
    recordings, supervisions, _ = load_kaldi_data_dir(digits / "train", 8000)
    cuts = CutSet.from_manifests(recordings, supervisions).trim_to_supervisions().to_eager()
    noise = np.random.default_rng(0).normal(0, 0.1, 80000)
    soundfile.write(tmp_path / "noise.wav", noise, 8000)
    noises = CutSet.from_cuts([Recording.from_file(tmp_path / "noise.wav").to_cut()])
    cuts = cuts.mix(noises, snr=(20, 40), mix_prob=0.5, seed=0).pad(duration=1.5).to_eager()
    assert sum(isinstance(cut, MixedCut) for cut in cuts) > len(cuts) / 2
    module, data = asrkit.build(
        ["experiment=digits", "heads=ctc", f"data.train={digits}/train", f"data.val={digits}/dev"]
    )
    sampler = DynamicBucketingSampler(cuts, max_duration=20, num_buckets=5, shuffle=True)
    dataset = asrkit.data.CutDataset(module.tokenizer, sample_rate=8000)
    data.train_on(DataLoader(dataset, sampler=sampler, batch_size=None))
    trainer = Trainer(max_steps=300, gradient_clip_val=1.0, limit_val_batches=0, **BARE)
    trainer.fit(module, data)
    module.save(tmp_path / "model.safetensors")
    result = cli("evaluate", tmp_path / "model.safetensors", digits / "dev", "--json")
    assert json.loads(result.stdout)["wer"] < 0.15
