"""A run's corpora: the training rows that are fit for use, and the checks that cost little."""

import hashlib
import logging
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from asrkit.data.corpus import Corpus
from asrkit.data.index import open_corpus, open_input
from asrkit.data.readers.detect import is_input_cfg
from asrkit.data.readers.peers.input_cfg import read_entries, split_number
from asrkit.data.readers.tarred import MANIFEST as TARRED_MANIFEST
from asrkit.data.records import Utterance
from asrkit.data.sampling.mix import passes_per_epoch
from asrkit.data.scan import begin_reading
from asrkit.data.storage.paths import forget_stores
from asrkit.data.storage.patterns import expand
from asrkit.data.validation.duplicates import repeated_ids, rows_also_in
from asrkit.errors import UserError
from asrkit.limits import SHORTEST_SPEECH_SECONDS
from asrkit.text.lexicon import Lexicon
from asrkit.text.normalization import as_names
from asrkit.text.style import Style
from asrkit.text.tokenizer import Tokenizer
from asrkit.training.config import DataConfig, as_list
from asrkit.training.targets.tasks import Tasks
from asrkit.urls import is_url

log = logging.getLogger(__name__)

MOST_SAMPLED_TEXTS = 100_000  # SentencePiece holds all that it learns from in memory
TEXTS_FOR_A_STYLE = 2000  # of each corpus


class Corpora:
    def __init__(self, config: DataConfig, *, features: bool = False) -> None:
        """With `features`, the rows are of stored features, and need no audio."""
        forget_stores()
        keys, normalize = config.read_keys(), as_names(config.normalize)
        keys["features"] = features
        self.mixes = [mix_of(path, keys) for path in as_list(config.train)]
        paths = (path for mix in self.mixes for path in mix)
        self.train = [open_corpus(path, normalize=normalize, **keys) for path in paths]
        val = [open_corpus(path, **keys) for path in as_list(config.val)]
        self.val = dict(zip(short_names(as_list(config.val)), val, strict=True))
        self.by_key = {"data.train": self.train, "data.val": val}
        self.keys = keys | {"channels": "average"}  # as the first release read
        self.dropped: dict[str, int] = {}  # utterances by reason
        self.usable = [self.find_usable(corpus, config) for corpus in self.train]
        self.seconds = [c.durations[rows].sum() for c, rows in self.with_usable_rows()]
        self.longest = max(float(c.durations[rows].max()) for c, rows in self.with_usable_rows())
        self.passes = self.count_passes(config)

    def count_passes(self, config: DataConfig) -> np.ndarray:
        """`data.weights` divides an epoch among `data.train`, and an input_cfg divides its part."""
        edges = np.cumsum([len(mix) for mix in self.mixes])[:-1]
        seconds = np.split(np.array(self.seconds), edges)
        rows = np.split(np.array([len(corpus) for corpus in self.train]), edges)
        outer = passes_per_epoch([own.sum() for own in seconds], config.weights, config.temperature)
        passes = []
        for mix, rate, own, count in zip(self.mixes, outer, seconds, rows, strict=True):
            # NeMo's weights are of utterances, and it filters by duration after drawing them.
            audio = np.array([*mix.values()]) * own / count
            passes += [*rate * passes_per_epoch([*own], [*audio], 1)] if len(mix) > 1 else [rate]
        return np.array(passes)

    def find_usable(self, corpus: Corpus, config: DataConfig) -> np.ndarray:
        shortest, longest = max(config.min_duration, SHORTEST_SPEECH_SECONDS), config.max_duration
        no_text = "with no text after data.normalize" if config.normalize else "with no text"
        is_empty = corpus.columns["characters"] == 0
        faults = {
            f"under {shortest:g} s (data.min_duration)": corpus.durations < shortest,
            f"over {longest:g} s (data.max_duration)": corpus.durations > longest,
            f"{no_text} (data.keep_empty_text)": is_empty & (not config.keep_empty_text),
        }
        kept, own = np.ones(len(corpus), bool), {}
        for reason, faulty in faults.items():
            if count := int((faulty & kept).sum()):
                own[reason] = count
                self.dropped[reason] = self.dropped.get(reason, 0) + count
            kept &= ~faulty
        if not kept.any():
            raise UserError(
                f"{corpus.path} has no usable utterance: {describe_counts(own)}. "
                "Fix the data, or change those limits."
            )
        return np.flatnonzero(kept)

    def with_usable_rows(self) -> list[tuple[Corpus, np.ndarray]]:
        return list(zip(self.train, self.usable, strict=True))

    def sample_rows(self, most: int = MOST_SAMPLED_TEXTS) -> list[Utterance]:
        """The usable rows. Of over `most`, an even sample that has every character."""
        sample = []
        for corpus, rows in self.with_usable_rows():
            if (stride := -(-len(rows) * len(self.train) // most)) > 1:
                rows = np.union1d(rows[::stride], corpus.alphabet_rows)
            sample += [corpus[row] for row in rows.tolist()]
        return sample

    @cached_property
    def tasks(self) -> Tasks:
        """This reads every row, so only models with prompts or aggregate tokenizers ask for it."""
        return Tasks.of(self.with_usable_rows())

    @cached_property
    def validation_tasks(self) -> Tasks:
        return Tasks.of([(corpus, np.arange(len(corpus))) for corpus in self.val.values()])

    def target_style(self, tokenizer: Tokenizer | None = None) -> Style:
        """Of an epoch's text, in which each corpus has its weight, as a lexicon would write it."""
        sizes = [len(rows) * passes for rows, passes in zip(self.usable, self.passes, strict=True)]
        counts = [round(TEXTS_FOR_A_STYLE * size / max(sizes)) for size in sizes]
        pairs = zip(self.with_usable_rows(), counts, strict=True)
        texts = [x for (corpus, rows), count in pairs for x in spread_texts(corpus, rows, count)]
        if isinstance(tokenizer, Lexicon):
            texts = [" ".join(tokenizer.words_in(text)) for text in texts]
        return Style.of(texts)

    def reference_styles(self) -> dict[str, Style]:
        return {
            name: Style.of(spread_texts(corpus, np.arange(len(corpus)), TEXTS_FOR_A_STYLE))
            for name, corpus in self.val.items()
        }

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """What the rows of each config key hold, wherever their audio lives."""
        found = {key: fingerprint_of(corpora) for key, corpora in self.by_key.items()}
        if len(self.train) > len(self.mixes):  # the config does not hold an input_cfg's weights
            weights = [[round(weight, 12) for weight in mix.values()] for mix in self.mixes]
            found["data.train"] += hashlib.sha256(repr(weights).encode()).hexdigest()
        return found

    def once_had(self, key: str, fingerprint: str) -> bool:
        """Whether that is `key`'s with its marked rows, and by each tarred set's first manifest.

        The first release read them so, and its runs must resume.
        """

        def as_first_read(corpus: Corpus) -> Corpus:
            first = Path(corpus.path, f"{TARRED_MANIFEST}.json")
            if is_url(corpus.path) or not (corpus.skipped or first.is_file()):
                return corpus
            path = first if first.is_file() else corpus.path
            return open_input(path, **self.keys)

        return fingerprint_of(map(as_first_read, self.by_key.get(key, []))) == fingerprint

    def warn_of_repeats(self) -> None:
        for corpus in {c.path: c for c in (*self.train, *self.val.values())}.values():
            if len(rows := repeated_ids(corpus)):
                first = corpus[rows[0]]
                log.warning(
                    f"{first.origin}: duplicate id: {first.id} is on an earlier line too. Such "
                    f"rows ({len(rows):,}) are used as they are; `asrkit check` lists them."
                )
        for name, corpus in self.val.items():
            if len(rows := rows_also_in(corpus, self.train)):
                log.warning(
                    f"The audio of {len(rows):,} of {name}'s {len(corpus):,} validation utterances "
                    "is also in the training set, so its WER will look better than it is. "
                    f"The first is {corpus[rows[0]].origin}."
                )


def mix_of(path: str, keys: dict[str, Any]) -> dict[str, float]:
    """The corpora that DATA stands for, each with the probability of drawing an utterance."""
    options = begin_reading(strict=True, **keys)
    files = expand(path)
    if not any(map(is_input_cfg, files)) or split_number(files[0])[1] is not None:
        return {path: 1.0}
    if len(files) > 1:
        raise UserError(f"{path}: this names several files. List each input_cfg in data.train.")
    entries = read_entries(files[0], options)
    return {f"{files[0]}#{n}": entry.probability for n, entry in enumerate(entries, start=1)}


def fingerprint_of(corpora: Iterable[Corpus]) -> str:
    return hashlib.sha256("".join(corpus.fingerprint for corpus in corpora).encode()).hexdigest()


def spread_texts(corpus: Corpus, rows: np.ndarray, count: int) -> list[str]:
    """`count` texts, spread evenly over `rows`."""
    places = np.linspace(0, len(rows), count, endpoint=False).astype(int)
    return [corpus[row].text for row in rows[places].tolist()]


def describe_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items())


def short_names(paths: list[str]) -> list[str]:
    """Names for logs and metrics: the fewest last parts of the paths that tell them apart."""
    # A pattern is named for what comes before its star, which MLflow takes in no metric's name.
    named = (Path(re.sub(r"[-_./]*\*.*", "", path) or "data") for path in paths)
    parts = [(*path.parts[:-1], path.name.split(".")[0]) for path in named]
    for depth in range(1, max(map(len, parts), default=0)):
        names = ["-".join(path[-depth:]) for path in parts]
        if len(set(names)) == len(names):
            return names
    return [f"{path[-1]}-{number}" for number, path in enumerate(parts, start=1)]
