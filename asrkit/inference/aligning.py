"""Forced alignment of a corpus: a time and a confidence for each word of its references."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import numpy as np
import torch

from asrkit.data.corpus import Corpus
from asrkit.data.records import Utterance
from asrkit.decoding.search import encode
from asrkit.errors import UserError
from asrkit.heads import Head, default_aligner, heads_of
from asrkit.inference.prompts import asks_for, text_language, to_transcribe
from asrkit.inference.recognizer import Recognizer
from asrkit.inference.transcript import Outcome, Transcript
from asrkit.kernels.tf32 import allow_tf32
from asrkit.limits import LONGEST_UTTERANCE_SECONDS, too_long
from asrkit.text.tags import TAG
from asrkit.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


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


def refuse_unalignable(recognizer: Recognizer, corpora: list[Corpus]) -> None:
    """Refuse the first row that translates, or whose language the model lacks."""
    choose_aligner(recognizer)
    for row in chain(*corpora):
        text_language(recognizer.prompter, recognizer.bundle.tokenizer, row)
        prompter = recognizer.prompter
        if prompter.format and (prompt := prompter.prompt(row.fields, row.origin)).translates:
            raise UserError(
                f"{asks_for(prompt, row.origin)}, whose words do not follow the audio. To align "
                f"transcripts, {to_transcribe(prompt, row.fields)}."
            )
    recognizer.check_prompts(corpora)


@torch.no_grad()
def align_corpus(recognizer: Recognizer, corpus: Corpus) -> list[Outcome]:
    model, bundle, tokenizer = recognizer.model, recognizer.bundle, recognizer.bundle.tokenizer
    head, prompter = choose_aligner(recognizer), recognizer.prompter
    dataset = recognizer.dataset_of([corpus])
    fits = dataset.durations <= LONGEST_UTTERANCE_SECONDS
    outcomes: dict[int, Outcome] = {
        row: UserError(too_long(corpus[row].origin, dataset.durations[row]))
        for row in np.flatnonzero(~fits).tolist()
    }
    unknown, differing = Counter[str](), set[str]()
    for batch in recognizer.batches(dataset, np.flatnonzero(fits)):
        outcomes |= {row: UserError(why) for row, why in batch.unreadable.items()}
        differing |= batch.differing_channels
        if not len(batch):
            continue
        with allow_tf32(recognizer.tf32):
            prompts = prompter.prompts(batch.fields)
            states = encode(model, batch.audio, recognizer.precision, prompts).unbind()
        lengths = batch.audio.lengths.tolist()
        for row, encoded, samples in zip(batch.rows, states, lengths, strict=True):
            utterance = corpus[row]
            language = text_language(prompter, tokenizer, utterance)
            tokens, words = spell_out(tokenizer, utterance.text, unknown, language)
            if tokens and all(map(tokenizer.is_space, tokens)):
                outcomes[row] = UserError(
                    f"{utterance.origin}: the model can write nothing of its text. Spell it in "
                    "the model's own letters, or give another MODEL."
                )
            elif (path := head.align(encoded, tokens)) is None:
                outcomes[row] = UserError(
                    f"{utterance.origin}: its text has more tokens than its audio has frames. "
                    "Check that the two belong together."
                )
            else:
                timed = Transcript.from_hypothesis("", path, samples, bundle, spelling=words)
                outcomes[row] = replace(timed, id=utterance.id, text=utterance.text)
    outcomes = recognizer.ranks.merge(outcomes)
    recognizer.warn_of_channels(differing)
    unknown = sum(recognizer.ranks.gather(unknown), Counter())
    if unknown and recognizer.ranks.is_rank_zero:
        listed = ", ".join(f"{c!r} ({count:,})" for c, count in unknown.most_common(20))
        log.warning(f"{corpus.path}: the model cannot write {listed}. Times near those may be off.")
    return [outcomes[row] for row in range(len(corpus))]


def spell_out(
    tokenizer: Tokenizer, text: str, unknown: Counter[str], language: str | None = None
) -> tuple[list[int], list[tuple[str, slice]]]:
    """The tokens of `text` in whichever case the model can write, and each word's slice of them."""
    tokens: list[int] = []
    words = []
    # A tag of several words is spelled whole with the first of them.
    spellings = TAG.sub(lambda tag: tag[0].replace(" ", "\0") + " \0" * tag[0].count(" "), text)
    for word, spelling in zip(text.split(), spellings.split(), strict=True):
        spelling = spelling.replace("\0", " ").strip()
        cases = spelling, spelling.lower(), spelling.upper()
        case = min(cases, key=lambda case: tokenizer.unknown_characters(case, language).total())
        unknown.update(filter(str.isalnum, tokenizer.unknown_characters(case, language).elements()))
        own = tokenizer.encode_word(case, is_first=not tokens, language=language)
        words.append((word, slice(len(tokens), len(tokens) + len(own))))
        tokens += own
    return tokens, words
