"""A hypothesis as text, with a time and a confidence for each word."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.errors import UserError
from asrkit.types import Hypothesis


@dataclass(frozen=True)
class Word:
    """A word with its timestamps.

    Attributes:
        word: Its text, with any punctuation that is attached to it.
        start: Seconds from the start of the utterance to the frame of its first token.
        end: Seconds from the start of the utterance to the end of the frame of its last token.
        confidence: The probability of its least likely token, from 0 to 1.
    """

    word: str
    start: float
    end: float
    confidence: float

    def later_by(self, seconds: float) -> Self:
        """The same word with both timestamps shifted by `seconds`."""
        return replace(self, start=round(self.start + seconds, 3), end=round(self.end + seconds, 3))


@dataclass(frozen=True)
class Alternative:
    """An entry of an n-best list.

    Attributes:
        text: The hypothesis.
        score: Its log-probability, with what shallow fusion has added.
    """

    text: str
    score: float


@dataclass(frozen=True)
class Transcript:
    """The recognition result for one utterance.

    Attributes:
        id: The corpus's own id, or else the audio's path as given, or an array's input position.
        text: The best hypothesis.
        words: Its words, with timestamps and confidences.
        nbest: With `nbest` above 1, the `text` and `score` of the best hypotheses, best first.
    """

    id: str
    text: str
    words: list[Word]
    nbest: list[Alternative] = field(default_factory=list)

    @classmethod
    def from_hypothesis(
        cls,
        utterance_id: str,
        hypothesis: Hypothesis,
        samples: int,
        bundle: ModelBundle,
        nbest: int = 1,
        spelling: list[tuple[str, slice]] | None = None,
    ) -> Self:
        """Time the words of `hypothesis`, or those of `spelling`, in audio of `samples`."""
        tokenizer, frame_seconds = bundle.tokenizer, bundle.model.frame_seconds
        duration, words = samples / bundle.model.sample_rate, []
        for word, span in spelling or tokenizer.words(hypothesis.tokens):
            frames = hypothesis.frames[span]
            if len(frames) > 1 and tokenizer.is_space(hypothesis.tokens[span.start]):
                frames = frames[1:]  # a space may be emitted anywhere in the pause before a word
            end = min((frames[-1] + 1) * frame_seconds, duration)
            start = min(frames[0] * frame_seconds, max(0, end - frame_seconds / 2))
            confidence = math.exp(min(hypothesis.log_probs[span]))
            words.append(Word(word, round(start, 3), round(end, 3), round(confidence, 4)))
        alternatives: dict[str, Alternative] = {}  # different tokens can spell one text
        if nbest > 1:
            for other in [hypothesis, *hypothesis.runners_up]:
                text = tokenizer.decode(other.tokens)
                alternatives.setdefault(text, Alternative(text, round(other.score, 4)))
        text = " ".join(word.word for word in words)
        return cls(utterance_id, text, words, [*alternatives.values()][:nbest])

    @classmethod
    def join(cls, utterance_id: str, chunks: Sequence[tuple[float, Self]]) -> Self:
        """Join the transcripts of a long utterance's chunks, each given with its start time."""
        words = [word.later_by(start) for start, chunk in chunks for word in chunk.words]
        text = " ".join(word.word for word in words)
        scores = [chunk.nbest[0].score for _, chunk in chunks if chunk.nbest]
        nbest = [Alternative(text, round(sum(scores), 4))] if scores else []
        return cls(utterance_id, text, words, nbest)


Outcome = Transcript | UserError  # an utterance's transcript, or the reason that it has none
