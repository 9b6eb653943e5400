"""The arguments that `evaluate` and `score` share."""

from collections.abc import Iterable
from pathlib import Path

from asrkit.cli.console import Parser, user_path
from asrkit.cli.overwriting import refuse_to_overwrite

KEYS_HELP = """
  scoring.normalize    any of [unicode,english,case,punctuation], for a second set of figures;
                       english is the Open ASR Leaderboard's, and [] gives none (auto)
  scoring.substitutions  a file of lines such as `mr => mister`, likewise"""


def add(parser: Parser, scored: str) -> None:
    parser.epilog = KEYS_HELP
    each = f"print a line of JSON for each {scored}"
    parser.add_argument("--json", action="store_true", help=each)
    parser.add_argument(
        "--report", metavar="FILE", type=user_path, help="write an HTML page of the errors"
    )


def check_report(parser: Parser, report: Path | None, inputs: Iterable[str | Path]) -> None:
    if report:
        if report.suffix.lower() not in (".html", ".htm"):
            parser.error(f"{report} will be a web page, so end its name in .html")
        refuse_to_overwrite(report, inputs)
