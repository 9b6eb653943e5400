"""One HTML page of a model's errors, which needs no other file and holds no script."""

import base64
import io
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import pairwise
from pathlib import Path

import soundfile

from asrkit.data.audio.loading import load_audio
from asrkit.data.records import RowError, Utterance
from asrkit.evaluation.curves import metrics_beside, run_charts
from asrkit.evaluation.result import Result, Scored, figures
from asrkit.metrics.analysis import Comparison, Edit
from asrkit.metrics.error_counts import Score

MAX_UTTERANCES, MAX_PLAYABLE, MAX_ROWS = 200, 50, 15
PLAYED_SECONDS, PLAYED_RATE = 30, 16000
DURATION_BOUNDS = (1, 2, 4, 8, 16, 32)
POLICY = "default-src 'none'; style-src 'unsafe-inline'; media-src data:"


def report_page(model: str, results: Sequence[Result]) -> str:
    charts = run_charts(metrics) if (metrics := metrics_beside(model)) else {}
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>Errors of {escape(model)}</title>",
            f"<style>{Path(__file__).with_suffix('.css').read_text()}</style>",
            f"<h1>Errors of {escape(model)}</h1>",
            f'<p class="note">Model: {escape(results[0].describe_model() or "")}</p>',
            columns(charts),
            *(part for result in results for part in corpus_section(result)),
            "</html>",
        ]
    )


def corpus_section(result: Result) -> Iterator[str]:
    normalized = result.normalized
    shown = normalized or result.raw
    pairs = shown.tasks.pairs
    yield f"<h2>{escape(result.corpus.path)}</h2>"
    if len(result.raw.main.rows) < len(result.raw.rows):
        yield f"<h3>The {len(result.raw.main.rows):,} utterances that transcribe</h3>"
    yield overview(result)
    if len(pairs) > 1 or result.raw.tasks.quality:
        yield from by_pair(result)
    yield from (f'<p class="note">{escape(x)}</p>' for x in result.conditions())
    yield from (f"<p>{escape(note)}</p>" for note in result.notes())
    text = f"normalised text ({', '.join(normalized.steps)})" if normalized else "raw text"
    summary = result.summary()
    head = f", with the {summary['head']} head" if "head" in summary else ""
    unread = f" {summary['unreadable']:,} could not be read." if summary.get("unreadable") else ""
    yield (
        f'<p class="note">{len(result.raw.rows):,} utterances{head}.'
        f"{unread} What follows is of the {text}.</p>"
    )
    if len(pairs) < 2:
        yield from errors_of(result, shown)
        return
    for pair in pairs:
        yield f"<h2>{escape(f'{result.corpus.path}: {pair.task} {pair}')}</h2>"
        yield from errors_of(result, shown.of_pair(pair), len(pairs))


def errors_of(result: Result, scored: Scored, sections: int = 1) -> Iterator[str]:
    """One of a corpus's `sections`, which share the limits on utterances and on audio."""
    utterances, shown = [result.corpus[row] for row in scored.rows], scored.comparison
    confusions = [
        (f"{reference or '(inserted)'} → {hypothesis or '(deleted)'}", f"{count:,}")
        for (reference, hypothesis), count in shown.confusions().most_common(MAX_ROWS)
    ]
    tables = {"Top confusions": table(["reference → hypothesis", "times"], confusions)}
    tables["WER by duration"] = by_duration(utterances, shown)
    if any(utterance.speaker for utterance in utterances):
        tables["WER by speaker, worst first"] = by_speaker(utterances, shown)
    yield columns(tables)
    faults = [(result.faults or {}).get(row) for row in scored.rows]
    yield from worst_utterances(utterances, shown, faults, sections)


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
            f'<p class="note">sacrebleu: BLEU {escape(quality.bleu_signature)}; chrF '
            f"{escape(quality.chrf_signature)}. A translation can be right in other words than "
            "its reference's, which WER counts as errors.</p>"
        )


def overview(result: Result) -> str:
    sides = {"raw": figures(result.raw.main.comparison)}
    if result.normalized:
        sides["normalised"] = figures(result.normalized.main.comparison)
    rows = []
    for name, found in sides.items():
        ends = [f"{end:.2%}" for end in found["wer_interval"] or ()]
        rates = [f"{found['wer']:.2%}", " to ".join(ends) or "-"]
        rates += [f"{found['cer']:.2%}", f"{found['mer']:.2%}" if "mer" in found else "-"]
        counts = (found[kind] for kind in ("words", "substitutions", "deletions", "insertions"))
        rows.append([name, *rates, *(f"{count:,}" for count in counts)])
    header = ["text", "WER", "95% interval", "CER", "mixed"]
    return table([*header, "words", "substituted", "deleted", "inserted"], rows)


def by_duration(utterances: list[Utterance], comparison: Comparison) -> str:
    bounds = [0, *DURATION_BOUNDS]
    names = [*(f"{a} to {b} s" for a, b in pairwise(bounds)), f"over {bounds[-1]} s"]
    groups = summed([names[bisect(DURATION_BOUNDS, u.duration)] for u in utterances], comparison)
    return score_table("duration", [(name, groups[name]) for name in names if name in groups])


def by_speaker(utterances: list[Utterance], comparison: Comparison) -> str:
    groups = summed([utterance.speaker or "(none)" for utterance in utterances], comparison)
    worst = sorted(groups.items(), key=lambda group: -group[1].words.rate)
    return score_table("speaker", worst[:MAX_ROWS])


def summed(keys: list[str], comparison: Comparison) -> dict[str, Score]:
    groups: dict[str, Score] = defaultdict(Score)
    for key, score in zip(keys, comparison.scores, strict=True):
        groups[key] += score
    return groups


def score_table(name: str, groups: list[tuple[str, Score]]) -> str:
    rows = [(key, f"{s.words.reference_length:,}", f"{s.words.rate:.1%}") for key, s in groups]
    return table([name, "words", "WER"], rows)


def worst_utterances(
    utterances: list[Utterance], comparison: Comparison, faults: list[str | None], sections: int
) -> Iterator[str]:
    most, playable = (-(-limit // sections) for limit in (MAX_UTTERANCES, MAX_PLAYABLE))
    counts = [score.words for score in comparison.scores]
    wrong = [number for number, own in enumerate(counts) if own.errors]
    wrong.sort(key=lambda number: (-counts[number].errors, -counts[number].rate))
    yield (
        f'<h3>Utterances with the most errors</h3><p class="note">{len(wrong):,} have errors, of '
        f"which {min(len(wrong), most):,} are shown: <del>deleted</del>, "
        f"<ins>inserted</ins>, {marked(('reference', 'hypothesis'))}.</p>"
    )
    for place, number in enumerate(wrong[:most]):
        utterance, own = utterances[number], counts[number]
        about = [utterance.id, utterance.speaker, f"{utterance.duration:.1f} s"]
        about += [f"{own.errors} of {own.reference_length} words", faults[number]]
        yield (
            f'<article><div><p class="note">{escape(", ".join(filter(None, about)))}</p>'
            f'<p dir="auto">{" ".join(map(marked, comparison.edits(number)))}</p></div>'
            f"{player(utterance) if place < playable else ''}</article>"
        )


def marked(edit: Edit) -> str:
    reference, hypothesis = map(escape, edit)
    if reference == hypothesis:
        return reference
    if reference and hypothesis:
        return f'<span class="swap"><del>{reference}</del><ins>{hypothesis}</ins></span>'
    return f"<del>{reference}</del>" if reference else f"<ins>{hypothesis}</ins>"


def player(utterance: Utterance) -> str:
    if utterance.features:
        return ""
    if utterance.duration > PLAYED_SECONDS:
        utterance = utterance.part(0, PLAYED_SECONDS)
    try:
        samples = load_audio(utterance, PLAYED_RATE)
    except RowError:  # the file has gone since it was decoded
        return ""
    soundfile.write(encoded := io.BytesIO(), samples.clip(-1, 1), PLAYED_RATE, format="MP3")
    source = f"data:audio/mpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return f'<audio controls preload="metadata" src="{source}"></audio>'


def columns(parts: dict[str, str]) -> str:
    cells = "".join(f"<div><h3>{title}</h3>{part}</div>" for title, part in parts.items())
    return f'<div class="columns">{cells}</div>'


def table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    def line(cells: Iterable[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{line(head, 'th')}{''.join(line(row, 'td') for row in rows)}</table>"
