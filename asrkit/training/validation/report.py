"""Reports on validation: WER and CER by set and head, examples, and a run that stays blank."""

import logging

from asrkit.metrics.error_counts import Score
from asrkit.training.optim.schedules import Schedule
from asrkit.training.validation.scorer import Scorer

log = logging.getLogger(__name__)

EXAMPLES_SHOWN = 2
EXAMPLE_WIDTH = 160
USUAL_BLANK_STEPS = 200  # every run starts by emitting only blanks
TRIAL_RUN_STEPS = 50  # nobody expects a shorter run to learn


def validation_metric_names(sets: list[str], heads: list[str], normalized: bool) -> list[str]:
    rates = ("wer", "cer", "wer_raw") if normalized else ("wer", "cer")
    return [f"val/{name}/{head}_{rate}" for name in sets for head in heads for rate in rates]


def validation_metrics(scorers: dict[str, Scorer]) -> dict[str, float]:
    """`val/wer` is the default head's. It and `val/loss` are pooled over all the sets."""
    metrics = {}
    for name, scorer in scorers.items():
        for head, score in scorer.result().items():
            metrics[f"val/{name}/{head}_wer"] = score.words.rate
            metrics[f"val/{name}/{head}_cer"] = score.characters.rate
            if scorer.normalizer:
                metrics[f"val/{name}/{head}_wer_raw"] = scorer.raw[head].words.rate
    defaults = (scorer.result()[scorer.heads[0]] for scorer in scorers.values())
    metrics["val/wer"] = sum(defaults, Score()).words.rate
    if count := sum(scorer.loss_count for scorer in scorers.values()):
        metrics["val/loss"] = sum(scorer.loss_sum for scorer in scorers.values()) / count
    return metrics


class ValidationReport:
    def __init__(self) -> None:
        self.warned: set[str] = set()

    def log(self, scorers: dict[str, Scorer], title: str, *, with_examples: bool) -> None:
        for name, scorer in scorers.items():
            rates = []
            for head, score in scorer.result().items():
                text = f"{head} WER {score.words.rate:.2%}, CER {score.characters.rate:.2%}"
                if scorer.normalizer:
                    text += f" normalised (raw WER {scorer.raw[head].words.rate:.2%})"
                rates.append(text)
            if scorer.unreadable:
                rates.append(f"unreadable utterances left out: {len(scorer.unreadable):,}")
            lines = [f"{title}, {name}: {'; '.join(rates)}"]
            for example in scorer.examples[: EXAMPLES_SHOWN if with_examples else 0]:
                for who, text in example.items():
                    lines.append(f"  {who:<10}  {' '.join(text.split())[:EXAMPLE_WIDTH]}")
            log.info("\n".join(lines))
            for _, reason in scorer.unreadable:
                self.warn_once(reason, f"Not scored: {reason}")

    def warn_if_blank(self, scorers: dict[str, Scorer], step: int, schedule: Schedule) -> None:
        warmup = schedule.warmup_steps
        overdue = step >= min(max(3 * warmup, USUAL_BLANK_STEPS), schedule.total_steps)
        if not overdue or step <= warmup or step < TRIAL_RUN_STEPS:
            return
        [first, *_] = scorers.values()
        if blank := [head for head in first.heads if is_blank(scorers, head)]:
            self.warn_once(
                "blank",
                f"The model's {' and '.join(blank)} output is still all blank at step {step}, and "
                f"warm-up ended at step {warmup}. Check that the transcripts belong to the audio. "
                "Then try a smaller tokenizer.size (on little speech, whole-word tokens stall), "
                "more steps (a longer run, or a smaller data.batch_duration), an optim.lr 3 times "
                "lower, less masking (model.augment.time_masks=0), or size=tiny.",
            )

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            log.warning(message)


def is_blank(scorers: dict[str, Scorer], head: str) -> bool:
    characters = sum((scorer.raw[head] for scorer in scorers.values()), Score()).characters
    return characters.deletions > 0.98 * characters.reference_length  # allowing a stray letter
