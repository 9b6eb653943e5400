"""Utterances that occur twice, found from a corpus's columns without reading its rows."""

from collections.abc import Sequence

import numpy as np

from asrkit.data.corpus import Corpus


def repeated_ids(corpus: Corpus) -> np.ndarray:
    """The rows whose id is on an earlier row too."""
    hashes = corpus.columns["id_hash"].view("<u8")
    order = np.argsort(hashes, kind="stable")
    return np.sort(order[1:][np.diff(hashes[order]) == 0])


def rows_also_in(corpus: Corpus, others: Sequence[Corpus]) -> np.ndarray:
    """The rows whose middle lies inside a row of `others` that has the same audio."""
    hashes = corpus.columns["audio_hash"].view("<u8")
    middles = corpus.columns["offset"] + corpus.durations / 2
    found = np.zeros(len(corpus), bool)
    for other in others:
        shared = other.columns[np.isin(other.columns["audio_hash"].view("<u8"), hashes)]
        shared = shared[np.argsort(shared["audio_hash"].view("<u8"))]
        keys = shared["audio_hash"].view("<u8")
        firsts, lasts = (np.searchsorted(keys, hashes, side) for side in ("left", "right"))
        for row in np.flatnonzero(lasts > firsts):
            same = shared[firsts[row] : lasts[row]]
            into = middles[row] - same["offset"]
            found[row] |= ((into >= 0) & (into <= same["duration"])).any()
    return np.flatnonzero(found)
