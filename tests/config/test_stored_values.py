"""Which values a resumed run takes from its stored config. Nothing trains here."""

import copy

import pytest
from omegaconf import OmegaConf

from asrkit.config.given import Given
from asrkit.config.resume import differences, with_later_keys, with_moved_paths, with_stored_values
from asrkit.config.run import compose_run, run_config
from asrkit.settings import flatten

PLACES = ["data.train=/p/a", "data.val=/p/b", "run_dir=/p/run"]


def command(*overrides, own=None):
    """`own` stands for what a file of the user's own sets."""
    composed = compose_run("train", [*PLACES, *overrides])
    composed.config.merge_with(own or {})
    composed = composed._replace(own=frozenset(flatten(own or {})))
    return run_config("train", composed), Given.of("train", composed)


def changes(first, second, *, known=True):
    """The keys in which the second command differs from the run of the first."""
    (stored, earlier), (config, given) = first, second
    settled = with_stored_values(config, stored, given, earlier if known else None)
    return set(differences(stored, settled))


def with_other_defaults(config, *values):
    return OmegaConf.to_container(OmegaConf.merge(config, OmegaConf.from_dotlist(values)))


@pytest.mark.parametrize("known", [True, False])
def test_the_same_command_keeps_the_values_of_earlier_defaults(known):
    config, given = now = command("size=tiny", "seed=3")
    values = ["optim.name=adamw", "data.batch_duration=7", "trainer.max_epochs=9"]
    values += ["model.encoder.dim=8"]  # as if the group's file had been changed
    stored = with_other_defaults(config, *values)
    del stored["model"]["encoder"]["bias"]
    assert changes((stored, given), now, known=known) == set()


@pytest.mark.parametrize("known", [True, False])
def test_a_run_that_began_without_tf32_takes_it_only_when_asked(known):
    config, given = now = command()
    stored = with_other_defaults(config)
    del stored["trainer"]["tf32"]
    first = with_later_keys(stored), given
    assert changes(first, now, known=known) == set()
    assert changes(first, command("trainer.tf32=true"), known=known) == {"trainer.tf32"}


@pytest.mark.parametrize(
    ("first", "second", "changed"),
    [
        (["optim.lr=0.5", "heads=ctc"], [], None),
        (["optim.lr=0.5"], ["optim.lr=0.002"], "optim.lr"),
        (["heads=tdt_ctc"], ["heads=hybrid"], "model.transducer.joint.durations"),
        (["size=tiny"], ["size=small"], "model.encoder.dim"),
        ([], ["experiment=an4"], "tokenizer.kind"),
        (["trainer.max_time=00:00:01:00"], [], "trainer.max_time"),
        (["data.allow_commands=true"], [], "data.allow_commands"),
        (["optim._target_=torch.optim.SGD"], [], "optim._target_"),
    ],
)
@pytest.mark.parametrize("known", [True, False])
def test_what_is_given_counts_and_what_is_left_out_stays(first, second, changed, known):
    found = changes(command(*first), command(*second), known=known)
    assert changed in found if changed else not found


def test_a_key_that_may_change_goes_back_to_its_default():
    assert changes(command("trainer.max_steps=4", "data.batch_duration=9"), command()) == {
        *("trainer.max_steps", "trainer.max_epochs", "data.batch_duration")
    }


def test_a_config_of_the_users_own_gives_its_keys():
    first = command(own={"optim": {"lr": 0.5}})
    for lr in (0.4, 0.002):  # the second is the default
        assert changes(first, command(own={"optim": {"lr": lr}})) == {"optim.lr"}
    older = with_other_defaults(first[0], "optim.weight_decay=0.7"), first[1]
    assert changes(older, first) == set()
    whole = first[0], Given.of("train", compose_run("train", first[0]))
    assert changes(older, whole) == {"optim.weight_decay"}


def test_only_paths_that_have_moved_with_the_run_are_the_same():
    def config(home):
        augment = {"noise": f"{home}/noise", "reverb": "/shared/rooms"}
        return {
            "run_dir": f"{home}/runs/a",
            "data": {"train": [f"{home}/a_{{0..3}}.tar", "/shared/b"], "augment": augment},
            "tokenizer": {"path": f"{home}/own.model"},
            "scoring": {"substitutions": f"{home}/words.txt"},
            "finetune": {"model": f"{home}/runs/base"},
        }

    moved = config("/new/deeper")
    assert with_moved_paths(config("/old"), moved) == moved
    other = copy.deepcopy(moved)
    other["tokenizer"]["path"] = "/new/deeper/other.model"
    assert set(differences(with_moved_paths(config("/old"), other), other)) == {"tokenizer.path"}
