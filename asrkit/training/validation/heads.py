"""A validation's scores by head, and the head that it makes the model's default."""

from asrkit.metrics.tasks import TaskScores
from asrkit.training.validation.scorer import Scorer

# Past this, a head that writes nothing can have a lower WER than one that misspells every word.
HIGHEST_TELLING_WER = 0.5


def pooled(scorers: dict[str, Scorer]) -> dict[str, TaskScores]:
    """Each head's scores over all the sets. A head that has translated comes first."""
    results = [scorer.result() for scorer in scorers.values()]
    [first, *_] = scorers.values()
    heads = {h: TaskScores.joined(x[h] for x in results if h in x) for h in first.heads}
    ordered = sorted(heads, key=lambda head: not heads[head].translations)
    return {head: heads[head] for head in ordered if heads[head].errors}


def heads_compete(scorers: dict[str, Scorer]) -> bool:
    """They do not in a model with prompts, which another head might not follow."""
    [first, *_] = scorers.values()
    return not first.prompter.format


def better_head(scorers: dict[str, Scorer]) -> str | None:
    """The head that has beaten the model's first one, if any: by WER, and else by CER."""
    if not heads_compete(scorers):
        return None
    rates = {
        head: (min(x.total.words.rate, HIGHEST_TELLING_WER), x.total.characters.rate)
        for head, x in pooled(scorers).items()
    }
    best = min(rates, key=rates.__getitem__)
    return None if best == next(iter(rates)) else best
