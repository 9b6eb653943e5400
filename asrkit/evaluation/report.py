"""One HTML page of a system's errors, which needs no other file."""

import base64
import io
import math
import unicodedata
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap

import soundfile

from asrkit.data.audio.loading import load_audio, with_duration
from asrkit.data.records import RowError, Utterance
from asrkit.evaluation.curves import metrics_beside, run_charts
from asrkit.evaluation.markup import article, articles, columns, long_table, note, page, table, text
from asrkit.evaluation.result import Result, Scored, figures
from asrkit.metrics.analysis import Comparison, Edit
from asrkit.metrics.error_counts import Score

UTTERANCES_AT_FIRST, MAX_PLAYABLE = 200, 50
PLAYED_SECONDS, PLAYED_RATE = 30, 16000
DURATION_BOUNDS = (1, 2, 4, 8, 16, 32)
ORDERS = ("most errors", "highest WER", "longest", "order in the file")
LEGEND = (
    "<del>deleted</del>, <ins>inserted</ins>, "
    '<span class="swap"><del>reference</del><ins>hypothesis</ins></span>'
)


def report_page(name: str, results: Sequence[Result]) -> str:
    """`name` is the MODEL, or the file of hypotheses."""
    parts = []
    if model := results[0].describe_model():
        charts = run_charts(metrics) if (metrics := metrics_beside(name)) else {}
        parts += [note(f"Model: {model}"), columns(charts)]
    parts += [part for result in results for part in corpus_section(result)]
    return page(f"Errors of {name}", parts)


def corpus_section(result: Result, playable: int = MAX_PLAYABLE) -> Iterator[str]:
    normalized = result.normalized
    shown = normalized or result.raw
    pairs = shown.tasks.pairs
    yield f"<h2>{text(result.corpus.path)}</h2>"
    if len(result.raw.main.rows) < len(result.raw.rows):
        yield f"<h3>The {len(result.raw.main.rows):,} utterances that transcribe</h3>"
    yield overview(result)
    if "per" in (summary := result.summary()):
        yield note("PER {per:.2%}, of {phones:,} phones, by greedy search.".format(**summary))
    if len(pairs) > 1 or result.raw.tasks.quality:
        yield from by_pair(result)
    yield from map(note, result.conditions())
    yield from (f"<p>{text(x)}</p>" for x in result.notes())
    kind = f"normalised text ({', '.join(normalized.steps)})" if normalized else "raw text"
    head = f", with the {name} head" if (name := summary["head"]) else ""
    unread = f" {len(result.unreadable):,} could not be read." if result.unreadable else ""
    yield (
        f'<p class="note">{len(result.raw.rows):,} utterances{head}.'
        f"{unread} What follows is of the {kind}.</p>"
    )
    if len(pairs) < 2:
        yield from errors_of(result, shown, playable)
        return
    for pair in pairs:
        yield f"<h2>{text(f'{result.corpus.path}: {pair.task} {pair}')}</h2>"
        yield from errors_of(result, shown.of_pair(pair), playable, len(pairs))


def errors_of(result: Result, scored: Scored, playable: int, sections: int = 1) -> Iterator[str]:
    """One of a corpus's `sections`, which share the limits on utterances and on audio."""
    utterances, shown = [result.corpus[row] for row in scored.rows], scored.comparison
    confusions = [(confusion(edit), f"{n:,}") for edit, n in shown.confusions().most_common()]
    tables = {"Top confusions": long_table(["reference → hypothesis", "times"], confusions)}
    if durations := duration_groups(utterances, shown):
        tables["WER by duration"] = score_table("duration", durations)
    if speakers := speaker_groups(utterances, shown):
        tables["WER by speaker"] = score_table("speaker", speakers)
    yield columns(tables)
    faults = [(result.faults or {}).get(row) for row in scored.rows]
    at_first, playable = (-(-x // sections) for x in (UTTERANCES_AT_FIRST, playable))
    yield from worst_utterances(utterances, shown, faults, at_first, playable)


def confusion(edit: Edit) -> str:
    reference, hypothesis = edit[0] or "(inserted)", edit[1] or "(deleted)"
    # Two words of Arabic or Hebrew would otherwise swap places, and the arrow would not turn.
    is_right_to_left = {"R", "AL"} & {*map(unicodedata.bidirectional, reference)}
    arrow = "→\N{LEFT-TO-RIGHT MARK}" if is_right_to_left else "→"
    return f"{reference} {arrow} {hypothesis}"


def by_pair(result: Result) -> Iterator[str]:
    rows = []
    for name, scored in {"raw": result.raw, "normalised": result.normalized}.items():
        for task in scored.figures()["tasks"] if scored else ():
            pair = "{task} {source_lang}-{target_lang}".format(**task)
            rates = [f"{task[key]:.2%}" for key in ("wer", "cer")]
            scores = ["-" if task[key] is None else f"{task[key]:.2f}" for key in ("bleu", "chrf")]
            rows.append([pair, name, f"{task['utterances']:,}", *rates, *scores])
    yield "<h3>By task and language pair</h3>"
    yield table(["task", "text", "utterances", "WER", "CER", "BLEU", "chrF"], rows)
    if quality := result.raw.tasks.quality:
        yield (
            f'<p class="note">sacrebleu: BLEU {text(quality.bleu_signature)}; chrF '
            f"{text(quality.chrf_signature)}. A translation can be right in other words than "
            "its reference's, which WER counts as errors.</p>"
        )


def overview(result: Result) -> str:
    sides = {"raw": figures(result.raw.main.comparison)}
    if result.normalized:
        sides["normalised"] = figures(result.normalized.main.comparison)
    rows, is_mixed = [], any("mer" in found for found in sides.values())
    for name, found in sides.items():
        ends = [f"{end:.2%}" for end in found["wer_interval"] or ()]
        rates = [f"{found['wer']:.2%}", " to ".join(ends) or "-"]
        rates += [f"{found['cer']:.2%}", *[f"{found.get('mer', found['wer']):.2%}"] * is_mixed]
        counts = (found[kind] for kind in ("words", "substitutions", "deletions", "insertions"))
        rows.append([name, *rates, *(f"{count:,}" for count in counts)])
    header = ["text", "WER", "95% interval", "CER", *["mixed"] * is_mixed]
    return table([*header, "words", "substituted", "deleted", "inserted"], rows)


def duration_groups(utterances: list[Utterance], comparison: Comparison) -> dict[str, Score]:
    """Shortest first, and without the rows that give no duration."""
    bounds = [0, *DURATION_BOUNDS]
    names = [*(f"{a} to {b} s" for a, b in pairwise(bounds)), f"{bounds[-1]} s or more"]
    keys = [
        names[bisect(DURATION_BOUNDS, x.duration)] if not math.isnan(x.duration) else ""
        for x in utterances
    ]
    groups = summed(keys, comparison)
    return {name: groups[name] for name in names if name in groups}


def speaker_groups(utterances: list[Utterance], comparison: Comparison) -> dict[str, Score]:
    """Worst first. Empty if no speaker is known."""
    if not any(utterance.speaker for utterance in utterances):
        return {}
    groups = summed([utterance.speaker or "(none)" for utterance in utterances], comparison)
    return dict(sorted(groups.items(), key=lambda group: -group[1].words.rate))


def summed(keys: list[str], comparison: Comparison) -> dict[str, Score]:
    groups: dict[str, Score] = defaultdict(Score)
    for key, score in zip(keys, comparison.scores, strict=True):
        groups[key] += score
    return groups


def score_table(name: str, groups: dict[str, Score]) -> str:
    rows = [(k, f"{s.words.reference_length:,}", f"{s.words.rate:.1%}") for k, s in groups.items()]
    return long_table([name, "words", "WER"], rows)


def worst_utterances(
    utterances: list[Utterance],
    comparison: Comparison,
    faults: list[str | None],
    at_first: int,
    playable: int,
) -> Iterator[str]:
    counts = [score.words for score in comparison.scores]
    order = sorted(range(len(counts)), key=lambda n: (-counts[n].errors, -counts[n].rate))

    def listed(place: int, number: int) -> str:
        utterance, own = utterances[number], counts[number]
        about = [*facts(utterance), f"{own.errors} of {own.reference_length} words", faults[number]]
        keys = place, -own.rate, -own.reference_length, number
        audio = player(utterance) if own.errors and place < playable else ""
        return article(about, {"": marked_text(comparison, number)}, keys, audio)

    wrong = sum(own.errors > 0 for own in counts)
    yield "<h3>Utterances</h3>"
    yield f'<p class="note">{wrong:,} of {len(counts):,} have errors: {LEGEND}.</p>'
    yield articles(starmap(listed, enumerate(order)), len(order), ORDERS, at_first)


def facts(utterance: Utterance) -> list[str | None]:
    """The offset is given where the id is only a path, which other rows may share."""
    start = (
        f"from {utterance.offset:.1f} s" if utterance.offset and not utterance.has_own_id else None
    )
    length = None if math.isnan(utterance.duration) else f"{utterance.duration:.1f} s"
    return [utterance.id, start, utterance.speaker and f"speaker {utterance.speaker}", length]


def marked_text(comparison: Comparison, number: int) -> str:
    return " ".join(map(marked, comparison.edits(number)))


def marked(edit: Edit) -> str:
    reference, hypothesis = map(text, edit)
    if reference == hypothesis:
        return reference
    if reference and hypothesis:
        return f'<span class="swap"><del>{reference}</del><ins>{hypothesis}</ins></span>'
    return f"<del>{reference}</del>" if reference else f"<ins>{hypothesis}</ins>"


def player(utterance: Utterance) -> str:
    if utterance.features or not utterance.audio:
        return ""
    try:
        if math.isnan(utterance.duration):
            utterance = with_duration(utterance)
        if utterance.duration > PLAYED_SECONDS:
            utterance = utterance.part(0, PLAYED_SECONDS)
        samples = load_audio(utterance, PLAYED_RATE)
    except RowError:  # the file has gone, or it was decoded on another machine
        return ""
    soundfile.write(encoded := io.BytesIO(), samples.clip(-1, 1), PLAYED_RATE, format="MP3")
    source = f"data:audio/mpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return f'<audio controls preload="metadata" src="{source}"></audio>'
