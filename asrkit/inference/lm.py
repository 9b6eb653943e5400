"""From text to the ARPA file that `decoding.lm` takes."""

import gzip
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from asrkit.data.readers.lines import text_lines
from asrkit.data.records import Problem
from asrkit.data.scan import begin_reading, read_data
from asrkit.decoding.lm.kneser_ney import arpa_lines
from asrkit.errors import UserError
from asrkit.files import atomic_write
from asrkit.text.composition import composed
from asrkit.text.coverage import listed
from asrkit.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def write_lm(
    output: Path, texts: Sequence[str], tokenizer: Tokenizer, order: int, **keys: Any
) -> None:
    """Write a Kneser-Ney model of the tokens in `texts`, each DATA or a .txt or .txt.gz file."""
    pieces, unknown = tokenizer.pieces, Counter[str]()

    def sentences() -> Iterator[list[str]]:
        for text in (text for path in texts for text in sentences_in(path, **keys)):
            unknown.update(tokenizer.unknown_characters(text))
            yield [pieces[token] for token in tokenizer.encode_known(text)]

    with (
        atomic_write(output) as raw,
        gzip.open(raw, "wb") if output.suffix == ".gz" else nullcontext(raw) as file,
    ):
        for line in arpa_lines(sentences(), pieces, order):
            file.write(f"{line}\n".encode())
    if unknown:
        log.warning("The model cannot write these, so they are left out: %s", listed(unknown))


def sentences_in(path: str, **keys: Any) -> Iterator[str]:
    if path.lower().endswith((".txt", ".txt.gz")):
        for _, line in text_lines(path):
            yield " ".join(composed(line).split())
        return
    # Only the transcripts are wanted, so no audio is opened and no command is run.
    for item in read_data(path, begin_reading(strict=False, text_only=True, **keys)):
        if isinstance(item, Problem):
            raise UserError(str(item))
        if item.text:
            yield item.text
