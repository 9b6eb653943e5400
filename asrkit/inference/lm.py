"""From text to the ARPA file that `decoding.lm` takes."""

import gzip
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from asrkit.data.readers.lines import text_lines
from asrkit.data.records import Problem, Utterance
from asrkit.data.scan import begin_reading, read_data
from asrkit.decoding.lm.kneser_ney import arpa_lines
from asrkit.errors import UserError
from asrkit.files import atomic_write
from asrkit.inference.prompts import part_for
from asrkit.text.aggregate import AggregateTokenizer
from asrkit.text.composition import composed
from asrkit.text.coverage import listed
from asrkit.text.lexicon import Lexicon
from asrkit.text.prompts.fields import language_field, prompt_fields
from asrkit.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def write_lm(
    output: Path,
    texts: Sequence[str],
    tokenizer: Tokenizer,
    order: int,
    language: str | None = None,
    **keys: Any,
) -> None:
    """Write a Kneser-Ney model of the tokens in `texts`, each DATA or a .txt or .txt.gz file.

    An aggregate tokenizer encodes a row in its own language, or else in `language`, or else in that
    which writes it best. The model is over the pieces' texts, so languages share a piece's counts.
    For a lexicon, it is over the words.
    """
    if language is not None:
        if not isinstance(tokenizer, AggregateTokenizer):
            raise UserError(
                "--language has no effect: this model's tokenizer serves all languages alike. "
                "Leave it out."
            )
        try:
            tokenizer.part_name(language)
        except UserError as error:
            raise UserError(f"--language: {error}") from None
    pieces = [*tokenizer.entries] if isinstance(tokenizer, Lexicon) else tokenizer.pieces
    unknown = Counter[str]()

    def sentences() -> Iterator[list[str]]:
        for row in (row for path in texts for row in rows_in(path, **keys)):
            asked = prompt_fields(row.fields)
            own = asked.get("target_lang") or asked.get("source_lang") or language_field(row.fields)
            own = part_for(tokenizer, row, own or language)
            unknown.update(tokenizer.unknown_characters(row.text, own))
            if isinstance(tokenizer, Lexicon):
                yield tokenizer.words_in(row.text)
            else:
                yield [pieces[token] for token in tokenizer.encode_known(row.text, own)]

    with (
        atomic_write(output) as raw,
        gzip.open(raw, "wb") if output.suffix == ".gz" else nullcontext(raw) as file,
    ):
        for line in arpa_lines(sentences(), pieces, order):
            file.write(f"{line}\n".encode())
    if unknown:
        fate = f"count as {tokenizer.unknown_word}" if isinstance(tokenizer, Lexicon) else None
        log.warning(
            f"The model cannot write these, so they {fate or 'are left out'}: {listed(unknown)}"
        )


def sentences_in(path: str, **keys: Any) -> Iterator[str]:
    return (row.text for row in rows_in(path, **keys))


def rows_in(path: str, **keys: Any) -> Iterator[Utterance]:
    if path.lower().endswith((".txt", ".txt.gz")):
        for number, line in text_lines(path):
            yield Utterance("", "", path, number, " ".join(composed(line).split()))
        return
    # Only the transcripts are wanted, so no audio is opened and no command is run.
    for item in read_data(path, begin_reading(strict=False, text_only=True, **keys)):
        if isinstance(item, Problem):
            raise UserError(str(item))
        if item.text:
            yield item
