"""Build an n-gram language model over a model's tokens, for shallow fusion with decoding.lm.

example:
  asrkit lm runs/first train.jsonl more-text.txt -o first.arpa
"""

import logging

from asrkit.cli.console import Parser, user_path
from asrkit.cli.overwriting import refuse_to_overwrite
from asrkit.config.composition import split_overrides
from asrkit.data.options import ReadKeys
from asrkit.files import expand_home
from asrkit.settings import construct

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    parser = Parser(
        "lm", __doc__, "MODEL TEXT... -o FILE [--order N] [--language L] [KEY=VALUE...]"
    )
    parser.epilog = "keys: data.text_field, audio_field, allow_commands and allow_urls, as in check"
    parser.add_argument("model", metavar="MODEL", help="the model whose tokenizer to use")
    meaning = "DATA, or a .txt or .txt.gz file with a sentence on each line"
    parser.add_argument("texts", metavar="TEXT", nargs="+", type=expand_home, help=meaning)
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=user_path,
        required=True,
        help="ARPA, or with .gz gzipped",
    )
    parser.add_argument(
        "--order", metavar="N", type=int, choices=range(1, 11), default=6, help="default: 6"
    )
    parser.add_argument(
        "--language",
        metavar="L",
        help="for a tokenizer with a part for each language: that of text which names none",
    )
    parser.add_trust_code()
    rest, config = split_overrides(arguments, "lm")
    options = parser.parse_intermixed_args(rest)
    keys = construct(ReadKeys, config["data"], "data").read_keys()
    output = options.output
    refuse_to_overwrite(output, [options.model, *options.texts])

    # These imports are deferred, so that --help answers at once.
    from asrkit.checkpoint.load import load_bundle
    from asrkit.inference.lm import write_lm

    bundle = load_bundle(options.model, trust_code=options.trust_code)
    write_lm(output, options.texts, bundle.tokenizer, options.order, options.language, **keys)
    log.info("Wrote %s. Use it with decoding.beam=4 decoding.lm=%s", output, output)
    return 0
