"""Times and confidences for the words of given transcripts."""

import logging
from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from asrkit.data.corpus import Corpus
from asrkit.data.dataset import SpeechDataset
from asrkit.decoding.alignment import align_ctc, align_transducer
from asrkit.decoding.search import encode
from asrkit.errors import UserError
from asrkit.inference.recognizer import Outcome, Recognizer
from asrkit.limits import LONGEST_UTTERANCE_SECONDS, too_long
from asrkit.text.sentencepiece import WORD_START, SentencePieceTokenizer
from asrkit.types import Hypothesis, Padded

log = logging.getLogger(__name__)


@torch.no_grad()
def align_corpus(recognizer: Recognizer, corpus: Corpus) -> list[Outcome]:
    model, tokenizer = recognizer.model, recognizer.bundle.tokenizer
    dataset = SpeechDataset([corpus], sample_rate=model.sample_rate)
    fits = dataset.durations <= LONGEST_UTTERANCE_SECONDS
    outcomes: dict[int, Outcome] = {
        row: UserError(too_long(corpus[row].origin, dataset.durations[row]))
        for row in np.flatnonzero(~fits).tolist()
    }
    unknown = Counter[str]()
    for batch in recognizer.batches(dataset, np.flatnonzero(fits)):
        outcomes |= {row: UserError(why) for row, why in batch.unreadable.items()}
        states = encode(model, batch.audio, recognizer.precision).unbind() if len(batch) else []
        for row, encoded, samples in zip(
            batch.rows, states, batch.audio.lengths.tolist(), strict=True
        ):
            utterance = corpus[row]
            tokens, words = spell_out(tokenizer, utterance.text, unknown)
            if tokens and all(map(tokenizer.is_space, tokens)):
                outcomes[row] = UserError(
                    f"{utterance.origin}: the model can write nothing of its text. Spell it in "
                    "the model's own letters, or give another MODEL."
                )
                continue
            path = best_path(recognizer, encoded, tokens)
            if path is None:
                outcomes[row] = UserError(
                    f"{utterance.origin}: its text has more tokens than its audio has frames. "
                    "Check that the two belong together."
                )
                continue
            transcript = recognizer.transcript(utterance.id, path, samples, words)
            outcomes[row] = replace(transcript, text=utterance.text)
    outcomes = recognizer.ranks.merge(outcomes)
    if (
        unknown := sum(recognizer.ranks.gather(unknown), Counter())
    ) and recognizer.ranks.is_rank_zero:
        listed = ", ".join(f"{c!r} ({count:,})" for c, count in unknown.most_common(20))
        log.warning(f"{corpus.path}: the model cannot write {listed}. Times near those may be off.")
    return [outcomes[row] for row in range(len(corpus))]


def spell_out(
    tokenizer: SentencePieceTokenizer, text: str, unknown: Counter[str]
) -> tuple[list[int], list[tuple[str, slice]]]:
    """The tokens, and the corpus's own words with theirs, in whichever case the model can write."""
    tokens: list[int] = []
    words, space = [], tokenizer.processor.piece_to_id(WORD_START)
    for word in text.split():
        cases = word, word.lower(), word.upper()
        case = min(cases, key=lambda case: tokenizer.unknown_characters(case).total())
        unknown.update(c for c in tokenizer.unknown_characters(case).elements() if c.isalnum())
        own = tokenizer.encode_known(case)
        has_start = own and tokenizer.processor.id_to_piece(own[0]).startswith(WORD_START)
        if not own or (tokens and not has_start and space != tokenizer.unknown_id):
            own = [space, *own]
        words.append((word, slice(len(tokens), len(tokens) + len(own))))
        tokens += own
    return tokens, words


def best_path(recognizer: Recognizer, encoded: Tensor, tokens: list[int]) -> Hypothesis | None:
    """By default with CTC, since a transducer may emit a word well after it was said."""
    model = recognizer.model
    if model.ctc is not None and recognizer.decoding.head != "transducer":
        [log_probs] = model.ctc(Padded.stack([encoded])).values
        return align_ctc(log_probs, tokens)
    assert model.transducer is not None
    return align_transducer(model.transducer, encoded, tokens)
