"""Name and count the utterances that a training step could not use."""

import logging
from typing import Any

from pytorch_lightning import Callback, Trainer
from torch import Tensor

from asrkit.errors import UserError
from asrkit.training.datamodule import TrainingData
from asrkit.training.tally import Tally
from asrkit.types import Batch

log = logging.getLogger(__name__)

MOST_NAMED = 10  # unreadable utterances on the screen; the log file has them all
FEWEST_READS_TO_JUDGE = 1000  # or the whole of a smaller corpus
BATCHES_BETWEEN_CHECKS = 50  # reading the flags waits for the device


class LeftOut(Callback):
    def __init__(self, data: TrainingData, tally: Tally) -> None:
        self.data = data
        self.tally = tally
        self.unreadable: set[int] = set()
        self.clamped: set[int] = set()
        self.reads = 0
        self.too_short: set[int] = set()
        self.unchecked: list[tuple[list[int], Tensor]] = []
        self.reported: dict[str, int] = {}

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        self.reads += self.tally.reads
        if self.tally.mishaps:
            for unreadable, clamped in self.data.ranks.gather((batch.unreadable, batch.clamped)):
                self.clamped.update(clamped)
                for row, reason in unreadable.items():
                    self.skip(row, reason)
        if outputs["losses"] is not None and outputs["losses"].too_short is not None:
            self.unchecked.append((batch.rows, outputs["losses"].too_short))
        if (batch_idx + 1) % BATCHES_BETWEEN_CHECKS == 0:
            self.count_too_short()

    def skip(self, row: int, reason: str) -> None:
        if row not in self.unreadable:
            level = logging.WARNING if len(self.unreadable) < MOST_NAMED else logging.DEBUG
            log.log(level, "Skipped %s", reason)
        self.unreadable.add(row)
        # Against the rows met so far, so that a lost disk shows early in a long epoch.
        met = min(max(self.reads, FEWEST_READS_TO_JUDGE), self.data.num_rows)
        if len(self.unreadable) > (share := self.data.config.max_unreadable_share) * met:
            raise UserError(
                f"{len(self.unreadable)} of {met} training utterances could not be read, which is "
                f"over data.max_unreadable_share={share}. Mend them and run the same command to "
                f"continue. The last was {reason}"
            )

    def count_too_short(self) -> None:
        own = [
            row
            for batch_rows, flags in self.unchecked
            for row, flagged in zip(batch_rows, flags.tolist(), strict=True)
            if flagged
        ]
        rows = [row for share in self.data.ranks.gather(own) for row in share]
        if rows and not self.too_short:
            log.warning(
                "%s has more tokens than its audio has frames, so the CTC loss leaves it out, and "
                "any like it. If there are many, use a larger vocabulary or encoder=conformer, or "
                "speed up less with data.augment.speeds and model.augment.time_stretch.",
                self.data.train.utterance(rows[0]).origin,
            )
        self.too_short.update(rows)
        self.unchecked.clear()

    def on_train_epoch_end(self, *_: Any) -> None:
        self.count_too_short()
        for fault, rows in (
            ("Too short for their transcripts, and left out of the CTC loss", self.too_short),
            ("Unreadable and skipped (train.log names them)", self.unreadable),
            ("Running just past the end of their file, and clamped", self.clamped),
        ):
            if len(rows) > self.reported.get(fault, 0):
                log.warning("%s: %d of %d utterances.", fault, len(rows), self.data.num_rows)
                self.reported[fault] = len(rows)
