"""The head that validated better is a model's default, and deletions get advice."""

import json
from dataclasses import replace

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback

import asrkit
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import write_model_file
from asrkit.config.run import run_config
from asrkit.distributed.collectives import Ranks
from asrkit.metrics.tasks import NO_PAIR
from asrkit.training.callbacks.best_models import BestModels
from asrkit.training.config import RunConfig
from asrkit.training.validation.advice import mostly_deletions
from asrkit.training.validation.heads import better_head
from asrkit.training.validation.scorer import Scorer
from asrkit.training.validation.scoring import ValidationScoring
from tests.helpers import assert_refused

SAID = "turn on the kitchen light"


def parsed(*keys):
    return RunConfig.parse(run_config("train", ["data.train=a", "data.val=b", "run_dir=c", *keys]))


def scored(model, transducer, ctc):
    scorer = Scorer(load_bundle(model), ["transducer", "ctc"])
    scorer.count("transducer", [(NO_PAIR, SAID, transducer)])
    scorer.count("ctc", [(NO_PAIR, SAID, ctc)])
    return {"dev": scorer}


@pytest.mark.parametrize(
    ("transducer", "ctc", "expected"),
    [
        (SAID, SAID, None),
        ("turn on the light", SAID, "ctc"),
        ("turn on the light", "turn an tha kitchen light", None),  # by WER, and not by CER
        ("turn", "tur an tha kitchin lite", "ctc"),  # by CER, where most words are wrong
    ],
)
def test_the_better_head(pretrained, transducer, ctc, expected):
    assert better_head(scored(pretrained, transducer, ctc)) == expected


def test_a_step_that_misspells_every_word_beats_one_that_writes_nothing(pretrained):
    models = BestModels(None, 4, Ranks(), ValidationScoring(parsed().scoring), {})
    texts = ["turn on the light", "tur an tha kit chin lite", "", "turn"]
    for step, text in enumerate(texts):
        models.validations.add(step, models.scores(scored(pretrained, text, "")), keep=4)
    assert [entry["step"] for entry in models.validations.ranking] == [0, 1, 3, 2]


def test_each_file_of_a_run_decodes_with_it(cli, demo, tmp_path):
    folder, run_dir = demo[0], tmp_path / "run"
    dev = folder / "demo-data/dev.jsonl"

    def spoil(trainer, module):
        with torch.no_grad():
            module.model.transducer.joint.output.bias[-1] += 50

    keys = {"data.train": dev, "data.val": dev, "run_dir": run_dir, "trainer.max_steps": 1}
    keys |= {"data.num_workers": 0, "data.batch_duration": 12, "loss.backend": "torch"}
    run = asrkit.finetune(folder / "run", keys, callbacks=[LambdaCallback(on_train_start=spoil)])
    assert run.metrics["val/wer"] == run.metrics["val/dev/ctc_wer"] < 0.5
    last = run_dir / "last.ckpt"
    assert cli("average", last, last, "-o", run_dir / "mean.safetensors").returncode == 0
    for name in ("last.safetensors", "last.ckpt", "mean.safetensors"):
        result = json.loads(cli("evaluate", run_dir / name, dev, "--json").stdout)
        assert (result["head"], result["wer"]) == ("ctc", pytest.approx(run.metrics["val/wer"]))
    asked = cli("evaluate", run_dir / "last.ckpt", dev, "--json", "decoding.head=transducer")
    assert json.loads(asked.stdout)["wer"] == 1
    exported = cli("export", run_dir / "last.ckpt", tmp_path / "model.nemo")
    assert "pass decoding.head=ctc" in exported.stderr


def test_a_file_that_names_a_head_which_it_lacks_is_refused(cli, pretrained, speech, tmp_path):
    path = tmp_path / "model.safetensors"
    write_model_file(replace(load_bundle(pretrained), default_head="attention"), path)
    assert_refused(cli("transcribe", path, speech), path, "no attention head")


def test_advice_on_deletions_names_only_what_the_run_has_not_tried(pretrained):
    def advice(transducer, *keys, step=500):
        return mostly_deletions(scored(pretrained, transducer, SAID), step, parsed(*keys))

    usual = advice("turn light")
    assert "100% of the transducer head's character errors" in usual
    assert "tokenizer.kind=char" in usual
    assert "tokenizer" not in advice("turn light", "tokenizer.kind=char")
    assert advice("turn an tha kitchin lite") is None
    assert advice("") is None  # which has a warning of its own
    assert advice("turn light", step=4) is None


def test_a_run_that_ends_with_mostly_deletions_says_so(demo, tmp_path):
    dev = demo[0] / "demo-data/dev.jsonl"

    def favour_blank(trainer, module):
        with torch.no_grad():
            module.model.ctc.output.bias[-1] += 6

    keys = {"data.train": dev, "data.val": dev, "run_dir": tmp_path, "trainer.max_steps": 50}
    keys |= {"data.num_workers": 0, "data.batch_duration": 4, "loss.backend": "torch"}
    keys |= {"trainer.val_check_interval": 50}
    asrkit.finetune(
        demo[0] / "run", keys, callbacks=[LambdaCallback(on_validation_start=favour_blank)]
    )
    assert "The errors are mostly deletions" in (tmp_path / "train.log").read_text()
