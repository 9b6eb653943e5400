"""The page that shows where two systems differ, and then each one's errors."""

from collections.abc import Iterator
from itertools import starmap

from asrkit.evaluation import markup
from asrkit.evaluation.comparison.difference import Paired, TwoSystems
from asrkit.evaluation.report import (
    LEGEND,
    MAX_PLAYABLE,
    confusion,
    corpus_section,
    duration_groups,
    facts,
    marked_text,
    player,
    speaker_groups,
)
from asrkit.metrics.error_counts import Score

ORDERS = ("largest change", "second better", "second worse", "order in the file")


def comparison_page(systems: TwoSystems) -> str:
    results = systems.first, systems.second
    each = (part for result in results for part in corpus_section(result, playable=0))
    return markup.page("{} and {}".format(*systems.names), [*differences(systems), *each])


def differences(systems: TwoSystems) -> Iterator[str]:
    shown = systems.normalized or systems.raw
    yield "<h2>Where they differ</h2>"
    yield from (f"<p>{markup.text(line)}</p>" for line in systems.lines())
    text = "normalised" if systems.normalized else "raw"
    yield markup.note(
        "The first is {}, and the second {}. A change is the second less the first. ".format(
            *systems.names
        )
        + f"What follows is of the {text} text."
    )
    tables = {"Confusions that changed": changed_confusions(shown)}
    for name, groups in (("speaker", speaker_groups), ("duration", duration_groups)):
        if ours := groups(shown.utterances, shown.first):
            theirs = groups(shown.utterances, shown.second)
            tables[f"WER by {name}"] = by_group(name, ours, theirs)
    yield markup.columns(tables)
    yield from changed_utterances(shown)


def changed_confusions(paired: Paired) -> str:
    first, second = paired.first.confusions(), paired.second.confusions()
    rows = [
        (
            confusion(edit),
            f"{first[edit]:,}",
            f"{second[edit]:,}",
            f"{second[edit] - first[edit]:+,}",
        )
        for edit, _ in ((first - second) + (second - first)).most_common()
    ]
    return markup.long_table(["reference → hypothesis", "first", "second", "change"], rows)


def by_group(name: str, first: dict[str, Score], second: dict[str, Score]) -> str:
    changes = {key: second[key].words.rate - first[key].words.rate for key in first}
    keys = sorted(first, key=lambda key: -abs(changes[key])) if name == "speaker" else first
    rows = []
    for key in keys:
        rates = (f"{side[key].words.rate:.1%}" for side in (first, second))
        change = f"{100 * changes[key]:+.1f}"
        rows.append((key, f"{first[key].words.reference_length:,}", *rates, change))
    return markup.long_table([name, "words", "first", "second", "change"], rows)


def changed_utterances(paired: Paired) -> Iterator[str]:
    extra, sides = paired.extra_errors, {"first": paired.first, "second": paired.second}
    texts = zip(paired.first.hypotheses, paired.second.hypotheses, strict=True)
    changed = [n for n, (ours, theirs) in enumerate(texts) if ours.split() != theirs.split()]
    changed.sort(key=lambda number: -abs(extra[number]))

    def article(place: int, number: int) -> str:
        first, second = (side.scores[number].words for side in sides.values())
        errors = f"from {first.errors} to {second.errors} errors in {first.reference_length} words"
        lines = {name: marked_text(side, number) for name, side in sides.items()}
        keys = -abs(extra[number]), extra[number], -extra[number], number
        utterance = paired.utterances[number]
        audio = player(utterance) if place < MAX_PLAYABLE else ""
        return markup.article([*facts(utterance), errors], lines, keys, audio)

    better, worse = sum(x < 0 for x in extra), sum(x > 0 for x in extra)
    yield (
        '<h3>Utterances that changed</h3><p class="note">The hypotheses differ in '
        f"{len(changed):,} of {len(extra):,}. The second has fewer errors in {better:,}, and "
        f"more in {worse:,}: {LEGEND}.</p>"
    )
    # Few at first, so that the sections below stay within reach.
    items = starmap(article, enumerate(changed))
    yield markup.articles(items, len(changed), ORDERS, at_first=MAX_PLAYABLE)
