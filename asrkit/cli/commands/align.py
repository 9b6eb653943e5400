"""Forced alignment: find the times of each word of a corpus's own transcripts.

It uses the CTC head where the model has one, unless decoding.head says otherwise. An attention
head cannot align, and no head aligns a translation. Of the decoding keys below, it takes only head,
source_lang and target_lang. A row may be a recording of any length.

examples:
  asrkit align runs/digits data/dev.jsonl -o dev.ctm
  asrkit align nvidia/parakeet-ctc-0.6b talks.jsonl --otc -o marked.jsonl
"""

import argparse
from typing import TYPE_CHECKING

from asrkit.cli import model_arguments, output
from asrkit.cli.console import Parser
from asrkit.config.composition import defaults

if TYPE_CHECKING:
    from asrkit.inference.recognizer import Recognizer
    from asrkit.inference.transcript import Outcome

FORMATS = ("jsonl", "ctm")
KEYS = ("head", "source_lang", "target_lang")  # of `decoding`, those that have an effect


def main(arguments: list[str]) -> int:
    usage = "MODEL DATA [-o FILE] [--format jsonl|ctm] [--otc] [KEY=VALUE...]"
    parser = Parser("align", __doc__, usage)
    output.add_arguments(parser, FORMATS)
    parser.add_argument(
        "--otc",
        action="store_true",
        help="for flawed text: mark the words that the audio does not support, and speech that "
        "has no text",
    )
    options = model_arguments.parse(parser, arguments, "DATA", "a corpus with transcripts")
    keys = options.config["decoding"]
    for key, default in defaults("inference")["decoding"].items():
        if key not in KEYS and keys.get(key) != default:
            parser.error(f"decoding.{key} has no effect here, since nothing is searched for")
    output.check_arguments(parser, options, FORMATS)
    return model_arguments.run_with_recognizer(align, options, cuts=False)


def align(options: argparse.Namespace, recognizer: "Recognizer") -> int:
    # These imports are deferred, so that --help answers at once.
    from asrkit.data.index import open_corpus
    from asrkit.inference.aligning.corpus import align_corpus
    from asrkit.inference.aligning.refusals import refuse_unalignable

    keys = model_arguments.reader_keys(options, recognizer)
    corpora = [open_corpus(path, **keys, long_texts=True) for path in options.inputs]
    refuse_unalignable(recognizer, corpora, otc=options.otc)

    def work() -> list["Outcome"]:
        each = (align_corpus(recognizer, corpus, otc=options.otc) for corpus in corpora)
        return [outcome for outcomes in each for outcome in outcomes]

    return output.write(options, corpora, work, is_rank_zero=recognizer.ranks.is_rank_zero)
