"""WER on a training batch now and then. Rank 0 decodes its own, so no rank waits on another."""

from contextlib import suppress
from typing import Any

from pytorch_lightning import Callback, Trainer

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.errors import UserError
from asrkit.training.logger import MetricsLog
from asrkit.training.measure import Measure
from asrkit.training.scorer import Scorer
from asrkit.types import Batch

METRIC = "train/wer"


class TrainingWer(Callback):
    def __init__(
        self, bundle: ModelBundle, measure: Measure, metrics: MetricsLog, interval: int | None
    ) -> None:
        self.bundle = bundle
        self.measure = measure
        self.metrics = metrics
        self.interval = interval

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self.step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        stepped, self.step = trainer.global_step > self.step, trainer.global_step
        if not (stepped and self.interval and self.step % self.interval == 0 and len(batch)):
            return
        model = self.bundle.model
        modes = {part: part.training for part in model.modules()}
        scorer = Scorer(self.bundle, model.heads[:1], self.measure.normalizer)
        model.eval()
        with suppress(UserError):  # not finite, which `BadSteps` reports
            scorer.add(batch)
        for part, mode in modes.items():
            part.training = mode
        for score in scorer.scores.values():
            if score.utterances:
                self.metrics.log(self.step, {METRIC: score.words.rate})
