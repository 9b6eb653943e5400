"""Shuffle windows: the few shards of a corpus that are mixed at a time.

An epoch is cut into parts, and each shard's rows lie in a run of neighbouring parts. So a shard is
fetched once, and a cache needs room for only two windows: the one in use, and the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from asrkit.data.corpus import NO_SHARD, Corpus
from asrkit.data.storage.shards import Shard

# Enough to mix speakers, and few enough for the page cache. Small shards are mixed more at a time.
SHARDS_OPEN_AT_ONCE, ROWS_OPEN_AT_ONCE = 16, 16_000
# Of the cache, for one window. Training and validation, which may interrupt it, each hold two.
TRAINING_SHARE, EVALUATION_SHARE = 1 / 3, 1 / 6
WINDOW_STREAM = 4  # keeps these draws apart from the plan's, the mix's and the augmentation's


@dataclass(frozen=True, eq=False)
class ShardedCorpora:
    """The shards of concatenated corpora, numbered consecutively."""

    corpora: Sequence[Corpus]
    cache_bytes: int

    @cached_property
    def shards(self) -> list[Shard]:
        return [shard for corpus in self.corpora for shard in corpus.shards]

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(corpus.shard_sizes for corpus in self.corpora)])

    @cached_property
    def of_rows(self) -> np.ndarray:
        """Each row's shard, or NO_SHARD."""
        numbered, first = [np.zeros(0, np.int32)], 0
        for corpus in self.corpora:
            own = corpus.columns["shard"]
            numbered.append(np.where(own == NO_SHARD, own, own + first))
            first += len(corpus.shards)
        return np.concatenate(numbered)

    def shuffled_windows(self, seed: int, epoch: int) -> np.ndarray:
        """(shards + 1, 2): each shard's first part, and the one after its last. NO_SHARD has all.

        Each corpus has windows of its own that span the epoch, so every part mixes all corpora.
        """
        random = np.random.default_rng([seed % 2**64, epoch, WINDOW_STREAM])
        sharded = [corpus for corpus in self.corpora if corpus.shards]
        largest = [_largest_window(x.shard_sizes, len(x)) for x in sharded]
        needed = sum(sizes[-1] for sizes in largest)
        share = self.cache_bytes * TRAINING_SHARE / max(needed, 1)
        widths = [_fitting(sizes, share * sizes[-1]) for sizes in largest]
        counts = [-(-len(x.shards) // width) for x, width in zip(sharded, widths, strict=True)]
        parts, spans = max(counts, default=1), []
        for corpus, count in zip(sharded, counts, strict=True):
            window = random.permutation(len(corpus.shards)) * count // len(corpus.shards)
            spans.append(np.stack([window, window + 1], axis=1) * parts // count)
        return np.concatenate([*spans, [[0, parts]]])

    def windows_in_order(self) -> np.ndarray:
        """Each row's window, where the shards are read from first to last."""
        if not self.shards:
            return np.zeros(len(self.of_rows), np.int32)
        largest = _largest_window(self.sizes, int((self.of_rows != NO_SHARD).sum()))
        width = _fitting(largest, self.cache_bytes * EVALUATION_SHARE)
        return np.maximum(self.of_rows, 0) // width


def _largest_window(sizes: np.ndarray, rows: int) -> np.ndarray:
    """The most bytes that 1, 2, ... of these shards can take, up to the widest window."""
    width = max(SHARDS_OPEN_AT_ONCE, -(-ROWS_OPEN_AT_ONCE * len(sizes) // rows))
    return np.sort(sizes)[::-1][:width].cumsum()


def _fitting(largest: np.ndarray, room: float) -> int:
    return max(1, int(np.searchsorted(largest, room, side="right")))
