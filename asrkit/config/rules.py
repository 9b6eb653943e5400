"""How the keys of a training run bear on each other.

These rules need the keys that the user gave, since a composed config has a value for every key.
"""

from collections.abc import Mapping
from typing import Any

from asrkit.config.composition import GROUPS, defaults
from asrkit.errors import UserError
from asrkit.settings import TARGET, flatten

LENGTHS = {"trainer.max_steps": "trainer.max_epochs", "trainer.max_epochs": "trainer.max_steps"}
# Keys that have no effect beside another key with this value, where ... is any but null.
NO_EFFECT_BESIDE = {
    "tokenizer.kind": {"tokenizer.path": ...},
    "tokenizer.pieces": {"tokenizer.path": ...},
    "tokenizer.size": {"tokenizer.path": ..., "tokenizer.kind": "char"},
    "optim.name": {"optim._target_": ...},
    "schedule.name": {"schedule._target_": ...},
}
# Keys and sections that, in fine-tuning, have an effect with only one `vocabulary`.
NEEDS_VOCABULARY = {
    "finetune.max_unknown_share": "keep",
    "finetune.new_pieces": "extend",
    "tokenizer": "replace",
}


def replaced_lengths(given: Mapping[str, Any]) -> list[str]:
    """A given length replaces the config's other one, or the run would end at the earlier."""
    return [
        f"{other}=null"
        for key, other in LENGTHS.items()
        if given.get(key) is not None and other not in given
    ]


def refuse_keys_without_effect(given: Mapping[str, Any], finetune: Mapping[str, Any]) -> None:
    """`finetune` holds the defaults of fine-tuning, or nothing if they do not apply."""
    vocabulary = given.get("vocabulary", finetune.get("vocabulary"))
    for key, choice in given.items():
        for other, value in NO_EFFECT_BESIDE.get(key, {}).items():
            if given.get(other) and value in (..., given[other]):
                cause = other if value is ... else f"{other}={value}"
                raise UserError(f"{key} has no effect beside {cause}. Leave one out.")
        needed = NEEDS_VOCABULARY.get(key) or NEEDS_VOCABULARY.get(key.partition(".")[0])
        if needed and finetune and isinstance(vocabulary, str) and vocabulary != needed:
            raise UserError(f"{key} has no effect without vocabulary={needed}. Leave it out.")
        if key == "predictor" and choice in GROUPS[key]:
            absent = tuple(f"model.{head}." for head in absent_heads(given.get("heads")))
            if absent and all(x.startswith(absent) for x in flatten(defaults(f"{key}/{choice}"))):
                raise UserError(f"{key} has no effect beside heads={given['heads']}. Leave it out.")


def absent_heads(heads: Any) -> list[str]:
    """The sections of `model` that this choice of the group `heads` sets to null."""
    if heads not in GROUPS["heads"]:  # the user's own file, or a sweep
        return []
    return [name for name, x in defaults(f"heads/{heads}").get("model", {}).items() if x is None]


def drop_absent_heads(config: dict[str, Any], heads: str | None, given: set[str]) -> None:
    """A recipe is applied after `heads` and tunes every head. What the user has given stays."""
    model, loss = config["model"], config["loss"]
    for head in absent_heads(heads):
        is_given = any(key.startswith(f"model.{head}") for key in given)
        if is_given or any(key.endswith(TARGET) for key in flatten(model.get(head) or {})):
            continue
        model[head] = None
        for key, default in defaults("train")["loss"].items():
            is_tuned = loss.get(key, default) != default and f"loss.{key}" not in given
            if is_tuned and key not in defaults(f"heads/{heads}")["loss"]:
                del loss[key]
