"""Cut recordings of any length into training utterances, at pauses, and write their manifest.

A recording's transcript is its row's text, or the .txt, .srt or .vtt file of the same name beside
it. The stretches in which that agrees with what MODEL recognises are kept, as it spells them. A
recording with no transcript gets pseudo-labels. A job that is killed resumes when run again.

examples:
  asrkit segment nvidia/parakeet-ctc-0.6b talks/ -o talks.jsonl trainer.precision=int8
  asrkit segment runs/calls calls/ -o calls.jsonl data.channels=split segment.max_duration=12
"""

import argparse
import json
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from asrkit.cli import model_arguments
from asrkit.cli.console import Parser, user_path
from asrkit.cli.overwriting import refuse_to_overwrite, refuse_to_overwrite_audio
from asrkit.errors import UserError
from asrkit.files import TRANSCRIPT_SUFFIXES, atomic_write, cannot_write, is_stream
from asrkit.segmentation.options import SegmentOptions
from asrkit.segmentation.tally import Tally
from asrkit.settings import construct

if TYPE_CHECKING:
    from asrkit.inference.recognizer import Recognizer
    from asrkit.segmentation.recordings import Result

log = logging.getLogger(__name__)

KEYS_HELP = """
  segment.transcripts  false ignores them, and writes pseudo-labels for every recording (true)
  segment.min_duration of a segment, in seconds (0.5); segment.max_duration likewise (20)
  segment.min_pause    the seconds between two words from which a cut may be made there (0.2)
  segment.padding      the seconds of a pause that are kept at each end of a segment (0.25)
  segment.tolerance    from 0 to 1: how far a recognised word may be from the written one (0.25)
  segment.max_cer      of a segment's recognised text against its written text (0.15)"""


def main(arguments: list[str]) -> int:
    parser = Parser("segment", __doc__, "MODEL INPUT... -o FILE.jsonl [--json] [KEY=VALUE...]")
    parser.epilog = KEYS_HELP
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=user_path, required=True, help="the manifest"
    )
    parser.add_argument("--json", action="store_true", help="print the summary as a line of JSON")
    parser.set_defaults(format="jsonl")  # so the words are timed
    meaning = "an audio or video file, a folder of them, or DATA as for `evaluate`"
    options = model_arguments.parse(parser, arguments, "INPUT", meaning, "segment")
    options.segment = construct(SegmentOptions, options.config["segment"], "segment")
    if options.config["decoding"].get("nbest") != 1:
        parser.error("decoding.nbest has no effect here, since only the best text is used")
    refuse_to_overwrite(options.output, model_arguments.paths_read(options))
    if os.path.realpath(options.output).lower().endswith(TRANSCRIPT_SUFFIXES):
        parser.error(f"{options.output} names a transcript. End the manifest's name in .jsonl")
    return model_arguments.run_with_recognizer(segment, options, resumes=True)


def segment(options: argparse.Namespace, recognizer: "Recognizer") -> int:
    # These imports are deferred, so that --help answers at once.
    from more_itertools import consume

    from asrkit.segmentation.recordings import refuse_unfit, segment_corpora

    corpora = model_arguments.open_inputs(options, recognizer, long_texts=True, text_files=True)
    refuse_unfit(recognizer, corpora)
    refuse_to_overwrite_audio(options.output, chain(*corpora))
    results = segment_corpora(recognizer, corpora, options.segment)
    if not recognizer.ranks.is_rank_zero:
        consume(results)
        return 0
    tally = write(options.output, results, is_single=sum(map(len, corpora)) == 1)
    summary = json.dumps(tally.summary()) if options.json else tally.describe()
    print(summary, file=sys.stderr if is_stream(options.output) else sys.stdout)
    if not tally.segments:
        raise UserError(f"No segment was kept, so {options.output} is not written. See why above.")
    return 1 if tally.failed else 0


def write(output: Path, results: Iterable["Result"], *, is_single: bool) -> Tally:
    """The rows wait in a file with no name, of which a kill leaves nothing behind."""
    tally = Tally()
    with tempfile.TemporaryFile() as rows:
        for result in results:
            if result.failure and is_single:
                raise result.failure
            if result.failure:
                log.error("%s", result.failure)
            tally += result.tally
            try:
                rows.write(result.lines)
                rows.flush()
            except OSError as error:
                raise cannot_write(Path(tempfile.gettempdir()), error) from error
        if tally.segments:
            rows.seek(0)
            with atomic_write(output) as file:
                shutil.copyfileobj(rows, file)
    return tally
