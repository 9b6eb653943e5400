"""A result in a few lines of text."""

from typing import Any

from asrkit.evaluation.result import Result
from asrkit.logs import printable


def describe(result: Result) -> str:
    summary = result.summary()
    normalized = summary.get("normalized")
    headline = rates(summary)
    if summary.get("head"):
        headline += f" with the {summary['head']} head"
    if "rescored" in summary:
        headline += " and attention rescoring"
    if normalized:
        headline += f"; normalised WER {normalized['wer']:.2%}"
    if "bleu" in summary:
        translated = result.raw.tasks.of_task(translates=True).utterances
        scores = f"{quality(summary)} on the {translated:,} utterances that translate"
        if translated < len(result.raw.rows):
            headline += f", on the {summary['utterances']:,} that transcribe"
        headline = f"{scores}; {headline}"
    speed = f"; RTFx {summary['rtfx']:,.0f}" if summary.get("rtfx") is not None else ""
    lines = [
        f"{summary['data']}: {headline}",
        "{substitutions:,} substituted, {deletions:,} deleted and {insertions:,} inserted, of "
        "{words:,} words in {utterances:,} utterances".format(**summary)
        + speed,
        interval(summary),
        *pair_lines(summary),
    ]
    if normalized:
        steps = ", ".join(normalized["normalizers"])
        lines.append(f"normalised: {rates(normalized)} ({steps}); {interval(normalized)}")
        lines += [f"normalised, {line}" for line in pair_lines(normalized)]
    if summary.get("unreadable"):
        lines.append(f"{summary['unreadable']:,} more could not be read")
    lines += result.conditions()
    if "bleu" in summary:
        lines.append("sacrebleu: BLEU {bleu_signature}; chrF {chrf_signature}".format(**summary))
    if model := result.describe_model():
        lines.append(f"model: {model}")
    return "\n  ".join(map(printable, [*lines, *result.notes()]))


def rates(figures: dict[str, Any]) -> str:
    mixed = f", mixed {figures['mer']:.2%}" if "mer" in figures else ""
    phones = f", PER {figures['per']:.2%}" if "per" in figures else ""
    return f"WER {figures['wer']:.2%}, CER {figures['cer']:.2%}{mixed}{phones}"


def quality(figures: dict[str, Any]) -> str:
    return f"BLEU {figures['bleu']:.2f}, chrF {figures['chrf']:.2f}"


def pair_line(task: dict[str, Any]) -> str:
    name = "{task} {source_lang}-{target_lang}, {utterances:,} utterances".format(**task)
    return f"{name}: {rates(task)}" + ("" if task["bleu"] is None else f", {quality(task)}")


def pair_lines(figures: dict[str, Any]) -> list[str]:
    tasks = figures.get("tasks", [])
    return [*map(pair_line, tasks)] if len(tasks) > 1 or "bleu" in figures else []


def interval(figures: dict[str, Any]) -> str:
    if figures["wer_interval"] is None:
        return "too few utterances for a 95% interval"
    return "95% interval of the WER: {:.2%} to {:.2%}".format(*figures["wer_interval"])
