"""Forced alignment of a corpus: a time and a confidence for each word of its references."""

import logging
from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from asrkit.data.corpus import Corpus
from asrkit.decoding.search import encode
from asrkit.errors import UserError
from asrkit.heads import heads_of
from asrkit.inference.recognizer import Recognizer
from asrkit.inference.transcript import Outcome, Transcript
from asrkit.kernels.tf32 import allow_tf32
from asrkit.limits import LONGEST_UTTERANCE_SECONDS, too_long
from asrkit.text.tags import TAG
from asrkit.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@torch.no_grad()
def align_corpus(recognizer: Recognizer, corpus: Corpus) -> list[Outcome]:
    model, bundle, tokenizer = recognizer.model, recognizer.bundle, recognizer.bundle.tokenizer
    heads = heads_of(model)
    default = max(heads, key=lambda name: heads[name].alignment_priority)
    head = heads[recognizer.decoding.head or default]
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
        with allow_tf32(recognizer.tf32):
            states = encode(model, batch.audio, recognizer.precision).unbind() if len(batch) else []
        lengths = batch.audio.lengths.tolist()
        for row, encoded, samples in zip(batch.rows, states, lengths, strict=True):
            utterance = corpus[row]
            tokens, words = spell_out(tokenizer, utterance.text, unknown)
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
    tokenizer: Tokenizer, text: str, unknown: Counter[str]
) -> tuple[list[int], list[tuple[str, slice]]]:
    """The tokens of `text` in whichever case the model can write, and each word's slice of them."""
    tokens: list[int] = []
    words = []
    # A tag of several words is spelled whole with the first of them.
    spellings = TAG.sub(lambda tag: tag[0].replace(" ", "\0") + " \0" * tag[0].count(" "), text)
    for word, spelling in zip(text.split(), spellings.split(), strict=True):
        spelling = spelling.replace("\0", " ").strip()
        cases = spelling, spelling.lower(), spelling.upper()
        case = min(cases, key=lambda case: tokenizer.unknown_characters(case).total())
        unknown.update(c for c in tokenizer.unknown_characters(case).elements() if c.isalnum())
        own = tokenizer.encode_word(case, is_first=not tokens)
        words.append((word, slice(len(tokens), len(tokens) + len(own))))
        tokens += own
    return tokens, words
