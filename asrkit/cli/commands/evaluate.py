"""Score a model on data that has transcripts. Case and punctuation count in the raw figures.

Where hypotheses and references plainly differ in those, normalised figures are given too.
Rows that translate also get BLEU and chrF, by language pair.
With -o, a job that was killed resumes when the same command is run again.

examples:
  asrkit evaluate runs/digits data/test.jsonl -o hypotheses.jsonl
  asrkit evaluate runs/digits data/test.jsonl decoding.beam=4 --report errors.html
"""

import argparse
import logging
import os
from itertools import chain
from typing import TYPE_CHECKING

from asrkit.cli import model_arguments, scoring_arguments
from asrkit.cli.console import Parser, user_path
from asrkit.cli.overwriting import refuse_to_overwrite, refuse_to_overwrite_audio
from asrkit.files import atomic_write, refuse_unwritable, write_text
from asrkit.logs import as_json
from asrkit.settings import construct

if TYPE_CHECKING:
    from asrkit.inference.recognizer import Recognizer

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    usage = "MODEL DATA... [--json] [--report FILE] [-o FILE] [KEY=VALUE...]"
    parser = Parser("evaluate", __doc__, usage)
    scoring_arguments.add(parser, "DATA")
    content = "write the rows as a manifest, each with its hypothesis, confidence and errors"
    parser.add_argument("-o", "--output", metavar="FILE", type=user_path, help=content)
    meaning = (
        "a NeMo or lhotse manifest, a Shar or Kaldi folder, a table, Parquet, WebDataset shards or "
        "NeMo's input_cfg, on disk or at a URL"
    )
    options = model_arguments.parse(parser, arguments, "DATA", meaning, "evaluate")
    if options.config["decoding"].get("nbest") != 1:
        parser.error("decoding.nbest has no effect here; `asrkit transcribe` lists the texts")
    scoring_arguments.check_report(parser, options.report, model_arguments.paths_read(options))
    if options.output:
        refuse_to_overwrite(options.output, model_arguments.paths_read(options))
        if options.report and os.path.realpath(options.report) == os.path.realpath(options.output):
            parser.error("-o and --report name the same file")
    return model_arguments.run_with_recognizer(score, options, resumes=True)


def score(options: argparse.Namespace, recognizer: "Recognizer") -> int:
    # These imports are deferred, so that --help answers at once.
    from asrkit.data.index import open_corpus
    from asrkit.evaluation.describe import describe
    from asrkit.evaluation.evaluate import evaluate
    from asrkit.evaluation.manifest import manifest_lines
    from asrkit.evaluation.prompts import rows_for_head
    from asrkit.evaluation.report import report_page
    from asrkit.evaluation.scoring import ScoringConfig

    scoring = construct(ScoringConfig, options.config["scoring"], "scoring")
    normalizer = scoring.normalizer()
    keys = model_arguments.reader_keys(options, recognizer)
    is_rank_zero = recognizer.ranks.is_rank_zero
    corpora = [open_corpus(path, **keys) for path in options.inputs]
    recognizer.check_prompts(rows_for_head(recognizer, corpus) for corpus in corpora)
    outputs = [path for path in (options.output, options.report) if path and is_rank_zero]
    for path in outputs:
        refuse_to_overwrite_audio(path, chain(*corpora))
        refuse_unwritable(path)
    evaluations = []
    for corpus in corpora:
        evaluation = evaluate(recognizer, corpus, normalizer, automatic=scoring.is_automatic)
        evaluations.append(evaluation)
        if is_rank_zero:
            for reason in evaluation.unreadable:
                log.error("Not scored: %s", reason)
            text = as_json(evaluation.summary()) if options.json else describe(evaluation)
            print(text, flush=True)
    if options.output in outputs:
        with atomic_write(options.output) as file:
            for x in evaluations:
                lines = manifest_lines(x.corpus, x.outcomes, recognizer.prompter, x)
                file.writelines(line.encode() for line in lines)
    if options.report in outputs:
        write_text(options.report, report_page(options.model, evaluations))
    for path in outputs:
        log.info("Wrote %s", path)
    return int(any(evaluation.unreadable for evaluation in evaluations))
