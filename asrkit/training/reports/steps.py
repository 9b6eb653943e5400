"""The metrics of training steps, and the progress bar that shows them."""

import io
import logging
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import psutil
import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor
from tqdm import tqdm

from asrkit.errors import UserError
from asrkit.training.objective import Losses, Objective
from asrkit.training.validation.scorer import Scorer
from asrkit.types import Batch

if TYPE_CHECKING:
    from asrkit.training.module import SpeechModule

log = logging.getLogger(__name__)

SPEED, DATA_WAIT = "train/audio_seconds_per_second", "train/data_wait_share"
BYPASSED = "train/bypassed_share"
WERS = {"train/wer": False, "train/translation_wer": True}  # whether its rows translate
NO_ERRORS = (0, 0) * len(WERS)
SLOW_LOADER_FRACTION, SECONDS_TO_JUDGE = 0.2, 30
BAR_FORMAT = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}{postfix}, {remaining} left"
TIMED_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {desc}{postfix}, {remaining} left"
SECONDS_BETWEEN_LINES = 30  # a file keeps every redraw, so it gets the bar as a line now and then


def training_metric_names(objective: Objective) -> list[str]:
    """The first columns of `metrics.csv`."""
    losses = [f"train/{head}_loss" for head in objective.heads]
    shares = [f"train/{name}" for name in objective.shares]
    return ["epoch", "lr", "train/loss", *losses, *shares, SPEED, DATA_WAIT, "train/wer"]


class StepMetrics:
    """Sums since the last log step. They stay on the device, so no other step waits for them."""

    def __init__(self, module: "SpeechModule") -> None:
        self.module = module
        self.first_step = module.global_step + 1
        self.all_waited = self.all_taken = 0.0
        self.has_warned = False
        if module.device.type == "cuda":  # the self-tests may have taken more than training does
            torch.cuda.reset_peak_memory_stats(module.device)
        self.reset()
        self.mark_idle()

    def reset(self) -> None:
        device, terms = self.module.device, len(self.module.objective.names)
        self.losses = torch.zeros(2 + terms, device=device)  # the count, the total, each term
        shares = len(self.module.objective.shares)
        self.counts = torch.zeros(1 + shares, device=device)  # the words, then each share's part
        self.norms = torch.zeros(2, device=device)  # their count and their sum
        self.samples, self.waited, self.started = 0, 0.0, time.perf_counter()

    def mark_idle(self) -> None:
        """The time from now until the next batch arrives is a wait for data."""
        self.idle_since = time.perf_counter()

    def add(self, batch: Batch, losses: Losses | None) -> None:
        self.waited += max(0.0, self.module.batch_arrived - self.idle_since)
        self.samples += self.module.batch_stats.samples
        if losses is not None:
            count = torch.full_like(losses.total, batch.count)
            own = torch.stack([count, losses.total.detach(), *losses.terms.values()])
            self.losses += own.where(own.isfinite().all(), 0.0)  # such a step is skipped
            if losses.counts:
                counts = torch.stack([torch.full_like(count, losses.words), *losses.counts])
                self.counts += counts.where(own.isfinite().all(), 0.0)

    def add_gradient_norm(self, norm: Tensor) -> None:
        self.norms += torch.stack([torch.ones_like(norm), norm]).where(norm.isfinite(), 0.0)

    def finish_step(self, step: int, batch: Batch) -> dict[str, float]:
        """At a log step, the metrics, which are the same on every rank. Otherwise none."""
        module = self.module
        decodes = is_due(step, module.config.monitor.train_wer_every_n_steps)
        is_first_or_last = step in (self.first_step, module.schedule.total_steps)
        if not (decodes or is_first_or_last or is_due(step, module.log_interval)):
            return {}
        # Only rank 0 decodes. The others wait no longer for that than they would at the next step.
        counts = self.word_errors(batch) if decodes and module.ranks.is_rank_zero else NO_ERRORS
        metrics = self.reduced(counts)
        self.reset()
        if metrics:
            log.debug("step %d, %s, lr %.2e", step, describe(metrics), metrics["lr"])
        return metrics

    def reduced(self, counts: Sequence[int]) -> dict[str, float]:
        module, size = self.module, len(self.module.ranks)
        memory = [0.0] * size  # a slot for each rank, so that one sum also gives the maximum
        memory[module.ranks.world.rank] = memory_in_use(module.device)
        losses, taken = self.losses.tolist(), time.perf_counter() - self.started
        sums = module.ranks.sum(*memory, *counts, self.waited / size, taken / size, *losses)
        end = size + len(counts)
        memory, errors, (waited, taken, count, *totals) = sums[:size], sums[size:end], sums[end:]
        self.warn_if_loader_is_slow(waited, taken)
        if not count:
            return {}
        names = ["train/loss", *(f"train/{name}_loss" for name in module.objective.names)]
        metrics = {
            "epoch": module.current_epoch + 1,
            "lr": float(module.optimizer.param_groups[0]["lr"]),
            **{name: total / count for name, total in zip(names, totals, strict=True)},
            SPEED: self.samples / module.model.sample_rate / taken,
            DATA_WAIT: waited / taken,
            "train/memory_gb": max(memory) / 1e9,
        }
        if shares := module.objective.shares:
            words, *found = module.ranks.sum(*self.counts.tolist())
            metrics |= {f"train/{x}": n / max(1, words) for x, n in zip(shares, found, strict=True)}
        steps, norms = self.norms.tolist()
        if steps:
            metrics["train/grad_norm"] = norms / steps
        for name, wrong, words in zip(WERS, errors[::2], errors[1::2], strict=True):
            if words:
                metrics[name] = wrong / words
        return metrics

    def word_errors(self, batch: Batch) -> list[int]:
        """For each of `WERS`, the first head's errors on a training batch, and the words."""
        model = self.module.model
        modes = {part: part.training for part in model.modules()}
        normalizer, given = self.module.scoring.normalizer, self.module.prompter.given
        scorer = Scorer(self.module.bundle, model.heads[:1], normalizer, given=given)
        model.eval()
        with suppress(UserError):  # the scores are not finite, which `NonFiniteSteps` reports
            scorer.add(batch)
        for part, mode in modes.items():
            part.training = mode
        [scores] = scorer.scores.values()
        tasks = (scores.of_task(translates=translates).words for translates in WERS.values())
        return [count for words in tasks for count in (words.errors, words.reference_length)]

    def warn_if_loader_is_slow(self, waited: float, taken: float) -> None:
        self.all_waited, self.all_taken = self.all_waited + waited, self.all_taken + taken
        fraction = self.all_waited / self.all_taken
        is_slow = self.all_taken > SECONDS_TO_JUDGE and fraction > SLOW_LOADER_FRACTION
        if is_slow and self.module.planned_epochs and not self.has_warned:
            self.has_warned = True
            log.warning(
                f"Training waits for data {fraction:.0%} of the time. Raise data.num_workers (now "
                f"{self.module.config.data.num_workers}), or rewrite the corpus with `asrkit "
                "shard` if it is Opus, MP3, pipes, or small files on a network. Shards at a URL "
                "may arrive too slowly."
            )


def is_due(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)


def memory_in_use(device: torch.device) -> int:
    """In bytes: the peak of a GPU's tensors, or else the process's resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return psutil.Process().memory_info().rss


def describe(metrics: Any) -> str:
    epoch, loss, speed = (float(metrics[name]) for name in ("epoch", "train/loss", SPEED))
    bypassed = f", {float(metrics[BYPASSED]):.1%} of words bypassed" if BYPASSED in metrics else ""
    return f"epoch {epoch:.0f}, loss {loss:.3f}{bypassed}, {speed:.0f} audio s/s"


class Nowhere(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


class StepBar(Callback):
    """One bar for the whole run, since its epochs differ in length."""

    bar: tqdm | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.on_terminal = sys.stderr.isatty()
        self.next_line, budget = time.perf_counter(), module.time_budget
        self.bar = tqdm(
            file=sys.stderr if self.on_terminal else Nowhere(),
            total=budget.seconds if budget else module.schedule.total_steps,
            initial=min(budget.spent, budget.seconds) if budget else trainer.global_step,
            bar_format=TIMED_BAR_FORMAT if budget else BAR_FORMAT,
            dynamic_ncols=self.on_terminal,
            smoothing=0.02,
            mininterval=0.2,
            leave=False,
        )

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self.bar is None or module.is_accumulating:
            return
        if SPEED in trainer.callback_metrics:
            self.bar.set_postfix_str(describe(trainer.callback_metrics), not self.bar.postfix)
        if budget := module.time_budget:
            self.bar.set_description_str(f"step {trainer.global_step}", refresh=False)
            self.bar.update(min(budget.clock(), budget.seconds) - self.bar.n)
        else:  # a long run's total is an estimate
            self.bar.total = max(module.schedule.total_steps, trainer.global_step)
            self.bar.update()
        if not self.on_terminal and time.perf_counter() > self.next_line:
            print(self.bar, file=sys.stderr, flush=True)
            self.next_line = time.perf_counter() + SECONDS_BETWEEN_LINES

    def on_train_end(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
