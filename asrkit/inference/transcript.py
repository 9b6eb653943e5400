"""A hypothesis as text, with a time and a confidence for each word."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Self

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.errors import UserError
from asrkit.inference.words import MARKS, join_texts, split_unspaced, spoken_ends
from asrkit.text.lexicon import Lexicon
from asrkit.text.tokenizer import text_of, words_of
from asrkit.types import Hypothesis

# The fields of a manifest's row that a new hypothesis outdates.
OF_A_HYPOTHESIS = {
    *("pred_text", "confidence", "fault", "prompted", "words", "errors", "wer", "cer"),
    *("normalizers", "ins_rate", "del_rate", "sub_rate"),  # NeMo adds the last three
}


@dataclass(frozen=True)
class Word:
    """A word with its timestamps, or in a script without spaces a character or a piece.

    Tokens of punctuation have no say in the timestamps.

    Attributes:
        word: Its text, with any punctuation that is attached to it.
        start: Seconds from the start of the utterance to the frame of its first token. Like `end`,
            it is None in a translation, and where no head of the model could align the word.
        end: Seconds from the start of the utterance to the end of the frame of its last token.
        confidence: The probability of its least likely token, from 0 to 1.
        unsupported: Whether `align --otc` found that the audio does not support it.
    """

    word: str
    start: float | None
    end: float | None
    confidence: float
    unsupported: bool = False

    def later_by(self, seconds: float) -> Self:
        """The same word with both timestamps shifted by `seconds`."""
        if self.start is None or self.end is None:
            return self
        return replace(self, start=round(self.start + seconds, 3), end=round(self.end + seconds, 3))


@dataclass(frozen=True)
class Span:
    """In seconds from the start of the utterance."""

    start: float
    end: float

    def later_by(self, seconds: float) -> "Span":
        return Span(round(self.start + seconds, 3), round(self.end + seconds, 3))


@dataclass(frozen=True)
class Alternative:
    """An entry of an n-best list.

    Attributes:
        text: The hypothesis.
        score: Its log-probability, with what shallow fusion has added.
        fault: Why `text` is no proper text, as for a `Transcript`.
    """

    text: str
    score: float
    fault: str | None = None


@dataclass(frozen=True)
class Transcript:
    """The recognition result for one utterance.

    Attributes:
        id: The corpus's own id, or else the audio's path as given, or an array's input position.
        text: The best hypothesis.
        words: Its words, with timestamps and confidences.
        nbest: With `nbest` above 1, the `text` and `score` of the best hypotheses, best first.
        left_out: Seconds of long audio that the VAD took for silence, and that were not decoded.
        fault: Why `text` is no proper text, if the search looped or ran to its length limit.
        phones: With a lexicon, the phones that greedy search finds without it, timed as words are.
        untranscribed: The `start` and `end` of the speech for which `align --otc` found no text.
    """

    id: str
    text: str
    words: list[Word]
    nbest: list[Alternative] = field(default_factory=list)
    left_out: float = 0.0
    fault: str | None = None
    phones: list[Word] = field(default_factory=list)
    untranscribed: list[Span] = field(default_factory=list)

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
        tokens, frames = hypothesis.tokens, hypothesis.frames
        spelling = spelling or words_of(tokenizer, hypothesis)
        for word, span in (x for own in spelling for x in split_unspaced(tokenizer, tokens, *own)):
            lowest = min(hypothesis.log_probs[span])
            confidence = round(math.exp(lowest), 4)
            if not frames:
                words.append(Word(word, None, None, confidence))
                continue
            first, last = spoken_ends(tokenizer, tokens, word, span)
            end = min((frames[last] + 1) * frame_seconds, duration)
            start = min(frames[first] * frame_seconds, max(0, end - frame_seconds / 2))
            words.append(
                Word(word, round(start, 3), round(end, 3), confidence, lowest == -math.inf)
            )
        alternatives: dict[str, Alternative] = {}  # different tokens can spell one text
        if nbest > 1:
            for other in [hypothesis, *hypothesis.runners_up]:
                text = text_of(tokenizer, other)
                alternatives.setdefault(text, Alternative(text, round(other.score, 4), other.fault))
        text = " ".join(word for word, _ in spelling)
        best = [*alternatives.values()][:nbest]
        greedy, fault = hypothesis.greedy, hypothesis.fault
        phones = cls.from_hypothesis("", greedy, samples, bundle).words if greedy else []
        if not isinstance(tokenizer, Lexicon):  # a phone may be a combining mark, such as a tone
            words = marks_attached(words)
        return cls(utterance_id, text, words, best, fault=fault, phones=phones)

    @classmethod
    def join(
        cls, utterance_id: str, chunks: Sequence[tuple[float, Self]], left_out: float = 0.0
    ) -> Self:
        """Join the transcripts of a long utterance's chunks, each given with its start time."""
        words = marks_attached(w.later_by(start) for start, chunk in chunks for w in chunk.words)
        text = join_texts([chunk.text for _, chunk in chunks])
        scores = [chunk.nbest[0].score for _, chunk in chunks if chunk.nbest]
        faults = [f"{x.fault} in the chunk at {start:.1f} s" for start, x in chunks if x.fault]
        more = f", and {len(faults) - 1:,} later chunks are faulty too" if len(faults) > 1 else ""
        fault = faults[0] + more if faults else None
        nbest = [Alternative(text, round(sum(scores), 4), fault)] if scores else []
        left_out += sum(chunk.left_out for _, chunk in chunks)
        phones = [phone.later_by(start) for start, chunk in chunks for phone in chunk.phones]
        spans = [x.later_by(start) for start, chunk in chunks for x in chunk.untranscribed]
        left_out = max(0.0, round(left_out, 1))
        return cls(utterance_id, text, words, nbest, left_out, fault, phones, spans)


def mean_confidence(words: Sequence[Word]) -> float:
    """The `confidence` of a manifest's row. A hypothesis with no words has none."""
    return round(fmean(word.confidence for word in words), 4) if words else 0.0


def describe_fault(transcript: Transcript, name: str) -> str:
    """The message for a transcript with a fault, whose utterance is called `name`."""
    return (
        f"{name}: its text is faulty: {transcript.fault}. Try a wider decoding.beam, or a shorter "
        "decoding.window."
    )


def marks_attached(words: Iterable[Word]) -> list[Word]:
    """Give the combining marks that start a word, after a stray space or a cut, to the last."""
    attached: list[Word] = []
    for word in words:
        if attached and (marks := MARKS.match(word.word)[0]):
            attached[-1] = replace(attached[-1], word=attached[-1].word + marks)
            word = replace(word, word=word.word.removeprefix(marks))
        if word.word:
            attached.append(word)
    return attached


Outcome = Transcript | UserError  # an utterance's transcript, or the reason that it has none
