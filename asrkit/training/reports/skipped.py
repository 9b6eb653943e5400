"""What training skips, and says so: non-finite steps, and utterances that it cannot use."""

import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from asrkit.errors import UserError
from asrkit.types import Batch

if TYPE_CHECKING:
    from asrkit.training.module import SpeechModule

log = logging.getLogger(__name__)

MOST_NAMED = 8  # utterances on the screen; the log file has them all
FEWEST_READS_TO_JUDGE = 1000  # or the whole of a smaller corpus
BATCHES_BETWEEN_CHECKS = 50  # reading a tensor of flags waits for the device


class Step(NamedTuple):
    number: int
    utterances: list[Sequence[Any]]  # of each of this rank's batches
    non_finite: Tensor  # on its way to the host: the gradient's flag, then each batch's loss's
    arrived: torch.cuda.Event | None


class NonFiniteSteps:
    """Skip a step whose loss or gradient is not finite, on every rank, and name its utterances.

    DDP has summed the gradients, so all ranks decide alike. The step is skipped on the device, and
    the host learns of it a step later, when that costs no wait.
    """

    def __init__(self, module: "SpeechModule") -> None:
        self.module = module
        self.unread: Step | None = None

    def start(self) -> None:
        """Note the batch norms' statistics, once the model is on its device."""
        self.in_a_row = 0
        self.batches: list[tuple[Sequence[Any], Tensor]] = []
        self.statistics = running_statistics(self.module.model)
        self.last_finite = torch.cat(self.statistics) if self.statistics else torch.empty(0)

    def watch(self, batch: Batch, loss: Tensor) -> Tensor:
        """The same loss, but with a gradient of NaN if it is not finite, which tells all ranks."""
        self.batches.append((self.module.skipped.keys(batch), ~loss.isfinite()))
        return loss * (1 + 0 * loss.detach())

    @torch.no_grad()
    def restore_batch_norms(self) -> None:
        """Batch norms learn in the forward pass, so what a bad batch did to them is undone."""
        if statistics := self.statistics:
            now = torch.cat(statistics)
            self.last_finite = now.where(now.isfinite().all(), self.last_finite)
            torch._foreach_copy_(statistics, self.last_finite.split([len(x) for x in statistics]))

    def skip_if_non_finite(self, optimizer: Optimizer, gradient_norm: Tensor) -> None:
        """Make the coming optimiser step do nothing if `gradient_norm` is not finite."""
        self.report_last_step()
        bad = ~gradient_norm.isfinite()
        if optimizer.defaults.get("fused"):
            optimizer.found_inf = bad.float()  # type: ignore[attr-defined]  # as a GradScaler does
        elif self.module.scaler is None and bad:
            optimizer.zero_grad(set_to_none=True)
        utterances, bad_losses = zip(*self.batches, strict=True)
        flags = torch.stack([bad, *bad_losses]).to("cpu", non_blocking=bad.is_cuda)
        arrived = torch.cuda.current_stream().record_event() if bad.is_cuda else None
        self.unread = Step(self.module.global_step + 1, [*utterances], flags, arrived)
        self.batches = []

    def report_last_step(self) -> None:
        """Warn if the last step was skipped. Every rank must call this at the same point."""
        step, self.unread = self.unread, None
        if step is None:
            return
        if step.arrived is not None:
            step.arrived.synchronize()
        was_skipped, *bad_losses = step.non_finite.tolist()
        if not was_skipped:
            self.in_a_row = 0
            return
        own = list(zip(step.utterances, bad_losses, strict=True))
        batches = [batch for of_rank in self.module.ranks.gather(own) for batch in of_rank]
        culprits = [key for keys, has_bad_loss in batches if has_bad_loss for key in keys]
        scaler = self.module.scaler
        # A gradient scaler overflows on purpose while it looks for its scale.
        if culprits or scaler is None or scaler.get_scale() < 1:
            everyone = [key for keys, _ in batches for key in keys]
            self.report(step.number, "loss" if culprits else "gradient", culprits or everyone)

    def report(self, step: int, what: str, utterances: list[Any]) -> None:
        names = [self.module.skipped.name(key) for key in sorted(utterances)]
        shown, others = ", ".join(names[:MOST_NAMED]), names[MOST_NAMED:]
        more = f", and {len(others)} more in train.log" if others else ""
        log.warning(f"Step {step} is skipped: the {what} is not finite on {shown}{more}.")
        if others:
            log.debug("The others: %s", ", ".join(others))
        self.in_a_row += 1
        if self.in_a_row > (limit := self.module.config.monitor.max_bad_steps):
            raise diverged(
                f"{self.in_a_row} steps in a row were not finite, which is over "
                f"monitor.max_bad_steps={limit}"
            )


def running_statistics(model: nn.Module) -> list[Any]:
    norms = [part for part in model.modules() if getattr(part, "running_var", None) is not None]
    return [x for norm in norms for x in (norm.running_mean, norm.running_var)]


def diverged(symptom: str) -> UserError:
    return UserError(
        f"Training has diverged: {symptom}. What was saved before is whole. Start a new run with a "
        "lower optim.lr or a longer schedule.warmup."
    )


class SkippedUtterances:
    """Name and count the utterances that are unreadable, or too short for their transcripts.

    In the planned epoch an utterance is known by its row, and from any other loader by its id.
    """

    def __init__(self, module: "SpeechModule") -> None:
        self.module, self.planned = module, module.planned_epochs
        self.reads = 0
        self.unreadable: set[Any] = set()
        self.clamped: set[int] = set()
        self.too_short: set[Any] = set()
        self.unchecked: list[tuple[Sequence[Any], Tensor]] = []
        self.reported: dict[str, int] = {}

    def keys(self, batch: Batch) -> Sequence[Any]:
        return batch.rows if self.planned else batch.ids

    def name(self, key: Any) -> str:
        return self.planned.dataset.utterance(key).origin if self.planned else key

    def add(self, batch: Batch, batch_idx: int, too_short: Tensor | None) -> None:
        """Count a batch's faults. Every rank must call this for each batch."""
        self.reads += self.module.batch_stats.reads
        if self.module.batch_stats.load_errors:
            for unreadable, clamped in self.module.ranks.gather((batch.unreadable, batch.clamped)):
                self.clamped.update(clamped)
                for row, reason in unreadable.items():
                    self.add_unreadable(row if self.planned else reason, reason)
        if too_short is not None:
            self.unchecked.append((self.keys(batch), too_short))
        if (batch_idx + 1) % BATCHES_BETWEEN_CHECKS == 0:
            self.count_too_short()

    def add_unreadable(self, key: Any, reason: str) -> None:
        if key not in self.unreadable:
            is_shown = len(self.unreadable) < MOST_NAMED or not self.module.in_run
            log.log(logging.WARNING if is_shown else logging.DEBUG, "Skipped %s", reason)
        self.unreadable.add(key)
        # Judged against the utterances read so far, so that a lost disk shows early in an epoch.
        read = min(max(self.reads, FEWEST_READS_TO_JUDGE), self.corpus_size or math.inf)
        if len(self.unreadable) > (limit := self.module.config.data.max_unreadable_share) * read:
            raise UserError(
                f"{len(self.unreadable)} of {read} training utterances could not be read, which is "
                f"over data.max_unreadable_share={limit}. Fix them and run the same command to "
                f"resume. The last was {reason}"
            )

    @property
    def corpus_size(self) -> int | None:
        return self.planned.num_rows if self.planned else None

    def count_too_short(self) -> None:
        own = [
            key
            for keys, flags in self.unchecked
            for key, flagged in zip(keys, flags.tolist(), strict=True)
            if flagged
        ]
        found = [key for of_rank in self.module.ranks.gather(own) for key in of_rank]
        if found and not self.too_short:
            log.warning(
                "%s has more tokens than its audio has frames, so the CTC loss leaves it out, and "
                "any like it. If there are many, use a larger vocabulary or a lower "
                "model.encoder.subsampling, or speed up less with data.augment.speeds and "
                "model.augment.time_stretch.",
                self.name(found[0]),
            )
        self.too_short.update(found)
        self.unchecked.clear()

    def report_totals(self) -> None:
        self.count_too_short()
        of_all = f" of {self.corpus_size}" if self.corpus_size else ""
        for fault, keys in (
            ("Too short for their transcripts, and left out of the CTC loss", self.too_short),
            ("Unreadable and skipped (the log names them)", self.unreadable),
            ("Running just past the end of their file, and clamped", self.clamped),
        ):
            # Random speeds make a few more too short in every epoch, which is no news.
            growth = 2 if keys is self.too_short else 1
            if len(keys) > growth * self.reported.get(fault, 0):
                log.warning(f"{fault}: {len(keys)}{of_all} utterances.")
                self.reported[fault] = len(keys)
