"""A hypothesis as text, with a time and a confidence for each word."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from asrkit.text.sentencepiece import SentencePieceTokenizer
from asrkit.types import Hypothesis


@dataclass(frozen=True)
class Word:
    word: str
    start: float  # seconds from the start of the utterance to the frame of its first token
    end: float  # and to the end of the frame of its last
    confidence: float  # the probability of its least likely token

    def later_by(self, seconds: float) -> Self:
        return replace(self, start=round(self.start + seconds, 3), end=round(self.end + seconds, 3))


@dataclass(frozen=True)
class Alternative:
    text: str
    score: float  # its log-probability, with what fusion has added


@dataclass(frozen=True)
class Transcript:
    id: str
    text: str
    words: list[Word]
    nbest: list[Alternative] = field(default_factory=list)  # if asked for; the text itself first

    @classmethod
    def from_hypothesis(
        cls,
        utterance_id: str,
        hypothesis: Hypothesis,
        tokenizer: SentencePieceTokenizer,
        *,
        frame_seconds: float,
        duration: float,
        nbest: int = 1,
        spelling: list[tuple[str, slice]] | None = None,
    ) -> Self:
        """`spelling` replaces the words that the tokens spell."""
        words = []
        for word, span in spelling or tokenizer.words(hypothesis.tokens):
            frames = hypothesis.frames[span]
            if len(frames) > 1 and tokenizer.is_space(hypothesis.tokens[span.start]):
                frames = frames[1:]  # which may come anywhere in the pause before
            end = min((frames[-1] + 1) * frame_seconds, duration)
            start = min(frames[0] * frame_seconds, max(0, end - frame_seconds / 2))
            confidence = math.exp(min(hypothesis.log_probs[span]))
            words.append(Word(word, round(start, 3), round(end, 3), round(confidence, 4)))
        alternatives: dict[str, Alternative] = {}  # different tokens can spell one text
        for other in [hypothesis, *hypothesis.runners_up] if nbest > 1 else []:
            text = tokenizer.decode(other.tokens)
            alternatives.setdefault(text, Alternative(text, round(other.score, 4)))
        text = " ".join(word.word for word in words)
        return cls(utterance_id, text, words, [*alternatives.values()][:nbest])

    @classmethod
    def join(cls, utterance_id: str, pieces: Iterable[tuple[float, Self]]) -> Self:
        """From the transcripts of an utterance's pieces, each with its start."""
        parts = [*pieces]
        words = [word.later_by(start) for start, piece in parts for word in piece.words]
        text, scores = (
            " ".join(word.word for word in words),
            [x.nbest[0].score for _, x in parts if x.nbest],
        )
        return cls(
            utterance_id, text, words, [Alternative(text, round(sum(scores), 4))] if scores else []
        )
