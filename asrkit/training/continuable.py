"""The keys in which a command may differ from the run that it continues."""

LENGTH_KEYS = {"trainer.max_epochs", "trainer.max_steps", "trainer.max_time"}
BATCH_SIZE_KEYS = {"data.batch_duration", "data.batch_tokens", "trainer.accumulate_grad_batches"}
CONTINUABLE_KEYS = {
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
}
