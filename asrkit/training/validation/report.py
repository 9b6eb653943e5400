"""Reports on validation: scores by set, head and pair, and examples."""

import logging
from collections.abc import Iterator

from asrkit.metrics.error_counts import Score
from asrkit.metrics.phones import PhoneErrors
from asrkit.metrics.tasks import Pair, TaskScores
from asrkit.metrics.translation import Quality
from asrkit.training.validation.heads import best_first, heads_compete, pooled
from asrkit.training.validation.scorer import Scorer

log = logging.getLogger(__name__)

EXAMPLES_SHOWN = 2
EXAMPLE_WIDTH = 160


def validation_metric_names(sets: list[str], heads: list[str], normalized: bool) -> list[str]:
    rates = ("wer", "cer", "wer_raw") if normalized else ("wer", "cer")
    return [f"val/{name}/{head}_{rate}" for name in sets for head in heads for rate in rates]


def validation_metrics(scorers: dict[str, Scorer]) -> dict[str, float]:
    """`val/wer` is the default head's. The names without a set are pooled over all the sets."""
    metrics = {}
    for name, scorer in scorers.items():
        for head, scores in scorer.result().items():
            raw = scorer.raw[head]
            parts = {f"val/{name}/{head}": (scores.main, raw.main, raw.quality)}
            for pair in scores.pairs:
                own = scores.errors[pair], raw.errors[pair], raw.qualities.get(pair)
                parts[f"val/{name}/{pair}/{head}"] = own
            for prefix, (score, raw_score, quality) in parts.items():
                metrics[f"{prefix}_wer"] = score.words.rate
                metrics[f"{prefix}_cer"] = score.characters.rate
                if scorer.normalizer:
                    metrics[f"{prefix}_wer_raw"] = raw_score.words.rate
                if quality:
                    metrics |= {f"{prefix}_bleu": quality.bleu, f"{prefix}_chrf": quality.chrf}
    heads, [first, *_] = best_first(scorers), scorers.values()
    [leader, *_] = heads
    default = leader if heads_compete(scorers) else first.heads[0]
    metrics["val/wer"] = heads.get(default, heads[leader]).main.words.rate
    raws = [scorer.raw[leader] for scorer in scorers.values()]
    if quality := (TaskScores.joined(raws) if len(raws) > 1 else raws[0]).quality:
        metrics |= {"val/bleu": quality.bleu, "val/chrf": quality.chrf}
        metrics["val/wer_all"] = heads[leader].total.words.rate
    if first.lexicon:
        metrics |= {f"val/{name}/ctc_per": x.phone_errors.rate for name, x in scorers.items()}
        metrics["val/per"] = sum((x.phone_errors for x in scorers.values()), PhoneErrors()).rate
    if count := sum(scorer.loss_count for scorer in scorers.values()):
        metrics["val/loss"] = sum(scorer.loss_sum for scorer in scorers.values()) / count
    return metrics


class ValidationReport:
    def __init__(self) -> None:
        self.warned: set[str] = set()

    def log(self, scorers: dict[str, Scorer], title: str, *, with_examples: bool) -> None:
        for name, scorer in scorers.items():
            lines = [f"{title}, {name}: {'; '.join(overview(scorer))}", *lines_by_pair(scorer)]
            for example in scorer.examples.first(EXAMPLES_SHOWN if with_examples else 0):
                for who, text in example.items():
                    lines.append(f"  {who:<10}  {' '.join(text.split())[:EXAMPLE_WIDTH]}")
            log.info("\n".join(lines))
            for _, reason in scorer.unreadable:
                self.warn_once(reason, f"Not scored: {reason}")
        if any(x.translations for scorer in scorers.values() for x in scorer.raw.values()):
            self.log_ranking_rule(next(iter(pooled(scorers))))

    def log_ranking_rule(self, head: str) -> None:
        if "ranking" not in self.warned:
            self.warned.add("ranking")
            log.info(
                f"Some rows translate, so the best model is picked by the {head} head's error "
                "rate over all rows, translations included. val/wer_all is that WER."
            )

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            log.warning(message)


def overview(scorer: Scorer) -> Iterator[str]:
    for head, scores in scorer.result().items():
        raw = scorer.raw[head]
        text = f"{head} {rates(scores.main, raw.main if scorer.normalizer else None)}"
        if scorer.lexicon:
            text += f", PER {scorer.phone_errors.rate:.2%}"
        if raw.quality:
            joint = " on transcripts, and" if scores.of_task(translates=False).utterances else ","
            text += f"{joint} {describe(raw.quality)} on translations"
        if faults := scorer.faults[head]:
            text += f", hypotheses that loop or hit the length limit: {faults:,}"
        yield text
    if scorer.unreadable:
        yield f"unreadable utterances left out: {len(scorer.unreadable):,}"


def lines_by_pair(scorer: Scorer) -> list[str]:
    """None for a set of one pair, which the overview has covered."""
    by_pair: dict[Pair, list[str]] = {}
    for head, scores in scorer.result().items():
        raw = scorer.raw[head]
        for pair in scores.pairs:
            text = rates(scores.errors[pair], raw.errors[pair] if scorer.normalizer else None)
            if quality := raw.qualities.get(pair):
                text += f", {describe(quality)}"
            by_pair.setdefault(pair, []).append(f"{head} {text}")
    if len(by_pair) < 2:
        return []
    return [f"  {pair.task} {pair}: {'; '.join(texts)}" for pair, texts in by_pair.items()]


def rates(score: Score, raw: Score | None) -> str:
    text = f"WER {score.words.rate:.2%}, CER {score.characters.rate:.2%}"
    return f"{text} normalised (raw WER {raw.words.rate:.2%})" if raw else text


def describe(quality: Quality) -> str:
    return f"BLEU {quality.bleu:.2f}, chrF {quality.chrf:.2f}"
