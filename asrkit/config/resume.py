"""The keys in which a command may differ from the run that it resumes, and those that stay."""

import copy
import os
import re
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from asrkit.config.given import Given, differing_values, is_among, with_values
from asrkit.config.overrides import MODEL_KEY, PATH_KEYS, exists
from asrkit.config.rules import LENGTHS
from asrkit.settings import TARGET, flatten
from asrkit.text.prompts.fields import NAMES as PROMPT_KEYS

LENGTH_KEYS = {*LENGTHS, "trainer.max_time"}
BATCH_SIZE_KEYS = {"data.batch_duration", "data.batch_tokens", "trainer.accumulate_grad_batches"}
CHANGEABLE_KEYS = {
    *LENGTH_KEYS,
    *BATCH_SIZE_KEYS,
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "data.num_workers",
    "data.cache_size",
    "data.cache_dir",
    "data.max_unreadable_share",  # or a run that it stopped could never go on
    "trainer.log_every_n_steps",
    "trainer.enable_progress_bar",
    "trainer.check_val_every_n_epoch",
    "trainer.val_check_interval",
    "checkpoint.every_n_steps",
    "checkpoint.accept_changed_data",
    "monitor.stall_seconds",
    "monitor.max_bad_steps",
    "monitor.train_wer_every_n_steps",
    "speed.compile",
    "speed.kernels",
    "loss.ctc_backend",
    "trainer.tf32",
    "speed.activation_checkpointing",
    "finetune.interpolate",
    "trainer.profiler",
    "trainer.callbacks",
    "trainer.logger",
    "logger",
}
# These are never taken from a stored config. They hold for one command, or let it run code.
PER_COMMAND_KEYS = {
    *("run_dir", "trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.max_time"),
    *("checkpoint.accept_changed_data", "trainer.fast_dev_run"),
    *("trainer.profiler", "trainer.callbacks", "trainer.logger", "logger"),
    *("data.allow_commands", "data.allow_urls", "data.cache_dir", "finetune.trust_code", MODEL_KEY),
}
# Keys that a stored config may lack, each with the value that its absence means.
LATER_KEYS: dict[str, Any] = {
    "monitor": {"stall_seconds": 600, "max_bad_steps": 20, "train_wer_every_n_steps": 100},
    "trainer": {"sync_batchnorm": False, "fast_dev_run": False, "overfit_batches": 0, "tf32": False}
    | dict.fromkeys(["profiler", "callbacks", "logger"]),
    "speed": {"compile": False, "activation_checkpointing": False, "kernels": "auto"},
    "ema": {"decay": None},
    "tokenizer": {"max_unknown_share": 0.005, "aggregate": False}
    | {"lexicon": None, "silence": "auto"},
    "decoding": dict.fromkeys(PROMPT_KEYS),
    "data": {"normalize": [], "channels": "average", "keep_empty_text": False}
    | {"text_field": None, "audio_field": None, "allow_urls": False}
    | {"cache_size": 50, "cache_dir": None}
    | {"augment": {"join_share": 0.0}},
    "scoring": {"normalize": "auto", "substitutions": None},
    "loss": {"prune": None, "intermediate_ctc": 0.0, "consistency": 0.0, "ctc_backend": "auto"}
    | {"otc": False, "bypass_weight": "auto", "self_loop_weight": "auto"}
    | {"bypass_decay": 0.8, "self_loop_decay": 1.0},
}


def may_change(key: str) -> bool:
    return is_among(key, CHANGEABLE_KEYS)


def with_corpus_defaults(
    config: dict[str, Any], stored: dict[str, Any], given: Given, earlier: Given | None
) -> dict[str, Any]:
    """`config`, with the defaults that followed the corpus when the stored run began."""
    keys = given.keys_since(earlier, flatten(stored))
    defaults = earlier.defaults if earlier else {}
    free = {key: x for key, x in defaults.items() if not is_among(key, keys)}
    return with_values(config, given.with_aliases(free))


def with_stored_values(
    config: dict[str, Any], stored: dict[str, Any], given: Given, earlier: Given | None
) -> dict[str, Any]:
    """`config`, with the stored value of each key that the user has not given.

    To leave out a key that may change, and was given `earlier`, is to change it to its default.
    Where those keys are not known, the length, the batch size and TF32 stay as they were.
    """
    if earlier:
        withdrawn = {key for key in earlier.keys if may_change(key)}
    else:
        withdrawn = CHANGEABLE_KEYS - LENGTH_KEYS - BATCH_SIZE_KEYS - {"trainer.tf32"}
    foreign_classes = {
        key
        for key, x in flatten(stored).items()
        if key.endswith(TARGET) and not re.fullmatch(r"asrkit\.nn\.\w+", str(x))
    }
    keys = (
        given.keys_since(earlier, flatten(stored)) | withdrawn | PER_COMMAND_KEYS | foreign_classes
    )
    is_timed = all(flatten(stored).get(key) in (None, -1) for key in LENGTHS)
    if is_timed and not any(map(given.sets, LENGTH_KEYS)):
        keys -= LENGTH_KEYS  # the time is the run's length, and no limit of one command

    def merged(new: Any, old: Any, path: str) -> Any:
        if isinstance(new, dict) and isinstance(old, dict):
            parts = {
                name: merged(new.get(name, ...), old.get(name, ...), f"{path}{name}.")
                for name in new | old
            }
            return {name: x for name, x in parts.items() if x is not ...}
        is_given = any(path.startswith(f"{key}.") or key.startswith(path) for key in keys)
        return new if is_given else old

    return merged(config, stored, "")


def with_moved_paths(stored: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """`stored`, with the new place of each file that has moved together with the run folder."""

    def moved(path: Any, now: Any) -> Any:
        if isinstance(path, list):
            return [moved(item, now) for item in path]
        named = now if isinstance(now, list) else [now]
        if not (isinstance(path, str) and Path(path).is_absolute()) or path in named:
            return path
        new = os.path.normpath(Path(config["run_dir"], os.path.relpath(path, old_run_dir)))
        return new if new in named or (exists(new) and not exists(path)) else path

    stored, old_run_dir, paths = copy.deepcopy(stored), stored["run_dir"], flatten(config)
    for key in PATH_KEYS & flatten(stored).keys():
        *sections, name = key.split(".")
        section = reduce(getitem, sections, stored)
        section[name] = moved(section[name], paths.get(key))
    return stored


def differences(before: dict[str, Any], after: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The two values of each key in which the configs differ."""
    return differing_values(flatten(comparable(before)), flatten(comparable(after)))


def comparable(config: Any) -> Any:
    """A user's own class cannot be handed the later keys of ours, so they serve only here."""
    absent = None if "finetune" in config else 0.0  # there, null is the model's own
    distortions = dict.fromkeys(["time_stretch", "frequency_warp", "frequency_gain"], absent)
    later: Any = {"model": {"encoder": {"stochastic_depth": absent}, "augment": distortions}}
    if "finetune" in config:
        later["finetune"] = {"freeze_batch_norm": False, "token_lr": None}
    return with_later_keys(with_later_keys(config), later)


def with_later_keys(config: Any, later: Any = LATER_KEYS) -> Any:
    if not (isinstance(config, dict) and isinstance(later, dict)):
        return config
    added = {key: with_later_keys(config.get(key, value), value) for key, value in later.items()}
    return config | added
