"""What `transcribe` and `align` share: where their transcripts go, and in what format."""

import argparse
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from asrkit.cli.console import Parser, refuse_to_overwrite
from asrkit.errors import UserError
from asrkit.files import atomic_write

if TYPE_CHECKING:
    from asrkit.data.corpus import Corpus
    from asrkit.inference.transcript import Outcome

log = logging.getLogger(__name__)

FORMATS = ("txt", "jsonl", "srt", "vtt", "ctm")
SUBTITLES = ("srt", "vtt")


def add_arguments(parser: Parser, formats: Sequence[str]) -> None:
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, help="instead of standard output"
    )
    parser.add_argument(
        "--format", choices=formats, help=f"by default that of FILE's name, or {formats[0]}"
    )


def settle(parser: Parser, options: argparse.Namespace, formats: Sequence[str]) -> None:
    """Fill in `format`, and refuse an `output` that would destroy something."""
    suffix = ""
    if options.output:
        options.output = options.output.expanduser()
        suffix = options.output.suffix.lower()[1:]
        keys = options.config["decoding"]
        files = [keys[key] for key in ("lm", "boost") if isinstance(keys.get(key), str)]
        refuse_to_overwrite(options.output, [options.model, *options.inputs, *files])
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
) -> int:
    """Do `work` on every rank, write on the first, and return the exit code."""
    from asrkit.inference.formats import lines_of, subtitles, with_times_of_its_id

    kind = options.format
    if kind in SUBTITLES:
        utterances = [utterance for corpus in corpora for utterance in corpus]
        if (count := len({utterance.source for utterance in utterances})) > 1:
            raise UserError(
                f"A {kind} file is for one recording, and the input has {count}. Give one at a "
                "time, or use --format jsonl or ctm."
            )
    if not is_rank_zero:
        work()
        return 0
    # Opened first, so that an output that cannot be written is refused before the work.
    with atomic_write(options.output) if options.output else nullcontext(sys.stdout.buffer) as file:
        outcomes = work()
        failures = [outcome for outcome in outcomes if isinstance(outcome, UserError)]
        if len(failures) == len(outcomes):
            others = f" The other {len(failures) - 1} failed too." if len(failures) > 1 else ""
            raise UserError(f"{failures[0]}{others}")
        for failure in failures:
            log.error("%s", failure)
        if kind in SUBTITLES:
            words = [
                word.later_by(utterance.offset)
                for utterance, outcome in zip(utterances, outcomes, strict=True)
                if not isinstance(outcome, UserError)
                for word in outcome.words
            ]
            texts = [subtitles(sorted(words, key=lambda word: word.start), kind)]
        else:
            gap = "\n" if kind == "txt" else ""  # there, only its place says whose a line is
            if kind == "ctm":
                outcomes = [*map(with_times_of_its_id, outcomes, chain(*corpora))]
            texts = [gap if isinstance(x, UserError) else lines_of(x, kind) for x in outcomes]
        file.writelines(text.encode(errors="surrogateescape") for text in texts)
        file.flush()
    return 1 if failures else 0
