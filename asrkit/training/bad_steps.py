"""Skip a step whose loss or gradient is not finite, on every rank, and name its utterances.

DDP has summed the gradients, so all ranks find the same. The step is skipped on the device, and
the host learns of it a step later, when that costs no wait.
"""

import logging
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from asrkit.errors import UserError
from asrkit.training.datamodule import TrainingData
from asrkit.types import Batch

log = logging.getLogger(__name__)

MOST_NAMED = 8  # on the screen; the log file has them all


class Step(NamedTuple):
    number: int
    rows: list[list[int]]  # of each of this rank's batches
    bad: Tensor  # on its way to the host: the gradient's flag, then each batch's loss's
    arrived: torch.cuda.Event | None


class BadSteps(Callback):
    def __init__(self, model: nn.Module, data: TrainingData, limit: int) -> None:
        self.data = data
        self.limit = limit
        self.in_a_row = 0
        self.batches: list[tuple[list[int], Tensor]] = []
        self.unread: Step | None = None
        self.model = model

    def watch(self, batch: Batch, loss: Tensor) -> Tensor:
        """The same loss, but with a gradient of NaN if it is not finite, which tells all ranks."""
        self.batches.append((batch.rows, ~loss.isfinite()))
        return loss * (1 + 0 * loss.detach())

    def judge(self, trainer: Trainer, optimizer: Optimizer, gradient_norm: Tensor) -> None:
        """Call it before the optimiser uses the gradients."""
        self.settle(trainer)
        bad = ~gradient_norm.isfinite()
        if optimizer.defaults.get("fused"):
            optimizer.found_inf = bad.float()  # type: ignore[attr-defined]  # as a GradScaler does
        elif scaler_of(trainer) is None and bad:
            optimizer.zero_grad(set_to_none=True)
        rows, bad_losses = zip(*self.batches, strict=True)
        flags = torch.stack([bad, *bad_losses]).to("cpu", non_blocking=bad.is_cuda)
        arrived = torch.cuda.current_stream().record_event() if bad.is_cuda else None
        self.unread, self.batches = Step(trainer.global_step + 1, [*rows], flags, arrived), []

    def settle(self, trainer: Trainer) -> None:
        """Read the last step's flags. Every rank must call it at the same point."""
        step, self.unread = self.unread, None
        if step is None:
            return
        if step.arrived is not None:
            step.arrived.synchronize()
        is_bad, *bad_losses = step.bad.tolist()
        if not is_bad:
            self.in_a_row = 0
            return
        own = list(zip(step.rows, bad_losses, strict=True))
        batches = [batch for share in self.data.ranks.gather(own) for batch in share]
        culprits = [row for rows, has_bad_loss in batches if has_bad_loss for row in rows]
        scaler = scaler_of(trainer)
        if culprits or scaler is None or scaler.get_scale() < 1:  # else it is finding its scale
            everyone = [row for rows, _ in batches for row in rows]
            self.report(step.number, "loss" if culprits else "gradient", culprits or everyone)

    def report(self, step: int, what: str, rows: list[int]) -> None:
        names = [self.data.train.utterance(row).origin for row in sorted(rows)]
        more = f", and {len(names) - MOST_NAMED} more in train.log" * (len(names) > MOST_NAMED)
        shown = ", ".join(names[:MOST_NAMED])
        log.warning(f"Step {step} is skipped: the {what} is not finite on {shown}{more}.")
        if more:
            log.debug("The others: %s", ", ".join(names[MOST_NAMED:]))
        self.in_a_row += 1
        if self.in_a_row > self.limit:
            raise diverged(
                f"{self.in_a_row} steps in a row were not finite, which is over "
                f"monitor.max_bad_steps={self.limit}"
            )

    def on_train_start(self, *_: Any) -> None:
        self.statistics = running_statistics(self.model)
        self.finite = torch.cat(self.statistics) if self.statistics else torch.empty(0)

    @torch.no_grad()
    def on_train_batch_end(self, *_: Any) -> None:
        """Batch norms learn in the forward pass, so what a bad batch did to them is undone."""
        if statistics := self.statistics:
            now = torch.cat(statistics)
            self.finite = now.where(now.isfinite().all(), self.finite)
            torch._foreach_copy_(statistics, self.finite.split([len(x) for x in statistics]))

    def on_validation_start(self, trainer: Trainer, *_: Any) -> None:
        self.settle(trainer)

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        self.settle(trainer)


def running_statistics(model: nn.Module) -> list[Any]:
    norms = [part for part in model.modules() if getattr(part, "running_var", None) is not None]
    return [x for norm in norms for x in (norm.running_mean, norm.running_var)]


def scaler_of(trainer: Trainer) -> torch.amp.GradScaler | None:
    return getattr(trainer.precision_plugin, "scaler", None)


def diverged(symptom: str) -> UserError:
    return UserError(
        f"Training has diverged: {symptom}. What was saved before is whole. Start a new run with a "
        "lower optim.lr or a longer schedule.warmup."
    )
