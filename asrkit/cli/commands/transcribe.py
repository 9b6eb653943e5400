"""Turn audio of any length into text, in input order.

txt is a line an utterance; jsonl and ctm add timed words; srt and vtt are subtitles.
manifest is the input's rows with pred_text, confidence and any errors, to filter and to train on.
Translations have no word times, and neither has a model whose only head is attention.
With -o, a job that was killed resumes when the same command is run again.

examples:
  asrkit transcribe runs/digits call.wav recordings/ -o out.jsonl
  asrkit transcribe nvidia/parakeet-ctc-0.6b clips/ --format manifest -o pseudo.jsonl
  asrkit transcribe canary.nemo talk.wav decoding.source_lang=en decoding.target_lang=de
"""

import argparse
import logging
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING

from asrkit.cli import model_arguments, output
from asrkit.cli.console import Parser
from asrkit.config.composition import defaults
from asrkit.errors import UserError
from asrkit.settings import construct

if TYPE_CHECKING:
    from asrkit.data.corpus import Corpus
    from asrkit.inference.recognizer import Recognizer
    from asrkit.inference.transcript import Outcome

log = logging.getLogger(__name__)

KEYS_HELP = """
  scoring.normalize, scoring.substitutions  for the errors in a manifest, as in `evaluate`"""


def main(arguments: list[str]) -> int:
    parser = Parser("transcribe", __doc__, "MODEL INPUT... [-o FILE] [--format F] [KEY=VALUE...]")
    parser.epilog = KEYS_HELP
    output.add_arguments(parser, output.FORMATS)
    meaning = "an audio or video file, a folder of them, or DATA as for `evaluate`"
    options = model_arguments.parse(parser, arguments, "INPUT", meaning, "evaluate")
    output.check_arguments(parser, options, output.FORMATS)
    for key, default in defaults("evaluate")["scoring"].items():
        if options.config["scoring"].get(key) != default and options.format != "manifest":
            parser.error(f"scoring.{key} has no effect without --format manifest")
    return model_arguments.run_with_recognizer(transcribe, options, resumes=True)


def transcribe(options: argparse.Namespace, recognizer: "Recognizer") -> int:
    # These imports are deferred, so that --help answers at once.
    from asrkit.inference.aligning.refusals import refuse_untimed
    from asrkit.inference.formats import TIMED

    corpora = model_arguments.open_inputs(options, recognizer)
    if options.format in TIMED:
        refuse_untimed(recognizer, chain(*corpora), options.format)
    lines = as_manifest(options, recognizer, corpora) if options.format == "manifest" else None
    work = partial(recognizer.transcribe_corpora, corpora)
    is_rank_zero = recognizer.ranks.is_rank_zero
    return output.write(options, corpora, work, is_rank_zero=is_rank_zero, lines_of=lines)


def as_manifest(
    options: argparse.Namespace, recognizer: "Recognizer", corpora: list["Corpus"]
) -> Callable[[list["Outcome"]], Iterator[str]]:
    """Check the `scoring` keys before the work, and return what makes the lines after it."""
    from asrkit.evaluation.evaluate import compare
    from asrkit.evaluation.manifest import manifest_lines
    from asrkit.evaluation.scoring import ScoringConfig
    from asrkit.inference.transcript import Transcript

    scoring = construct(ScoringConfig, options.config["scoring"], "scoring")
    normalizer, automatic = scoring.normalizer(), scoring.is_automatic
    prompter = recognizer.prompter
    if not automatic and not any(x.columns["characters"].any() for x in corpora):
        raise UserError("The scoring keys have no effect, since no row has a text. Leave them out.")

    def lines(outcomes: list["Outcome"]) -> Iterator[str]:
        rest = iter(outcomes)
        for corpus in corpora:
            own, result = [*islice(rest, len(corpus))], None
            # An empty text is no reference: manifests of unlabelled audio often have one.
            has_text = corpus.columns["characters"] > 0
            found = {n: x for n, x in enumerate(own) if isinstance(x, Transcript) and has_text[n]}
            if found:
                result = compare(corpus, found, prompter, normalizer, automatic=automatic)
                if automatic and result.mismatch:
                    message = "%s: the errors leave out case and punctuation, since %s."
                    log.info(message, corpus.path, result.mismatch)
            yield from manifest_lines(corpus, own, prompter, result)

    return lines
