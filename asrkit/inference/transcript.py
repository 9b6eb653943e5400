"""A hypothesis as text, with a time and a confidence for each word."""

import math
from dataclasses import dataclass
from typing import Self

from asrkit.text.tokenizer import Tokenizer
from asrkit.types import Hypothesis


@dataclass(frozen=True)
class Word:
    word: str
    start: float  # seconds from the start of the utterance to the frame of its first token
    end: float  # and to the end of the frame of its last
    confidence: float  # the probability of its least likely token


@dataclass(frozen=True)
class Transcript:
    id: str
    text: str
    words: list[Word]

    @classmethod
    def from_hypothesis(
        cls,
        utterance_id: str,
        hypothesis: Hypothesis,
        tokenizer: Tokenizer,
        *,
        frame_seconds: float,
        duration: float,
    ) -> Self:
        words = []
        for word, span in tokenizer.words(hypothesis.tokens):
            frames = hypothesis.frames[span]
            start, end = frames[0] * frame_seconds, min((frames[-1] + 1) * frame_seconds, duration)
            confidence = math.exp(min(hypothesis.log_probs[span]))
            words.append(Word(word, round(start, 3), round(end, 3), round(confidence, 4)))
        return cls(utterance_id, " ".join(word.word for word in words), words)
