"""Keys are checked against the config, the model's classes and its heads. Nothing trains here."""

import re
from dataclasses import fields

import pytest

from asrkit.checkpoint.build import build_model
from asrkit.config.composition import GROUPS, defaults, split_overrides
from asrkit.config.run import run_config
from asrkit.errors import UserError
from asrkit.heads import HEADS, heads_of
from asrkit.settings import construct, flatten, unknown_key
from asrkit.training.config import RunConfig

PLACES = ["data.train=a", "data.val=b", "run_dir=c"]


def head_losses(*overrides):
    """Check the config as a run would, up to each head's loss terms."""
    config = RunConfig.parse(run_config("train", ["size=micro", *PLACES, *overrides]))
    model = build_model(config.model, 12, trust_code=True)
    losses = {}
    for name, head in heads_of(model).items():
        own = {f.name: config.loss[f.name] for f in fields(head.Options) if f.name in config.loss}
        losses[name] = head.loss(construct(head.Options, own, "loss"), model)
    return losses


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("optim.lrr", "optim.lr"),
        ("lr", "optim.lr"),
        ("optim.learning_rate", "optim.lr"),
        ("data.batch_size", "data.batch_duration"),
        ("trainer.batch_duration", "data.batch_duration"),
        ("trainr.max_steps", "trainer.max_steps"),
        ("trainer.epochs", "trainer.max_epochs"),
        ("model.encodr", "model.encoder"),
        ("tokenizer.normalize", "data.normalize or scoring.normalize or model.features.normalize"),
    ],
)
def test_a_close_key_is_suggested(key, meant):
    assert str(unknown_key(key, flatten(defaults("train")))).endswith(f"Did you mean {meant}?")


@pytest.mark.parametrize(
    ("name", "key", "listing"),
    [
        ("train", "trainer.strategy", "trainer has: accelerator, devices"),
        ("train", "search.beam", "The config has: run_dir, seed"),
        ("inference", "trainer.strategy", "trainer has: accelerator, devices"),
        ("inference", "scoring.normalize", "The config has: data, decoding, trainer."),
    ],
)
def test_a_distant_key_gets_a_list_and_no_suggestion(name, key, listing):
    with pytest.raises(UserError) as refusal:
        split_overrides([f"{key}=1"], name)
    assert str(refusal.value).startswith(f"There is no key {key}. {listing}")


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        ("data.batch_size=8", "Did you mean data.batch_duration?"),
        ("+trainer.max_step=1", "Did you mean trainer.max_steps?"),
        ("+model.encoder.layer=1", "Did you mean model.encoder.layers?"),
        ("+model.encodr.dim=1", "Did you mean model.encoder?"),
        ("+sed=1", "Did you mean seed?"),
        ("experment=digits", "Did you mean experiment?"),
        ("heads=1", "A group takes a name"),
        ("seed=-1", "seed cannot be -1"),
        ("data.batch_duration=0", "above 0"),
        ("data.train=[]", "at least one"),
        ("trainer.precision=8", "bf16-mixed"),
        ("trainer.max_steps=-1", "max_epochs, max_steps or max_time"),
        ("trainer.val_check_interval=5 trainer.check_val_every_n_epoch=2", "no effect"),
        ("schedule.decay_share=0.5", "no effect without schedule=wsd"),
        ("model.encoder.heads=7", "multiple of heads"),
        ("model.encoder.kernel=8", "odd"),
        ("model.ctc._target_=absent.Head", "cannot import"),
        ("model.transducer.joint.durations=[1,2]", "include 0 and 1"),
        ("loss.sigma=0.1", "no effect without heads=tdt|tdt_ctc"),
        ("+loss.omega=0.1", "without a tdt head"),
        ("heads=tdt loss.prune=5", "not offered for a TDT"),
        ("heads=ctc +loss.ctc_weight=0.5", "without a second head"),
    ],
)
def test_a_bad_key_is_refused_by_name(overrides, phrase):
    with pytest.raises(UserError, match=re.escape(phrase)):
        head_losses(*overrides.split())


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        ("tokenizer.size=9", "without vocabulary=replace"),
        ("finetune.new_pieces=9", "without vocabulary=extend"),
        ("vocabulary=extend finetune.max_unknown_share=0.1", "without vocabulary=keep"),
        ("model.encoder.dim=8", "the architecture comes from MODEL"),
    ],
)
def test_a_key_that_fine_tuning_would_ignore_is_refused(overrides, phrase):
    with pytest.raises(UserError, match=phrase):
        run_config("finetune", [*PLACES, *overrides.split()], model="owner/name")


@pytest.mark.parametrize("choice", GROUPS["heads"])
def test_a_choice_of_heads_lists_only_the_loss_keys_of_its_heads(choice):
    """Composition reads these files and not `Head.Options`, since that would load torch."""
    config = defaults(f"heads/{choice}")
    heads = [kind for name, kind in HEADS.items() if config.get("model", {}).get(name, 1)]
    assert set(config["loss"]) <= {field.name for kind in heads for field in fields(kind.Options)}


@pytest.mark.parametrize("experiment", ["an4", "digits"])
@pytest.mark.parametrize(("choice", "head"), [("ctc", "ctc"), ("tdt", "transducer")])
def test_a_recipe_takes_other_heads(experiment, choice, head):
    assert list(head_losses(f"experiment={experiment}", f"heads={choice}")) == [head]
