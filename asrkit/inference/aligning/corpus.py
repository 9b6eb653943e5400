"""Forced alignment of a corpus: a time and a confidence for each word of its references."""

import logging
from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from asrkit.data.corpus import Corpus
from asrkit.data.records import RowError
from asrkit.decoding.search import encode
from asrkit.errors import UserError
from asrkit.inference.aligning.long_audio import cut_at_anchors, is_alignable, joined
from asrkit.inference.aligning.refusals import choose_aligner
from asrkit.inference.aligning.utterance import Aligner
from asrkit.inference.prompts import text_language
from asrkit.inference.recognizer import Recognizer
from asrkit.inference.transcript import Outcome
from asrkit.kernels.tf32 import allow_tf32
from asrkit.limits import LONGEST_UTTERANCE_SECONDS
from asrkit.losses.otc.graph import NO_STARS
from asrkit.losses.otc.weights import alignment_weights

log = logging.getLogger(__name__)


def align_corpus(recognizer: Recognizer, corpus: Corpus, *, otc: bool = False) -> list[Outcome]:
    """With `otc`, a path may bypass words of the text, and pass over speech that it lacks."""
    stars = alignment_weights(len(recognizer.bundle.tokenizer)) if otc else NO_STARS
    aligner = Aligner(recognizer.bundle, choose_aligner(recognizer), stars)
    is_long = corpus.durations > LONGEST_UTTERANCE_SECONDS
    outcomes = align_rows(recognizer, aligner, corpus, np.flatnonzero(~is_long))
    for row in np.flatnonzero(is_long).tolist():
        outcomes[row] = align_long(recognizer, aligner, Corpus.of([corpus[row]]))
    unknown = sum(recognizer.ranks.gather(aligner.unknown), Counter())
    if unknown and recognizer.ranks.is_rank_zero:
        listed = ", ".join(f"{c!r} ({count:,})" for c, count in unknown.most_common(20))
        log.warning(f"{corpus.path}: the model cannot write {listed}. Times near those may be off.")
    return [outcomes[row] for row in range(len(corpus))]


def align_long(recognizer: Recognizer, aligner: Aligner, one_row: Corpus) -> Outcome:
    """Decode it, cut it where the hypothesis agrees with its text, and align each chunk."""
    # Another head's words may lag behind the aligner's. The weights are converted already.
    decoding = replace(recognizer.decoding, head=aligner.head.name)
    recognizer = replace(recognizer, decoding=decoding, weight_type=torch.float32)
    utterance, [heard] = one_row[0], recognizer.transcribe_corpora([one_row])
    if isinstance(heard, UserError):
        return heard
    if not (chunks := cut_at_anchors(utterance, heard.words, recognizer.window)):
        return UserError(
            f"{utterance.origin}: the model hears almost nothing of its text in the audio. Check "
            "that the two belong together, and that MODEL knows their language."
        )
    rows = np.flatnonzero([is_alignable(chunk) for chunk in chunks])
    found = align_rows(recognizer, aligner, Corpus.of(chunks), rows)
    whole = joined(utterance, chunks, found, heard.words, otc=aligner.stars != NO_STARS)
    if (count := sum(word.start is None for word in whole.words)) and recognizer.ranks.is_rank_zero:
        log.warning(
            f"{utterance.origin}: {count:,} of its {len(whole.words):,} words have no times, since "
            "they are in passages that the model does not find in the audio."
        )
    return whole


@torch.no_grad()
def align_rows(
    recognizer: Recognizer, aligner: Aligner, corpus: Corpus, rows: np.ndarray
) -> dict[int, Outcome]:
    prompter, outcomes, differing = recognizer.prompter, dict[int, Outcome](), set[str]()
    for batch in recognizer.batches(recognizer.dataset_of([corpus]), rows):
        outcomes |= {row: UserError(why) for row, why in batch.unreadable.items()}
        differing |= batch.differing_channels
        if not len(batch):
            continue
        with allow_tf32(recognizer.tf32):
            prompts = prompter.prompts(batch.fields)
            states = encode(recognizer.model, batch.audio, recognizer.precision, prompts).unbind()
        lengths = batch.audio.lengths.tolist()
        for row, encoded, samples in zip(batch.rows, states, lengths, strict=True):
            utterance = corpus[row]
            language = text_language(prompter, recognizer.bundle.tokenizer, utterance)
            try:
                timed = aligner.align(utterance.text, language, encoded, samples)
                outcomes[row] = replace(timed, id=utterance.id)
            except RowError as error:
                outcomes[row] = UserError(f"{utterance.origin}: {error}")
    recognizer.warn_of_channels(differing)
    return recognizer.ranks.merge(outcomes)
