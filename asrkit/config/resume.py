"""The keys in which a command may differ from the run that it resumes."""

from typing import Any

LENGTH_KEYS = {"trainer.max_epochs", "trainer.max_steps", "trainer.max_time"}
BATCH_SIZE_KEYS = {"data.batch_duration", "data.batch_tokens", "trainer.accumulate_grad_batches"}
CHANGEABLE_KEYS = {
    *LENGTH_KEYS,
    *BATCH_SIZE_KEYS,
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "data.num_workers",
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
    "speed.activation_checkpointing",
    "finetune.interpolate",
    "trainer.profiler",
    "trainer.callbacks",
    "trainer.logger",
    "logger",
}
# Keys that a stored config may lack, each with the value that its absence means.
LATER_KEYS: dict[str, Any] = {
    "monitor": {"stall_seconds": 600, "max_bad_steps": 20, "train_wer_every_n_steps": 100},
    "trainer": {"sync_batchnorm": False, "fast_dev_run": False, "overfit_batches": 0}
    | dict.fromkeys(["profiler", "callbacks", "logger"]),
    "speed": {"compile": False, "activation_checkpointing": False},
    "ema": {"decay": None},
    "data": {"normalize": [], "channels": "average", "keep_empty_text": False}
    | {"augment": {"join_share": 0.0}},
    "scoring": {"normalize": "auto", "substitutions": None},
    "loss": {"prune": None, "intermediate_ctc": 0.0, "consistency": 0.0},
}


def may_change(key: str) -> bool:
    return any(key == known or key.startswith(f"{known}.") for known in CHANGEABLE_KEYS)


def comparable(config: Any) -> Any:
    """A user's own class cannot be handed the later keys of ours, so they serve only here."""
    absent = None if "finetune" in config else 0.0  # there, null is the model's own
    distortions = dict.fromkeys(["time_stretch", "frequency_warp", "frequency_gain"], absent)
    later = {"model": {"encoder": {"stochastic_depth": absent}, "augment": distortions}}
    return with_later_keys(with_later_keys(config), later)


def with_later_keys(config: Any, later: Any = LATER_KEYS) -> Any:
    if not (isinstance(config, dict) and isinstance(later, dict)):
        return config
    added = {key: with_later_keys(config.get(key, value), value) for key, value in later.items()}
    return config | added
