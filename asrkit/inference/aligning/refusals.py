"""Which head aligns, and the models and rows for which none can."""

from collections.abc import Iterable
from itertools import chain

from asrkit.data.corpus import Corpus
from asrkit.data.records import Utterance
from asrkit.errors import UserError
from asrkit.heads import Head, default_aligner, heads_of
from asrkit.inference.prompts import asks_for, text_language, to_transcribe
from asrkit.inference.recognizer import Recognizer

NO_ALIGNER = (
    "no head of this model can align words with the audio. Give it one with `asrkit finetune "
    "MODEL finetune.add_head=ctc ...`"
)


def refuse_untimed(recognizer: Recognizer, rows: Iterable[Utterance], kind: str) -> None:
    """Refuse the format `kind`, which needs word times, unless each of `rows` can have them."""
    if default_aligner(heads_of(recognizer.model)) is None:
        raise UserError(
            f"The {kind} format needs word times, and {NO_ALIGNER}, or use --format txt or jsonl."
        )
    for row in rows if recognizer.prompter.format else ():
        if (prompt := recognizer.prompts.prompt(row.fields, row.origin)) and prompt.translates:
            raise UserError(
                f"{asks_for(prompt, row.origin)}, which has no word times, and the {kind} format "
                f"needs them. Use --format txt or jsonl, or {to_transcribe(prompt, row.fields)}."
            )


def choose_aligner(recognizer: Recognizer) -> Head:
    heads, chosen = heads_of(recognizer.model), recognizer.decoding.head
    if (default := default_aligner(heads)) is None:
        raise UserError(f"`align` needs word times, and {NO_ALIGNER}, or give another MODEL.")
    if chosen and not heads[chosen].gives_times:
        raise UserError(
            f"The {heads[chosen].title} head cannot align. Leave decoding.head out, and the "
            f"{default.title} head will."
        )
    return heads[chosen] if chosen else default


def refuse_unalignable(recognizer: Recognizer, corpora: list[Corpus], *, otc: bool) -> None:
    """Refuse the first row that translates, or whose language the model lacks."""
    head = choose_aligner(recognizer)
    if otc and not head.can_align_words:
        raise UserError(
            f"--otc needs a CTC head, and the {head.title} head would align. Leave --otc out, or "
            "choose a MODEL and decoding.head with CTC."
        )
    for row in chain(*corpora):
        text_language(recognizer.prompter, recognizer.bundle.tokenizer, row)
        prompter = recognizer.prompter
        if prompter.format and (prompt := prompter.prompt(row.fields, row.origin)).translates:
            raise UserError(
                f"{asks_for(prompt, row.origin)}, whose words do not follow the audio. To align "
                f"transcripts, {to_transcribe(prompt, row.fields)}."
            )
    recognizer.check_prompts(corpora)
