"""What to try when validation shows that a head stays blank, loops, or mostly deletes."""

from collections.abc import Iterator

from asrkit.heads import HEADS
from asrkit.metrics.error_counts import Score
from asrkit.settings import flatten
from asrkit.training.config import RunConfig
from asrkit.training.optim.schedules import Schedule
from asrkit.training.validation.heads import pooled
from asrkit.training.validation.scorer import Scorer

USUAL_BLANK_STEPS = 200  # every run starts by emitting only blanks
TRIAL_RUN_STEPS = 50  # nobody expects a shorter run to learn
# Of the character errors. A weak but sound CTC model's deletions are up to half.
MOSTLY = 0.6
NOTABLE_DELETIONS = 0.03  # of the references' characters
MORE_STEPS = "more steps (a longer run, or a smaller data.batch_duration)"
FOR_NEW_TOKENS = f"finetune.token_lr=0.004 or more, fewer new pieces, or {MORE_STEPS}"


def not_learning(
    scorers: dict[str, Scorer], step: int, schedule: Schedule, config: RunConfig
) -> Iterator[tuple[str, str]]:
    """Warnings, each with its topic, once the model has had time to find an alignment."""
    warmup = schedule.warmup_steps
    overdue = step >= min(max(3 * warmup, USUAL_BLANK_STEPS), schedule.total_steps)
    if not overdue or step <= warmup or step < TRIAL_RUN_STEPS:
        return
    [first, *_] = scorers.values()
    decoders = [head for head in first.heads if HEADS[head].takes_prompt]
    for head in decoders:
        if symptom := symptom_of(scorers, head):
            yield (
                head,
                f"The model's {head} head {symptom} at step {step}, and warm-up ended at step "
                f"{warmup}, so it may not attend to the audio yet. Check that the texts belong "
                "to the audio. Then try more steps, an optim.lr 3 times lower, or a CTC head "
                "beside it, which teaches the encoder sooner.",
            )
    if blank := [x for x in first.heads if x not in decoders and is_blank(scorers, x)]:
        yield (
            "blank",
            f"The model's {' and '.join(blank)} output is still all blank at step {step}, and "
            f"warm-up ended at step {warmup}. Check that the transcripts belong to the audio. "
            f"Then try {'; or '.join(remedies(config, first))}.",
        )


def mostly_deletions(scorers: dict[str, Scorer], step: int, config: RunConfig) -> str | None:
    """A warning on a run's last validation."""
    if step < TRIAL_RUN_STEPS:
        return None
    counts = {head: x.total.characters for head, x in pooled(scorers).items()}
    shares = [
        f"{x.deletions / x.errors:.0%} of the {head} head's"
        for head, x in counts.items()
        if x.deletions > max(MOSTLY * x.errors, NOTABLE_DELETIONS * x.reference_length)
        and not is_blank(scorers, head)
    ]
    if not shares:
        return None
    [first, *_] = scorers.values()
    return (
        f"The errors are mostly deletions: {' and '.join(shares)} character errors. A model that "
        "is unsure of a token emits blank. Check that the references hold only what is said, and "
        "that the training texts hold all of it. Then try "
        f"{'; or '.join(remedies(config, first))}."
    )


def remedies(config: RunConfig, scorer: Scorer) -> Iterator[str]:
    """Against too many blanks. They leave out what the run has done already."""
    if config.vocabulary in ("extend", "replace"):
        yield FOR_NEW_TOKENS
        return
    if not config.finetune:
        if config.tokenizer.kind in ("bpe", "unigram") and not config.tokenizer.lexicon:
            yield "tokenizer.kind=char (word, for a small closed set of words)"
        if scorer.bundle.model.frame_seconds > 0.05:
            yield "more frames a second (half the model.encoder.subsampling)"
    if flatten(scorer.bundle.config).get("augment.time_masks"):
        yield "less masking (model.augment.time_masks=0)"
    yield MORE_STEPS
    yield "an optim.lr 3 times lower"


def total(scorers: dict[str, Scorer], head: str) -> Score:
    return sum((scorer.raw[head].total for scorer in scorers.values()), Score())


def is_blank(scorers: dict[str, Scorer], head: str) -> bool:
    characters = total(scorers, head).characters
    return characters.deletions > 0.98 * characters.reference_length  # allowing a stray letter


def symptom_of(scorers: dict[str, Scorer], head: str) -> str | None:
    """How a decoder shows that it has not learnt to attend. It has no blank to fall back on."""
    if is_blank(scorers, head):
        return "still writes nothing"
    if 2 * sum(x.faults[head] for x in scorers.values()) > total(scorers, head).utterances:
        return "still loops or hits the length limit on most utterances"
    groups = [own for scorer in scorers.values() for own in scorer.examples.by_pair.values()]
    references, hypotheses = (
        sum(len({example[who] for example in own}) for own in groups) for who in ("reference", head)
    )
    return "still writes one text for most audio" if 0 < 4 * hypotheses <= references else None
