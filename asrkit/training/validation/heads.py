"""A validation's scores by head, and the head that it makes the model's default."""

from asrkit.metrics.tasks import TaskScores
from asrkit.training.validation.scorer import Scorer

# Past this the CER ranks, since to write nothing can give a lower WER than to misspell each word.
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


def best_first(scorers: dict[str, Scorer]) -> dict[str, TaskScores]:
    """`pooled`, in order of WER and then of CER if the heads compete."""

    def rates(head: str) -> tuple[float, float]:
        total = heads[head].total
        return min(total.words.rate, HIGHEST_TELLING_WER), total.characters.rate

    heads = pooled(scorers)
    return {x: heads[x] for x in sorted(heads, key=rates)} if heads_compete(scorers) else heads


def better_head(scorers: dict[str, Scorer]) -> str | None:
    """The head that has beaten the model's first one, if any."""
    [best, *_], [first, *_] = best_first(scorers), pooled(scorers)
    return None if best == first else best
