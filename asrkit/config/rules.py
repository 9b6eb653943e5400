"""How the keys of a training run bear on each other.

These rules need the keys that the user gave, since a composed config has a value for every key.
"""

from collections.abc import Mapping
from typing import Any

from asrkit.config.composition import GROUPS, defaults
from asrkit.errors import UserError
from asrkit.settings import TARGET, flatten

LENGTHS = {"trainer.max_steps": "trainer.max_epochs", "trainer.max_epochs": "trainer.max_steps"}
# By section and key, the overrides beside which the key has no effect.
NO_EFFECT_BESIDE = {
    "tokenizer": {
        "kind": ["tokenizer.path", "tokenizer.lexicon"],
        "pieces": ["tokenizer.path", "tokenizer.lexicon"],
        "aggregate": ["tokenizer.path"],
        "size": ["tokenizer.path", "tokenizer.lexicon", "tokenizer.kind=char"],
        "max_unknown_share": ["tokenizer.lexicon"],
    },
    "finetune": {"freeze_batch_norm": ["finetune.lora_rank"]},
    "optim": {"name": ["optim._target_"]},
    "schedule": {"name": ["schedule._target_"]},
}
# By section and key, the one `vocabulary` with which the key has an effect in fine-tuning.
NEEDS_VOCABULARY = {
    "tokenizer": dict.fromkeys(
        ["path", "kind", "size", "pieces", "aggregate", "max_unknown_share", "lexicon", "silence"],
        "replace",
    ),
    "finetune": {"max_unknown_share": "keep", "new_pieces": "extend"},
}


def replaced_lengths(given: Mapping[str, Any]) -> list[str]:
    """A given length replaces the config's other one, or the run would end at the earlier."""
    return [
        f"{other}=null"
        for key, other in LENGTHS.items()
        if given.get(key) is not None and other not in given
    ]


def refuse_keys_without_effect(given: Mapping[str, Any], command: str | None) -> None:
    """Refuse a key that another makes pointless. `Head.loss` does so for the keys of `loss`.

    Args:
        given: The user's values by dotted key.
        command: Whose defaults hold for the other keys, or None for a config of the user's own.
    """
    present = {text for key, x in given.items() if x for text in (key, f"{key}={x}")}
    vocabulary = None
    if command == "finetune":
        vocabulary = given.get("vocabulary", defaults(command)["vocabulary"])
    for key in given:
        section, _, name = key.partition(".")
        if causes := present.intersection(NO_EFFECT_BESIDE.get(section, {}).get(name, [])):
            raise UserError(f"{key} has no effect beside {min(causes)}. Leave one out.")
        needed = NEEDS_VOCABULARY.get(section, {}).get(name)
        if needed and isinstance(vocabulary, str) and vocabulary != needed:
            raise UserError(f"{key} has no effect without vocabulary={needed}. Leave it out.")
    if isinstance(given.get("logger"), list):  # Hydra would merge their sections into one
        raise UserError("logger takes one choice. For several, list them in trainer.logger.")
    if (predictor := given.get("predictor")) in GROUPS["predictor"]:
        [head] = defaults(f"predictor/{predictor}")["model"]
        if head in absent_heads(heads := given.get("heads")):
            raise UserError(f"predictor has no effect beside heads={heads}. Leave it out.")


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
