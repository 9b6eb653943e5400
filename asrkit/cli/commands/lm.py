"""Build an n-gram language model over a model's pieces, for decoding.lm.

example:
  asrkit lm runs/first train.jsonl more-text.txt -o first.arpa
"""

import gzip
import logging
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from asrkit.cli.console import Parser, refuse_to_overwrite
from asrkit.errors import UserError
from asrkit.files import atomic_write

log = logging.getLogger(__name__)

PLAIN_TEXT = (".txt", ".txt.gz")


def main(arguments: list[str]) -> int:
    parser = Parser("lm", __doc__, "MODEL TEXT... -o FILE [--order N]")
    parser.add_argument("model", metavar="MODEL", help="the model whose tokenizer to use")
    meaning = "DATA, or a .txt or .txt.gz file with a sentence on each line"
    parser.add_argument("texts", metavar="TEXT", nargs="+", help=meaning)
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, required=True, help="ARPA, or with .gz gzipped"
    )
    parser.add_argument(
        "--order", metavar="N", type=int, choices=range(1, 11), default=6, help="default: 6"
    )
    parser.add_trust_code()
    options = parser.parse_intermixed_args(arguments)
    output = options.output.expanduser()
    refuse_to_overwrite(output, [options.model, *options.texts])

    # Late, so that --help answers at once.
    from asrkit.checkpoint.load import load_bundle
    from asrkit.decoding.lm.kneser_ney import arpa_lines

    tokenizer = load_bundle(options.model, trust_code=options.trust_code).tokenizer
    pieces, unknown = tokenizer.pieces, Counter[str]()

    def sentences() -> Iterator[list[str]]:
        for text in (text for path in options.texts for text in sentences_in(path)):
            unknown.update(tokenizer.unknown_characters(text))
            yield [pieces[token] for token in tokenizer.encode(text)]

    with (
        atomic_write(output) as raw,
        gzip.open(raw, "wb") if output.suffix == ".gz" else nullcontext(raw) as file,
    ):
        for line in arpa_lines(sentences(), pieces, options.order):
            file.write(f"{line}\n".encode())
    if unknown:
        listed = ", ".join(f"{c!r} ({count:,})" for c, count in unknown.most_common(20))
        log.warning("The model cannot write these characters of the text: %s", listed)
    log.info("Wrote %s. Use it with decoding.beam=4 decoding.lm=%s", output, output)
    return 0


def sentences_in(path: str) -> Iterator[str]:
    from asrkit.data.readers.lines import text_lines
    from asrkit.data.records import Problem
    from asrkit.data.scan import scan

    if path.lower().endswith(PLAIN_TEXT):
        for _, line in text_lines(str(Path(path).expanduser())):
            yield " ".join(unicodedata.normalize("NFC", line).split())
        return
    # Only its text is wanted, so no audio is opened and no command is run.
    for item in scan(path, strict=False, allow_commands=True, measure=False):
        if isinstance(item, Problem):
            raise UserError(str(item))
        if item.text:
            yield item.text
