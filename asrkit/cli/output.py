"""What `transcribe` and `align` share: where their transcripts go, and in what format."""

import argparse
import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import TYPE_CHECKING

from asrkit.cli.console import Parser, user_path
from asrkit.cli.model_arguments import paths_read
from asrkit.cli.overwriting import refuse_to_overwrite, refuse_to_overwrite_audio
from asrkit.errors import UserError
from asrkit.files import atomic_write, refuse_unwritable

if TYPE_CHECKING:
    from asrkit.data.corpus import Corpus
    from asrkit.inference.transcript import Outcome

log = logging.getLogger(__name__)

FORMATS = ("txt", "jsonl", "manifest", "srt", "vtt", "ctm")


def add_arguments(parser: Parser, formats: Sequence[str]) -> None:
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=user_path, help="instead of standard output"
    )
    parser.add_argument(
        "--format", choices=formats, help=f"by default that of FILE's name, or {formats[0]}"
    )


def check_arguments(parser: Parser, options: argparse.Namespace, formats: Sequence[str]) -> None:
    """Fill in `format`, and refuse an `output` that would destroy something."""
    suffix = ""
    if options.output:
        suffix = options.output.suffix.lower()[1:]
        refuse_to_overwrite(options.output, paths_read(options))
    named = "jsonl" if suffix == "json" else suffix
    options.format = options.format or (named if named in FORMATS else formats[0])
    if options.format not in formats:
        parser.error(f"this command writes {' or '.join(formats)}, and not {options.format}")
    if options.config["decoding"].get("nbest") != 1 and options.format != "jsonl":
        parser.error("decoding.nbest has no effect without --format jsonl")


def write(
    options: argparse.Namespace,
    corpora: Sequence["Corpus"],
    work: Callable[[], list["Outcome"]],
    *,
    is_rank_zero: bool,
    lines_of: Callable[[list["Outcome"]], Iterable[str]] | None = None,
) -> int:
    """Do `work` on every rank, write on rank zero, and return the exit code.

    `lines_of` makes the output, for a format that `render` does not.
    """
    from asrkit.inference.formats import SUBTITLES, complaints, render

    kind = options.format
    if kind in SUBTITLES and (count := len({row.source for row in chain(*corpora)})) > 1:
        raise UserError(
            f"A {kind} file is for one recording, and the input has {count}. Give one at a time, "
            "or use --format jsonl or ctm."
        )
    if options.output:
        refuse_to_overwrite_audio(options.output, chain(*corpora))
    if not is_rank_zero:
        work()
        return 0
    if options.output:
        refuse_unwritable(options.output)
    outcomes = work()
    failures = [outcome for outcome in outcomes if isinstance(outcome, UserError)]
    if len(failures) == len(outcomes):
        others = f" The other {len(failures) - 1} failed too." if len(failures) > 1 else ""
        raise UserError(f"{failures[0]}{others}")
    for message in (messages := [*complaints(outcomes, chain(*corpora), kind)]):
        log.error("%s", message)
    texts = lines_of(outcomes) if lines_of else render(outcomes, chain(*corpora), kind)
    with atomic_write(options.output) if options.output else nullcontext(sys.stdout.buffer) as file:
        file.writelines(text.encode() for text in texts)
        file.flush()
    return 1 if messages else 0
