"""Reports on validation: WER and CER by set and head, examples, and a run that stays blank."""

import logging
from typing import Any

from pytorch_lightning import Callback, Trainer

from asrkit.metrics.error_counts import Score
from asrkit.training.logger import MetricsLog
from asrkit.training.module import SpeechTraining
from asrkit.training.scorer import Scorer
from asrkit.types import Batch

log = logging.getLogger(__name__)

EXAMPLES = 2
EXAMPLE_WIDTH = 160
USUAL_BLANK_STEPS = 200  # every run starts by emitting only blanks
TRIAL_RUN_STEPS = 50  # nobody expects a shorter run to learn


def validation_metric_names(sets: list[str], heads: list[str], normalized: bool) -> list[str]:
    rates = ("wer", "cer", "wer_raw") if normalized else ("wer", "cer")
    return [f"val/{name}/{head}_{rate}" for name in sets for head in heads for rate in rates]


class ValidationReport(Callback):
    def __init__(self, module: SpeechTraining, metrics: MetricsLog) -> None:
        self.module = module
        self.metrics = metrics
        self.examples: dict[str, list[str]] = {}  # lines, by validation set
        self.warned: set[str] = set()

    def on_validation_start(self, *_: Any) -> None:
        self.examples.clear()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: Any,
        outputs: Any,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        name = list(self.module.scorers)[dataloader_idx]
        if not self.examples.get(name):
            self.examples[name] = [
                f"  {source:<10}  {texts[row][:EXAMPLE_WIDTH]}"
                for row in range(min(EXAMPLES, len(batch)))
                for source, texts in {"reference": batch.texts, **outputs}.items()
            ]

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        if not trainer.sanity_checking:
            self.report(self.module.scorers, f"Step {trainer.global_step}", trainer.global_step)
            self.warn_if_blank(trainer.global_step)

    def report(self, scorers: dict[str, Scorer], title: str, step: int | None) -> None:
        values: dict[str, float] = {}
        for name, scorer in scorers.items():
            rates = []
            for head, score in scorer.result().items():
                wer, cer = score.words.rate, score.characters.rate
                values |= {f"val/{name}/{head}_wer": wer, f"val/{name}/{head}_cer": cer}
                text = f"{head} WER {wer:.2%}, CER {cer:.2%}"
                if scorer.normalizer:
                    values[f"val/{name}/{head}_wer_raw"] = raw = scorer.raw[head].words.rate
                    text += f" normalised (raw WER {raw:.2%})"
                rates.append(text)
            log.info(
                "\n".join([f"{title}, {name}: {'; '.join(rates)}", *self.examples.get(name, [])])
            )
            for reason in scorer.unreadable:
                self.warn_once(reason, f"Not scored: {reason}")
        if step is not None:
            self.metrics.log(step, values)

    def warn_if_blank(self, step: int) -> None:
        warmup, total = self.module.schedule.warmup_steps, self.module.schedule.total_steps
        overdue = step >= min(max(3 * warmup, USUAL_BLANK_STEPS), total)
        if not overdue or step <= warmup or step < TRIAL_RUN_STEPS:
            return
        blank = [head for head in self.module.model.heads if self.is_blank(head)]
        if blank:
            self.warn_once(
                "blank",
                f"The model's {' and '.join(blank)} output is still all blank at step {step}, and "
                f"warm-up ended at step {warmup}. Check that the transcripts belong to the audio. "
                "Then try a smaller tokenizer.size (on little speech, whole-word tokens stall), "
                "more steps (a longer run, or a smaller data.batch_duration), an optim.lr 3 times "
                "lower, less masking (model.augment.time_masks=0), or size=tiny.",
            )

    def is_blank(self, head: str) -> bool:
        score = sum((scorer.raw[head] for scorer in self.module.scorers.values()), Score())
        # A stray letter here and there is no sign of life.
        return score.characters.deletions > 0.98 * score.characters.reference_length

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            log.warning(message)
