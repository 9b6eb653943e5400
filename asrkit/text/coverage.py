"""What a tokenizer cannot write of the training text. A run says so, or does not start."""

import logging
from collections import Counter
from collections.abc import Sequence

from asrkit.errors import UserError
from asrkit.text.orthography import without_punctuation
from asrkit.text.tags import TAG, count_tags
from asrkit.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MOST_SHOWN = 30


def check_coverage(
    tokenizer: Tokenizer, texts: Sequence[str], limit: float, key: str, remedy: str
) -> None:
    """Refuse `texts` if over `limit` of their characters are unknown. Else log what is left out.

    Args:
        tokenizer: The run's.
        texts: Those of data.train.
        limit: The value of the config key `key`.
        key: For the message.
        remedy: A sentence on how to get a tokenizer that can write them.
    """
    # A text may be writable in whole pieces although its characters alone are not.
    lacking = set(filter(tokenizer.lacks, set().union(*texts)))
    unknown: Counter[str] = Counter()
    for text in (text for text in texts if not lacking.isdisjoint(text)):
        unknown.update(x for x in tokenizer.unknown_characters(text).elements() if not TAG.match(x))
    total = sum(map(len, texts))
    if unknown.total() > limit * total:
        raise UserError(
            f"The model cannot write {unknown.total() / total:.1%} of the characters in "
            f"data.train, which is over {key}={limit:g}: {listed(unknown)}. "
            f"{advice(tokenizer, unknown, limit * total)} {remedy}"
        )
    if unknown:
        log.warning(
            "The tokenizer cannot write these characters of the training text, so the model will "
            f"get their words wrong: {listed(unknown)}. {remedy} "
            "`asrkit check --model` finds their rows."
        )
    log_tags(tokenizer, count_tags(texts))


def advice(tokenizer: Tokenizer, unknown: Counter[str], allowed: float) -> str:
    in_lower_case = {c: n for c, n in unknown.items() if any(map(tokenizer.lacks, c.lower()))}
    if sum(in_lower_case.values()) <= allowed:
        return "Lower-casing the transcripts would fix it (data.normalize=[case])."
    if sum(n for c, n in in_lower_case.items() if without_punctuation(c).strip()) <= allowed:
        return "data.normalize=[case,punctuation] would fix it."
    return "Lower-casing would not fix it."


def log_tags(tokenizer: Tokenizer, tags: Counter[str]) -> None:
    outcomes = "left out of the targets", "one token each", "spelled in full"
    by_outcome: dict[str, Counter[str]] = {outcome: Counter() for outcome in outcomes}
    for tag, count in tags.items():
        tokens = sum(not tokenizer.is_space(token) for token in tokenizer.encode_known(tag))
        by_outcome[outcomes[min(tokens, 2)]][tag] = count
    for outcome, own in by_outcome.items():
        if own:
            log.info(f"Tags       {outcome}: {listed(own)}")


def listed(counts: Counter[str]) -> str:
    shown = ", ".join(f"{text!r} ({count:,})" for text, count in counts.most_common(MOST_SHOWN))
    hidden = len(counts) - MOST_SHOWN
    return f"{shown}, and {hidden} more" if hidden > 0 else shown
