"""Score a model on data that has transcripts. Case and punctuation count in the raw figures.

Where hypotheses and references plainly differ in those, normalised figures are given too.
Rows that translate also get BLEU and chrF, by language pair.

example:
  asrkit evaluate runs/digits data/test.jsonl decoding.beam=4 --report errors.html
"""

import argparse
import logging
from contextlib import nullcontext
from itertools import chain
from typing import TYPE_CHECKING, Any

from asrkit.cli import model_arguments
from asrkit.cli.console import Parser, user_path
from asrkit.cli.overwriting import refuse_to_overwrite, refuse_to_overwrite_audio
from asrkit.files import atomic_write
from asrkit.logs import printable
from asrkit.settings import construct

if TYPE_CHECKING:
    from asrkit.evaluation.evaluate import Evaluation
    from asrkit.inference.recognizer import Recognizer

log = logging.getLogger(__name__)

KEYS_HELP = """
  scoring.normalize    any of [unicode,english,case,punctuation], for a second set of figures;
                       english is the Open ASR Leaderboard's, and [] gives none (auto)
  scoring.substitutions  a file of lines such as `mr => mister`, likewise"""


def main(arguments: list[str]) -> int:
    parser = Parser("evaluate", __doc__, "MODEL DATA... [--json] [--report FILE] [KEY=VALUE...]")
    parser.epilog = KEYS_HELP
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each DATA")
    parser.add_argument(
        "--report", metavar="FILE", type=user_path, help="write an HTML page of the errors"
    )
    meaning = (
        "a NeMo or lhotse manifest, a Shar or Kaldi folder, a table, Parquet, WebDataset shards or "
        "NeMo's input_cfg, on disk or at a URL"
    )
    options = model_arguments.parse(parser, arguments, "DATA", meaning, "evaluate")
    if options.config["decoding"].get("nbest") != 1:
        parser.error("decoding.nbest has no effect here; `asrkit transcribe` lists the texts")
    if options.report:
        if options.report.suffix.lower() not in (".html", ".htm"):
            parser.error(f"{options.report} will be a web page, so end its name in .html")
        refuse_to_overwrite(options.report, model_arguments.paths_read(options))
    return model_arguments.run_with_recognizer(score, options)


def score(options: argparse.Namespace, recognizer: "Recognizer") -> int:
    # These imports are deferred, so that --help answers at once.
    from asrkit.data.index import open_corpus
    from asrkit.evaluation.evaluate import evaluate
    from asrkit.evaluation.prompts import rows_for_head
    from asrkit.evaluation.report import report_page
    from asrkit.evaluation.scoring import ScoringConfig
    from asrkit.inference.formats import as_json

    scoring = construct(ScoringConfig, options.config["scoring"], "scoring")
    normalizer = scoring.normalizer()
    keys = model_arguments.reader_keys(options, recognizer)
    is_rank_zero = recognizer.ranks.is_rank_zero
    corpora = [open_corpus(path, **keys) for path in options.inputs]
    recognizer.check_prompts(rows_for_head(recognizer, corpus) for corpus in corpora)
    if options.report:
        refuse_to_overwrite_audio(options.report, chain(*corpora))
    evaluations = []
    # Opened first, so that a report that cannot be written is refused before the work.
    with atomic_write(options.report) if options.report and is_rank_zero else nullcontext() as page:
        for corpus in corpora:
            evaluation = evaluate(recognizer, corpus, normalizer, automatic=scoring.is_automatic)
            evaluations.append(evaluation)
            if is_rank_zero:
                for reason in evaluation.unreadable:
                    log.error("Not scored: %s", reason)
                text = as_json(evaluation.summary()) if options.json else describe(evaluation)
                print(text, flush=True)
        if page:
            page.write(printable(report_page(options.model, evaluations)).encode())
    if page:
        log.info("Wrote %s", options.report)
    return int(any(evaluation.unreadable for evaluation in evaluations))


def describe(evaluation: "Evaluation") -> str:
    from asrkit.evaluation.prompts import prompt_lines

    def rates(figures: dict[str, Any]) -> str:
        mixed = f", mixed {figures['mer']:.2%}" if "mer" in figures else ""
        return f"WER {figures['wer']:.2%}, CER {figures['cer']:.2%}{mixed}"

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

    result = evaluation.summary()
    normalized = result.get("normalized")
    beside = f"; normalised WER {normalized['wer']:.2%}" if normalized else ""
    rescored = " and attention rescoring" if evaluation.is_rescored else ""
    headline = f"{rates(result)} with the {result['head']} head{rescored}{beside}"
    if "bleu" in result:
        translated = evaluation.raw.tasks.of_task(translates=True).utterances
        scores = f"{quality(result)} on the {translated:,} utterances that translate"
        if translated < len(evaluation.raw.rows):
            headline += f", on the {result['utterances']:,} that transcribe"
        headline = f"{scores}; {headline}"
    lines = [
        f"{printable(result['data'])}: {headline}",
        "{substitutions:,} substituted, {deletions:,} deleted and {insertions:,} inserted, of "
        "{words:,} words in {utterances:,} utterances; RTFx {rtfx:,.0f}".format(**result),
        interval(result),
        *pair_lines(result),
    ]
    if normalized:
        steps = ", ".join(normalized["normalizers"])
        lines.append(f"normalised: {rates(normalized)} ({steps}); {interval(normalized)}")
        lines += [f"normalised, {line}" for line in pair_lines(normalized)]
    if result["unreadable"]:
        lines.append(f"{result['unreadable']:,} more could not be read")
    lines += prompt_lines(evaluation.prompts)
    if "bleu" in result:
        lines.append(f"sacrebleu: BLEU {result['bleu_signature']}; chrF {result['chrf_signature']}")
    lines += [
        f"model: {printable(evaluation.describe_model())}",
        *map(printable, evaluation.notes()),
    ]
    return "\n  ".join(lines)
