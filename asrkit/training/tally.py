"""What the ranks must agree on before each batch, in one sum on the host."""

from typing import Any

from pytorch_lightning import Callback, Trainer

from asrkit.distributed.collectives import Ranks
from asrkit.types import Batch


class Tally(Callback):
    """Its numbers are of the current batches of all ranks. It is the first callback."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.count = self.samples = self.reads = self.mishaps = self.told_to_stop = 0

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Batch, batch_idx: int
    ) -> None:
        self.ranks.watchdog.progress(f"step {trainer.global_step + 1}")
        sums = self.ranks.sum(
            batch.count,
            int(batch.audio.lengths.sum()),
            len(batch) + len(batch.unreadable),
            len(batch.unreadable) + len(batch.clamped),
            len(self.ranks.stop.received),
        )
        self.count, self.samples, self.reads, self.mishaps, self.told_to_stop = map(int, sums)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.ranks.watchdog.progress(f"the end of step {trainer.global_step}")

    def on_validation_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self.ranks.watchdog.progress(f"the validation after step {trainer.global_step}")
