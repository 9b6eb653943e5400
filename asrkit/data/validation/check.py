"""Read every row of a corpus, audio and all, on several processes, and find each fault."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, pairwise

import numpy as np
from more_itertools import chunked

from asrkit.data.audio.loading import is_clamped, load_audio, native_rate, with_duration
from asrkit.data.channels import choose_channels
from asrkit.data.corpus import short_hash
from asrkit.data.records import Channels, Problem, RowError, Utterance
from asrkit.data.storage.shards import fetch_audio_files
from asrkit.data.stored_features import FeatureFormat, feature_format, load_features
from asrkit.data.validation.filters import Filters
from asrkit.data.validation.formats import mismatch, refuse_audio
from asrkit.data.workers import map_on_cores
from asrkit.errors import UserError
from asrkit.limits import LONGEST_UTTERANCE_SECONDS, SHORTEST_SPEECH_SECONDS
from asrkit.text.lexicon import Lexicon
from asrkit.text.prompts.fields import language_field
from asrkit.text.prompts.prompter import Prompter
from asrkit.text.tags import TAG
from asrkit.text.tokenizer import Tokenizer

SILENCE = 1e-4  # from lowest sample to highest: three steps of 16 bits
FRAME_SECONDS = 0.08  # of the default encoder
MAX_CHARACTERS_PER_FRAME = 4  # 50 a second, twice the fastest speech
ROWS_PER_TASK = 32


@dataclass(frozen=True)
class RowResult:
    """The outcome of checking one row, which is usable if it has no problem and is not dropped."""

    utterance: Utterance | None
    problems: list[Problem] = field(default_factory=list)
    unknown_characters: Counter[str] = field(default_factory=Counter)
    clamped: bool = False
    differing_channels: set[str] = field(default_factory=set)
    feature_format: FeatureFormat | None = None
    dropped_by: str | None = None  # a key of `Filters`
    unknown_words: Counter[str] = field(default_factory=Counter)  # to the model's lexicon


@dataclass
class Checker:
    min_duration: float
    max_duration: float
    tokenizer: Tokenizer | None = None
    ctc_frame_seconds: float | None = None  # of a model with a CTC head
    channels: Channels = "average"
    keep_empty_text: bool = False
    features: bool = False  # the rows are of stored features
    model_format: FeatureFormat | None = None  # without it, rows must be like the first one
    prompter: Prompter | None = None  # the model's, as `tokenizer` is
    filters: Filters = field(default_factory=Filters)

    def __post_init__(self) -> None:
        self.min_duration = max(self.min_duration, SHORTEST_SPEECH_SECONDS)
        self.max_duration = min(self.max_duration, LONGEST_UTTERANCE_SECONDS)

    def check(self, items: Iterable[Utterance | Problem], workers: int) -> Iterator[RowResult]:
        """A result for each item, in order, from up to `workers` processes."""
        first_places: dict[bytes, tuple[str, int]] = {}
        wanted, whose = self.model_format, "the model's" if self.model_format else "the first row's"
        tasks = chunked(map(_not_audio, items) if self.features else items, ROWS_PER_TASK)
        for result in chain.from_iterable(map_on_cores(self._check_rows, tasks, workers)):
            if (utterance := result.utterance) is not None and not result.dropped_by:
                place = sys.intern(utterance.file), utterance.line
                file, line = first = first_places.setdefault(short_hash(utterance.unique_id), place)
                if first is not place:
                    where = f"line {line}" if file == utterance.file else f"line {line} of {file}"
                    cause = f"duplicate id: {utterance.id} is on {where} too"
                    result.problems.append(utterance.problem(f"{cause}. Remove or rename one."))
                if own := result.feature_format:
                    wanted = wanted or own
                    if reason := mismatch(own, wanted, whose):
                        result.problems.append(utterance.problem(reason))
            yield result

    def _check_rows(self, items: list[Utterance | Problem]) -> list[RowResult]:
        fetch_audio_files(x for x in items if isinstance(x, Utterance))
        rows = choose_channels(iter(items), self.channels, strict=True)
        return [RowResult(None, [x]) if isinstance(x, Problem) else self._check(x) for x in rows]

    def _check(self, utterance: Utterance) -> RowResult:
        if self.filters.bounds:
            with suppress(RowError):  # audio that cannot be measured is reported below
                utterance = (
                    with_duration(utterance) if math.isnan(utterance.duration) else utterance
                )
                if key := self.filters.dropping(utterance):
                    return RowResult(utterance, dropped_by=key)
        reasons, lacking, tokens = [], Counter[str](), None
        try:
            lacking, tokens = self._spelling(utterance)
        except UserError as error:
            reasons.append(str(error))
        words = Counter[str]()
        if isinstance(self.tokenizer, Lexicon):  # it trains on them as its unknown word
            words, lacking = lacking, Counter()
        # Training leaves out a tag that the model cannot write, and says so.
        unknown = Counter({text: n for text, n in lacking.items() if not TAG.match(text)})
        clamped, differing, form = False, set[str](), None
        try:
            if utterance.features:
                form = self._check_features(utterance)
            else:
                utterance, clamped = self._check_audio(utterance, differing)
            self._check_density(utterance, tokens)
        except RowError as error:
            reasons.append(str(error))
        if not (utterance.text or self.keep_empty_text):
            reasons.append(
                "the transcript is empty. Write it, or set data.keep_empty_text=true if the audio "
                "has no speech."
            )
        if unknown:
            reasons.append(
                f"the model's tokenizer lacks {', '.join(map(repr, unknown))}. Change the text, or "
                "train with another tokenizer."
            )
        problems = [*map(utterance.problem, reasons)]
        return RowResult(
            utterance, problems, unknown, clamped, differing, form, unknown_words=words
        )

    def _spelling(self, utterance: Utterance) -> tuple[Counter[str], list[int] | None]:
        """What the model cannot write in the row's language, and the tokens that CTC must fit.

        A prompt or a language that the model lacks raises `UserError`.
        """
        if self.tokenizer is None:
            return Counter(), None
        prompter, row = self.prompter or Prompter(), utterance.fields
        is_ctc = bool(self.ctc_frame_seconds)
        if prompter.format:
            prompt = prompter.format.prompt(prompter.asked(row), language_field(row))
            language: str | None = prompt.target_lang
            is_ctc = is_ctc and not prompt.translates
        else:
            language = prompter.language(row)
        tokens = self.tokenizer.encode_known(utterance.text, language) if is_ctc else None
        return self.tokenizer.unknown_characters(utterance.text, language), tokens

    def _check_features(self, utterance: Utterance) -> FeatureFormat:
        self._check_duration(utterance)
        load_features(utterance)
        return feature_format(utterance)

    def _check_audio(self, utterance: Utterance, differing: set[str]) -> tuple[Utterance, bool]:
        """The utterance with its duration, and whether its end had to be clamped."""
        if math.isnan(utterance.duration):
            utterance = with_duration(utterance)
        rate = native_rate(utterance)  # a wrong duration shows here, before any decoding
        self._check_duration(utterance)
        samples = load_audio(utterance, rate, differing=differing)
        may_be_silent = self.keep_empty_text and not utterance.text
        if not len(samples) or (np.ptp(samples) < SILENCE and not may_be_silent):
            raise RowError("the audio is silent. Check its channel and times, or remove the row.")
        return utterance, is_clamped(utterance, len(samples) / rate)

    def _check_duration(self, utterance: Utterance) -> None:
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

    def _check_density(self, utterance: Utterance, tokens: list[int] | None) -> None:
        text = utterance.text
        if tokens is not None:
            # CTC needs a blank between two equal tokens.
            needed = len(tokens) + sum(a == b for a, b in pairwise(tokens))
        else:  # a lower bound for any tokenizer
            needed = max(len(text.split()), math.ceil(len(text) / MAX_CHARACTERS_PER_FRAME))
        frames = math.ceil(utterance.duration / (self.ctc_frame_seconds or FRAME_SECONDS))
        if needed > frames:
            raise RowError(
                f"the transcript has more tokens than {utterance.duration:g} s of audio can hold: "
                f"it needs {needed} frames, and has {frames}. Check that the two belong together."
            )


def _not_audio(item: Utterance | Problem) -> Utterance | Problem:
    if isinstance(item, Utterance):
        refuse_audio(item)
    return item
