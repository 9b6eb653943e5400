"""A model's transcripts of a corpus, compared with the corpus's own."""

import time
from dataclasses import dataclass
from typing import Any

from asrkit.data.corpus import Corpus
from asrkit.errors import UserError
from asrkit.inference.recognizer import Recognizer
from asrkit.inference.transcript import Transcript
from asrkit.metrics.analysis import Comparison
from asrkit.text.normalization import Normalizer


@dataclass(frozen=True)
class Evaluation:
    corpus: Corpus
    head: str
    rows: list[int]  # those that were scored
    raw: Comparison
    normalized: Comparison | None
    unreadable: list[str]
    seconds_taken: float

    def summary(self) -> dict[str, Any]:
        return {
            "data": self.corpus.path,
            "head": self.head,
            "utterances": len(self.rows),
            **figures(self.raw),
            "rtfx": float(self.corpus.durations[self.rows].sum()) / self.seconds_taken,
            "unreadable": len(self.unreadable),
            **({"normalized": figures(self.normalized)} if self.normalized else {}),
        }


def figures(comparison: Comparison) -> dict[str, Any]:
    words, mixed = comparison.total.words, comparison.mixed()
    return {
        "words": words.reference_length,
        "substitutions": words.substitutions,
        "deletions": words.deletions,
        "insertions": words.insertions,
        "wer": words.rate,
        "wer_interval": comparison.interval(),
        "cer": comparison.total.characters.rate,
        **({"mer": mixed.rate} if mixed else {}),
    }


def evaluate(recognizer: Recognizer, corpus: Corpus, normalizer: Normalizer | None) -> Evaluation:
    started = time.perf_counter()
    outcomes = recognizer.transcribe_corpora([corpus])
    taken = time.perf_counter() - started
    heard = {row: x.text for row, x in enumerate(outcomes) if isinstance(x, Transcript)}
    unreadable = [str(outcome) for outcome in outcomes if isinstance(outcome, UserError)]
    if not heard:
        raise nothing_to_score(unreadable)
    raw, normalized = Comparison([corpus[row].text for row in heard], [*heard.values()]), None
    if normalizer:
        normalized = Comparison(
            [*map(normalizer, raw.references)], [*map(normalizer, raw.transcripts)]
        )
    return Evaluation(corpus, recognizer.head, [*heard], raw, normalized, unreadable, taken)


def nothing_to_score(reasons: list[str]) -> UserError:
    return UserError(f"No audio could be read, so there is no score. {reasons[0]}")


def nothing_left_to_score(data: str) -> UserError:
    return UserError(
        f"{data}: the english normaliser leaves no word of any reference, so there is no score. "
        "Use scoring.normalize=[case,punctuation]."
    )
