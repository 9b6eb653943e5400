"""Turn audio of any length into text, in input order.

txt is a line an utterance; jsonl and ctm add timed words; srt and vtt are subtitles.
Translations have no word times, and neither has a model whose only head is attention.

examples:
  asrkit transcribe runs/digits call.wav recordings/ -o out.jsonl
  asrkit transcribe canary.nemo talk.wav decoding.source_lang=en decoding.target_lang=de
"""

import argparse
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from asrkit.cli import model_arguments, output
from asrkit.cli.console import Parser

if TYPE_CHECKING:
    from asrkit.inference.recognizer import Recognizer


def main(arguments: list[str]) -> int:
    parser = Parser("transcribe", __doc__, "MODEL INPUT... [-o FILE] [--format F] [KEY=VALUE...]")
    output.add_arguments(parser, output.FORMATS)
    meaning = "an audio or video file, a folder of them, or DATA as for `evaluate`"
    options = model_arguments.parse(parser, arguments, "INPUT", meaning)
    output.check_arguments(parser, options, output.FORMATS)
    return model_arguments.run_with_recognizer(transcribe, options, resumes=True)


def transcribe(options: argparse.Namespace, recognizer: "Recognizer") -> int:
    # These imports are deferred, so that --help answers at once.
    from asrkit.inference.aligning import refuse_untimed
    from asrkit.inference.formats import TIMED

    corpora = model_arguments.open_inputs(options, recognizer)
    if options.format in TIMED:
        refuse_untimed(recognizer, chain(*corpora), options.format)
    work = partial(recognizer.transcribe_corpora, corpora)
    return output.write(options, corpora, work, is_rank_zero=recognizer.ranks.is_rank_zero)
