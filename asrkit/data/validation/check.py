"""Read every row of a corpus, audio and all, on several processes, and find each fault."""

import math
import multiprocessing
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from itertools import islice, pairwise

import numpy as np

from asrkit.data.audio.loading import is_clamped, load_audio, native_rate
from asrkit.data.corpus import short_hash
from asrkit.data.records import Problem, RowError, Utterance
from asrkit.data.scan import measured
from asrkit.text.tokenizer import Tokenizer

SILENCE = 1e-4  # from lowest sample to highest: three steps of 16 bits
FRAME_SECONDS = 0.08  # of the default encoder
MOST_CHARACTERS_A_FRAME = 4  # 50 a second, twice the fastest speech
ROWS_A_TASK = 32


@dataclass(frozen=True)
class Verdict:
    """What one row is. It is usable if it has no problem."""

    utterance: Utterance | None
    problems: list[Problem] = field(default_factory=list)
    unknown_characters: Counter[str] = field(default_factory=Counter)
    clamped: bool = False


@dataclass(frozen=True)
class Checker:
    min_duration: float
    max_duration: float
    tokenizer: Tokenizer | None = None
    ctc_frame_seconds: float | None = None  # of a model with a CTC head

    def check(self, items: Iterable[Utterance | Problem], workers: int) -> Iterator[Verdict]:
        """A verdict for each item, in order."""
        first_places: dict[bytes, tuple[str, int]] = {}
        for verdict in self._in_parallel(iter(items), workers):
            if (utterance := verdict.utterance) is not None:
                place = sys.intern(utterance.file), utterance.line
                first = first_places.setdefault(short_hash(utterance.unique_id), place)
                if first is not place:
                    where = f"line {first[1]}" + f" of {first[0]}" * (first[0] != utterance.file)
                    reason = (
                        f"duplicate id: {utterance.id} is on {where} too. Remove or rename one."
                    )
                    verdict.problems.append(utterance.problem(reason))
            yield verdict

    def _in_parallel(self, items: Iterator[Utterance | Problem], workers: int) -> Iterator[Verdict]:
        tasks = iter(lambda: list(islice(items, ROWS_A_TASK)), [])
        if workers == 0:
            yield from (verdict for task in tasks for verdict in self._judge_all(task))
            return
        context = multiprocessing.get_context()
        with ProcessPoolExecutor(workers, context, _adopt, (self,)) as pool:
            waiting: deque[Future[list[Verdict]]] = deque()
            for task in tasks:
                waiting.append(pool.submit(_judge_in_worker, task))
                if len(waiting) > 4 * workers:  # `map` would read the whole corpus ahead
                    yield from waiting.popleft().result()
            for future in waiting:
                yield from future.result()

    def _judge_all(self, items: list[Utterance | Problem]) -> list[Verdict]:
        return [Verdict(None, [x]) if isinstance(x, Problem) else self._judge(x) for x in items]

    def _judge(self, utterance: Utterance) -> Verdict:
        unknown = self.tokenizer.unknown_characters(utterance.text) if self.tokenizer else Counter()
        reasons, clamped = [], False
        try:
            utterance, clamped = self._listen(utterance)
            reasons += self._too_dense(utterance)
        except RowError as error:
            reasons.append(str(error))
        if not utterance.text:
            reasons.append("the transcript is empty. Write it or remove the row.")
        if unknown:
            reasons.append(
                f"the model's tokenizer lacks {', '.join(map(repr, unknown))}. Change the text, or "
                "train with another tokenizer."
            )
        return Verdict(utterance, [*map(utterance.problem, reasons)], unknown, clamped)

    def _listen(self, utterance: Utterance) -> tuple[Utterance, bool]:
        """The utterance with its duration, and whether its end had to be clamped."""
        if math.isnan(utterance.duration):
            if isinstance(result := measured(utterance, strict=True), Problem):
                raise RowError(result.reason)
            utterance = result
        rate = native_rate(utterance)  # a wrong duration shows here, before any decoding
        if utterance.duration > self.max_duration:
            raise RowError(
                f"it lasts {utterance.duration:g} s, and training drops what is over "
                f"data.max_duration={self.max_duration:g}. Cut it, or raise that."
            )
        if utterance.duration < self.min_duration:
            raise RowError(
                f"it lasts {utterance.duration:g} s, and training drops what is under "
                f"data.min_duration={self.min_duration:g}. Remove the row."
            )
        samples = load_audio(utterance, rate)
        if not len(samples) or np.ptp(samples) < SILENCE:
            raise RowError("the audio is silent. Check its channel and times, or remove the row.")
        return utterance, is_clamped(utterance, len(samples) / rate)

    def _too_dense(self, utterance: Utterance) -> list[str]:
        text = utterance.text
        if self.tokenizer and self.ctc_frame_seconds:
            tokens = self.tokenizer.encode(text)
            needed = len(tokens) + sum(a == b for a, b in pairwise(tokens))  # a blank parts equals
        else:  # with any tokenizer
            needed = max(len(text.split()), -(-len(text) // MOST_CHARACTERS_A_FRAME))
        frames = math.ceil(utterance.duration / (self.ctc_frame_seconds or FRAME_SECONDS))
        if needed <= frames:
            return []
        return [
            f"the transcript has more tokens than {utterance.duration:g} s of audio can hold: it "
            f"needs {needed} frames, and has {frames}. Check that the two belong together."
        ]


_checker: Checker  # a worker's, sent once since a tokenizer is large


def _adopt(checker: Checker) -> None:
    global _checker
    _checker = checker


def _judge_in_worker(items: list[Utterance | Problem]) -> list[Verdict]:
    return _checker._judge_all(items)
