"""Reports on training steps: the progress bar, the loss and the speed."""

import io
import logging
import sys
import time
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from tqdm import tqdm

from asrkit.training.config import TrainerConfig
from asrkit.training.logger import MetricsLog
from asrkit.training.module import SpeechTraining
from asrkit.types import Batch

log = logging.getLogger(__name__)

BAR_FORMAT = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}{postfix}, {remaining} left"
SECONDS_BETWEEN_LINES = 30  # a file keeps every redraw, so it gets the bar as a line now and then


class Nowhere(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


def training_metric_names(heads: list[str]) -> list[str]:
    losses = [f"train/{head}_loss" for head in heads]
    return [
        "epoch",
        "lr",
        "train/loss",
        *losses,
        "train/audio_seconds_per_second",
        "train/data_wait_share",
    ]


class Progress(Callback):
    """Losses stay on their device between log steps, so that no step waits to be reported."""

    def __init__(
        self, module: SpeechTraining, metrics: MetricsLog | None, config: TrainerConfig
    ) -> None:
        self.module = module
        self.metrics = metrics  # rank 0's
        self.config = config
        self.bar = tqdm(disable=True)
        self.start_interval()

    def start_interval(self) -> None:
        # The count, the total loss, and each head's.
        self.sums = torch.zeros(2 + len(self.module.model.heads), device=self.module.model.device)
        self.samples = 0
        self.started = time.perf_counter()

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self.step = self.first_step = trainer.global_step
        self.on_terminal = sys.stderr.isatty()
        self.next_line = time.perf_counter()
        self.bar = tqdm(
            file=sys.stderr if self.on_terminal else Nowhere(),
            total=self.module.schedule.total_steps,
            initial=self.step,
            bar_format=BAR_FORMAT,
            dynamic_ncols=self.on_terminal,
            smoothing=0.02,
            mininterval=0.2,
            leave=False,
            disable=not (self.config.enable_progress_bar and self.metrics),
        )
        self.start_interval()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        if (losses := outputs["losses"]) is not None:
            count = torch.full_like(losses.total, batch.count)
            own = torch.stack([count, losses.total, *losses.parts.values()]).detach()
            self.sums += own.where(own.isfinite().all(), 0.0)  # such a step is skipped
        self.samples += self.module.tally.samples
        if trainer.global_step > self.step:
            self.step = trainer.global_step
            ends = (self.first_step + 1, self.module.schedule.total_steps)
            if self.step % self.config.log_every_n_steps == 0 or self.step in ends:
                self.report(trainer.current_epoch + 1)
            self.bar.total = max(ends[1], self.step)  # a long run's total is an estimate
            self.bar.update()
            if not (self.on_terminal or self.bar.disable) and time.perf_counter() > self.next_line:
                print(self.bar, file=sys.stderr, flush=True)
                self.next_line = time.perf_counter() + SECONDS_BETWEEN_LINES

    def report(self, epoch: int) -> None:
        count, *totals = self.module.ranks.sum(*self.sums.tolist())
        wait_share = self.module.data_wait.share_of(time.perf_counter() - self.started)
        if count and self.metrics:
            self.write(self.metrics, epoch, [total / count for total in totals], wait_share)
        self.start_interval()

    def write(
        self, metrics: MetricsLog, epoch: int, losses: list[float], wait_share: float
    ) -> None:
        speed = self.samples / self.module.model.sample_rate / (time.perf_counter() - self.started)
        lr = self.module.optimizer.param_groups[0]["lr"]
        names = training_metric_names(self.module.model.heads)
        metrics.log(
            self.step, dict(zip(names, [epoch, lr, *losses, speed, wait_share], strict=True))
        )
        summary = f"epoch {epoch}, loss {losses[0]:.3f}, {speed:.0f} audio s/s"
        self.bar.set_postfix_str(summary, refresh=self.step == self.first_step + 1)
        log.debug("step %d, %s, lr %.2e", self.step, summary, lr)

    def on_validation_start(self, *_: Any) -> None:
        self.paused = time.perf_counter()

    def on_validation_end(self, *_: Any) -> None:
        self.started += time.perf_counter() - self.paused

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()

    def on_exception(self, *_: Any) -> None:
        self.bar.close()
