"""The defaults that follow the corpus."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
import yaml

import asrkit
from asrkit.checkpoint.load import load_bundle
from asrkit.config.given import Given
from asrkit.config.run import compose_run, run_config
from asrkit.export.formats import FORMATS, fit
from asrkit.settings import flatten
from asrkit.training.config import RunConfig
from asrkit.training.defaults.choosing import follow_corpus
from asrkit.training.defaults.speech import Speech
from asrkit.training.initial_model import open_corpora
from tests.helpers import assert_refused, read_rows, write_rows

NATURAL = {"hours": 4, "fast_rate": 18, "alphabet": 30, "different_words": 7000, "new_words": 0.1}
NATURAL |= {"mean_duration": 7, "new_characters": 0.0}
CLOSED = {"hours": 0.5, "mean_duration": 2, "different_words": 10, "new_words": 0.0}
HAN = {"alphabet": 3000, "fast_rate": 6}
SUBSAMPLING, EPOCHS = "model.encoder.subsampling", "trainer.max_epochs"
DROPOUT, SPEEDS = "model.encoder.dropout", "data.augment.speeds"


def chosen(*overrides, device="cpu", **speech):
    composed = compose_run("train", ["data.train=/a", "data.val=/b", "run_dir=/c", *overrides])
    asked, given = run_config("train", composed), Given.of("train", composed)
    result = follow_corpus(asked, given, Speech(**NATURAL | speech), torch.device(device))
    RunConfig.parse(result.config)
    return SimpleNamespace(keys=flatten(result.config), asked=flatten(asked), **result._asdict())


@pytest.mark.parametrize(
    ("speech", "expected"),
    [
        ({}, {"tokenizer.kind": "char", SUBSAMPLING: 4, "model.encoder.dim": 96, EPOCHS: 50}),
        (CLOSED, {"tokenizer.kind": "word", EPOCHS: 200, "data.augment.join_share": 0.3}),
        (CLOSED | {"new_words": 0.5}, {"tokenizer.kind": "char"}),  # a few minutes of any speech
        ({"hours": 1}, {"optim.weight_decay": 0.2, DROPOUT: 0.05, SPEEDS: [0.9, 1.0, 1.1]}),
        ({"hours": 4}, {"optim.weight_decay": 0.02, DROPOUT: 0.0, SPEEDS: [1.0]}),
        ({"fast_rate": 24}, {"tokenizer.kind": "char", SUBSAMPLING: 2}),
        (HAN, {"tokenizer.kind": "char", SUBSAMPLING: 8}),
        (HAN | {"fast_rate": 10, "hours": 900}, {"tokenizer.kind": "char", SUBSAMPLING: 4}),
        ({"hours": 30}, {"model.encoder.dim": 176, "data.batch_duration": 120, "optim.lr": 0.002}),
        ({"hours": 200}, {"tokenizer.size": 500, SUBSAMPLING: 8, "model.encoder.dim": 256}),
        ({"hours": 900}, {"tokenizer.size": 1024, "model.augment.time_masks": 10}),
    ],
)
def test_the_corpus_decides(speech, expected):
    assert chosen(device="cuda", **speech).keys.items() >= expected.items()


def test_a_cpu_gets_a_model_that_it_can_train():
    assert chosen(hours=900).keys["model.encoder.dim"] == 96


@pytest.mark.parametrize("speech", [{}, CLOSED, {"hours": 900}])
def test_a_given_key_wins_even_with_the_value_that_its_file_has(speech):
    free = chosen(device="cuda", **speech)
    changed = [key for key, value in free.keys.items() if value != free.asked[key]]
    assert len(changed) > 8
    for key in changed:
        result = chosen(f"{key}={json.dumps(free.asked[key])}", device="cuda", **speech)
        assert result.keys[key] == free.asked[key]
        assert not any(key in choice.values for choice in result.choices)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["size=small"], {"model.encoder.dim": 176, EPOCHS: 100, "optim.lr": 0.002}),
        (["size=small"], {DROPOUT: 0.05, SPEEDS: [0.9, 1.0, 1.1]}),
        (["model.encoder.dim=256"], {"model.encoder.layers": 16}),
        (["trainer.max_steps=9"], {EPOCHS: None}),
        (["tokenizer.size=300"], {"tokenizer.kind": "bpe"}),
        (["encoder=streaming"], {"tokenizer.kind": "bpe", SUBSAMPLING: 8}),
        (["encoder=conformer"], {"tokenizer.kind": "char", SUBSAMPLING: 4}),
        (["encoder=conformer"], {"model.encoder.subsampling_channels": None}),
        (["model.encoder._target_=my.Encoder"], {"tokenizer.kind": "bpe", SUBSAMPLING: 8}),
        (["features=precomputed", "model.features.frame_shift=0.04"], {"tokenizer.kind": "bpe"}),
        (["model.augment.time_masks=0"], {"model.augment.frequency_masks": 0}),
        (["model.features.hop_seconds=0.02"], {SUBSAMPLING: 2}),
        (["model.augment.time_width=0.1"], {"model.augment.time_masks": 2}),
        (["model.augment=null"], {"model.augment": None}),
        (["model.ctc=null"], {"loss.intermediate_ctc": 0.0}),
        (["heads=ctc"], {"model.transducer": None, "loss.intermediate_ctc": 0.3}),
        (
            ["features=precomputed", "size=small"],
            {SPEEDS: [1.0], "model.augment.time_stretch": 0.16},
        ),
        (["heads=attention_ctc"], {"model.encoder.dim": 96, "model.attention.dim": 96}),
        (["optim=adamw"], {"optim.lr": 0.002}),
        (["schedule=noam"], {"ema.decay": 0.995}),
    ],
)
def test_the_rules_fit_around_what_is_given(overrides, expected):
    assert chosen(*overrides).keys.items() >= expected.items()


@pytest.mark.parametrize("recipe", ["an4", "digits", "demo", "plain"])
def test_a_recipe_is_left_as_it_is(recipe):
    result = chosen(f"experiment={recipe}", "trainer.max_time=00:00:15:00")
    assert (result.keys, result.choices) == (result.asked, [])


@pytest.mark.parametrize(
    ("corpus", "kind"),
    [
        ("malayalam/train.jsonl", "char"),
        ("librispeech/speakers-a.jsonl", "char"),
        ("an4/train.jsonl", "word"),
        ("digits/train", "word"),
    ],
)
def test_real_speech_is_told_from_a_closed_set_of_words(test_data, corpus, kind):
    config = run_config("train", [f"data.train={test_data / corpus}", "data.val=[]", "run_dir=/c"])
    keys = chosen(**vars(Speech.of(open_corpora(config, None)))).keys
    assert (keys["tokenizer.kind"], keys[SUBSAMPLING]) == (kind, 4)


@pytest.fixture
def bare(cli, speech, tmp_path):
    """A command that gives none of the keys which the rules choose."""
    places = f"data.train={speech}", f"data.val={speech}", f"run_dir={tmp_path / 'run'}"
    quick = "data.num_workers=0", "trainer.limit_val_batches=1"
    return lambda *keys: cli("train", *places, *quick, "trainer.accelerator=cpu", *keys)


def test_a_run_prints_and_records_its_choices_and_every_format_holds_its_model(bare, tmp_path):
    result = bare("trainer.max_steps=1", "optim.lr=0.001")
    stored = flatten(yaml.safe_load((tmp_path / "run/config.yaml").read_text()))
    lines = result.stderr.partition("Defaults")[2].partition("\nModel")[0]
    printed = {key: yaml.safe_load(x) for key, x in re.findall(r" ([\w.]+)=(\S+)", lines)}
    assert (printed.pop("size"), printed["tokenizer.kind"]) == ("tiny", "char")
    assert stored.items() >= printed.items()
    assert ("optim.lr" in printed, stored["optim.lr"]) == (False, 0.001)
    bundle = load_bundle(tmp_path / "run")
    for name, target in FORMATS.items():
        assert fit(bundle, bundle.model.heads, target)[1] == [], name


def test_a_resumed_run_keeps_its_choices_although_the_corpus_has_changed(bare, speech, tmp_path):
    data = f"data.train={write_rows(tmp_path / 'train.jsonl', read_rows(speech))}"
    assert bare(data, "trainer.max_steps=1", "data.batch_duration=9").returncode == 0
    write_rows(tmp_path / "train.jsonl", [row | {"text": "on"} for row in read_rows(speech)])
    result = bare(data, "trainer.max_steps=2", "checkpoint.accept_changed_data=true")
    assert "data.batch_duration was 9, is now 24" in result.stderr
    assert "keeps its own values" not in result.stderr
    assert "kind: char" in (tmp_path / "run/config.yaml").read_text()
    assert_refused(bare(data, "size=small"), "model.encoder.dim was 96, is now 176")
    assert_refused(bare(data, "tokenizer.kind=bpe"), "tokenizer.kind was char, is now bpe")


def test_a_sweep_builds_the_model_that_a_single_run_does(bare, tmp_path):
    result = bare("heads=attention_ctc", "trainer.max_steps=0", "seed=1", "--multirun")
    assert result.returncode == 0, result.stderr
    [path] = (tmp_path / "run").rglob("config.yaml")
    assert yaml.safe_load(path.read_text())["model"]["attention"]["dim"] == 96


def test_stray_symbols_do_not_make_a_syllabary(speech, tmp_path):
    rows = read_rows(speech) * 100
    rows[0] = rows[0] | {"text": "".join(map(chr, range(0x4E00, 0x5000))), "duration": 25}
    keys = f"data.train={write_rows(tmp_path / 'train.jsonl', rows)}", "data.val=[]", "run_dir=/c"
    corpora = open_corpora(run_config("train", keys), None)
    assert Speech.of(corpora).alphabet < 30 < len({*"".join(x.text for x in corpora.sample_rows())})


@pytest.mark.parametrize("prompts", [["あかりをけして", "まどをあけて"], ["lights off", "open it"]])
def test_a_few_sentences_that_many_read_are_no_closed_set_of_words(speech, tmp_path, prompts):
    rows = [row | {"text": text} for row in read_rows(speech) for text in prompts]
    keys = f"data.train={write_rows(tmp_path / 'train.jsonl', rows)}", "data.val=[]", "run_dir=/c"
    found = Speech.of(open_corpora(run_config("train", keys), None))
    assert chosen(**vars(found)).keys["tokenizer.kind"] == "char"


def test_a_key_that_refers_to_a_chosen_one_follows_it_also_on_resuming(bare, tmp_path):
    for steps in (0, 1):
        result = bare(
            "model.transducer.joint.dim=${model.encoder.dim}", f"trainer.max_steps={steps}"
        )
        assert result.returncode == 0, result.stderr
    assert load_bundle(tmp_path / "run").config["transducer"]["joint"]["dim"] == 96


def test_only_the_tokens_of_a_new_script_take_their_own_rate(
    cli, arguments, new_letter, speech, tmp_path
):
    def first_step(name, *keys):
        """Of the old rows and the new. AdamW's first step moves each weight by the rate."""
        weights = []
        for steps in (0, 1):  # so the step is also that of a resumed run
            own = f"trainer.max_steps={steps}", "optim.weight_decay=0", f"run_dir={tmp_path / name}"
            assert cli(*arguments(*keys, *own)).returncode == 0
            weights.append(load_bundle(tmp_path / name / "last.ckpt").model.ctc.output.weight)
        moved = (weights[1] - weights[0]).abs()
        return [moved[:40].max().item(), moved[40:-1].max().item()]

    rows = [row | {"text": "включи свет"} for row in read_rows(speech)]
    script = "vocabulary=extend", f"data.train={write_rows(tmp_path / 'ru.jsonl', rows)}"
    usual = 0.12 / 16
    assert first_step("script", *script) == pytest.approx([usual, 0.004], rel=0.01)
    assert first_step("letter", *new_letter) == pytest.approx([usual, usual], rel=0.01)
    assert first_step("given", *script, "optim.lr=0.02") == pytest.approx([0.02, 0.02], rel=0.01)
    assert_refused(cli(*arguments("finetune.token_lr=0.1")), "no effect with vocabulary=keep")


def test_build_chooses_the_model_that_a_run_does(bare, speech, tmp_path):
    bare("trainer.max_steps=0")
    module, _ = asrkit.build({"data.train": speech})
    stored = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (module.config.model, module.config.optim) == (stored["model"], stored["optim"])
