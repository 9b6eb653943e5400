"""Score hypotheses from any system, as `evaluate` does, or compare those of two systems.

Each row of FILE has a reference in "text" and a hypothesis in "pred_text", as `evaluate -o` and
NeMo write them. No model or audio is needed. With two files, a paired bootstrap says whether the
difference is real. It is over speakers if the rows have a "speaker".

example:
  asrkit score teacher.jsonl student.jsonl --report differences.html
"""

import logging

from asrkit.cli import scoring_arguments
from asrkit.cli.console import Parser
from asrkit.config.composition import split_overrides
from asrkit.files import expand_home, write_text
from asrkit.logs import as_json
from asrkit.settings import construct

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    parser = Parser("score", __doc__, "FILE [OTHER] [--json] [--report FILE.html] [KEY=VALUE...]")
    meaning = "a .jsonl file of references and hypotheses"
    parser.add_argument("file", metavar="FILE", type=expand_home, help=meaning)
    meaning = "another system's, for the same utterances in any order"
    parser.add_argument("other", metavar="OTHER", type=expand_home, nargs="?", help=meaning)
    scoring_arguments.add(parser, "file, and for their difference")
    rest, config = split_overrides(arguments, "score")
    options = parser.parse_intermixed_args(rest)
    paths = [path for path in (options.file, options.other) if path is not None]

    # These imports are deferred, so that --help answers at once.
    from asrkit.evaluation.comparison.difference import TwoSystems
    from asrkit.evaluation.comparison.pairing import pair_rows
    from asrkit.evaluation.comparison.report import comparison_page
    from asrkit.evaluation.describe import describe
    from asrkit.evaluation.hypotheses import read_hypotheses, score_files
    from asrkit.evaluation.report import report_page
    from asrkit.evaluation.scoring import ScoringConfig

    scoring = construct(ScoringConfig, config["scoring"], "scoring")
    read = [*paths, *filter(None, [scoring.substitutions])]
    scoring_arguments.check_report(parser, options.report, read)
    normalizer = scoring.normalizer()
    files = [*map(read_hypotheses, paths)]
    partners = pair_rows(files[0].rows, files[1].rows) if len(files) == 2 else None
    results = score_files(files, normalizer, automatic=scoring.is_automatic)
    systems = TwoSystems.of(results[0], results[1], partners) if partners else None
    if options.report:
        page = comparison_page(systems) if systems else report_page(paths[0], results)
        write_text(options.report, page)
    for result in results:
        for reason in result.unreadable:
            log.warning("Not scored: %s", reason)
        print(as_json(result.summary()) if options.json else describe(result))
        for warning in result.warnings if options.json else ():
            log.warning("%s: %s", result.corpus.path, warning)
    if systems:
        print(as_json(systems.summary()) if options.json else systems.describe())
    if options.report:
        log.info("Wrote %s", options.report)
    return 0
