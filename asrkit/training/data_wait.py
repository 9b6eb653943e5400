"""How long training waits for its batches, and a warning when the loader is the limit."""

import logging
import time
from typing import Any

from pytorch_lightning import Callback

from asrkit.training.datamodule import TrainingData

log = logging.getLogger(__name__)

SLOW_LOADER_SHARE, SECONDS_TO_JUDGE = 0.2, 30


class DataWait(Callback):
    """It is the last callback, so that no other's work counts as a wait."""

    def __init__(self, data: TrainingData) -> None:
        self.data = data
        self.idle_since = self.seconds = self.all_waited = self.all_taken = 0.0
        self.has_warned = False

    def on_train_start(self, *_: Any) -> None:
        self.idle_since = time.perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        self.idle_since = time.perf_counter()

    def on_validation_end(self, *_: Any) -> None:
        self.idle_since = time.perf_counter()

    def on_train_batch_start(self, *_: Any) -> None:
        self.seconds += max(0.0, self.data.arrived - self.idle_since)

    def share_of(self, taken: float) -> float:
        """Since the last call, as a mean over the ranks, which must all call it."""
        [waited], self.seconds = self.data.ranks.sum(self.seconds / len(self.data.ranks)), 0.0
        self.all_waited, self.all_taken = self.all_waited + waited, self.all_taken + taken
        overall = self.all_waited / self.all_taken
        if (
            self.all_taken > SECONDS_TO_JUDGE
            and overall > SLOW_LOADER_SHARE
            and not self.has_warned
        ):
            self.has_warned = True
            log.warning(
                f"Training waits for data {overall:.0%} of the time. Raise data.num_workers (now "
                f"{self.data.config.num_workers}), or rewrite the corpus with `asrkit shard` if it "
                "is Opus, MP3, pipes, or small files on a network."
            )
        return waited / taken
