"""Open DATA as a `Corpus`. A large one is read once, and cached on disk as an index.

An index is one file: a line that identifies its sources, a line of JSON, the number of rows,
the columns, the blob, and a CRC-32 of all that.
"""

import io
import json
import logging
import os
import sys
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from tqdm import tqdm

from asrkit import __version__
from asrkit.data.cache import cache_file, evict_unused, file_lock
from asrkit.data.channels import choose_channels
from asrkit.data.corpus import COLUMNS, Block, Corpus
from asrkit.data.options import ReadOptions
from asrkit.data.records import Items, Skipped, Utterance
from asrkit.data.scan import begin_reading, nothing_in, scan_in_blocks
from asrkit.data.source_files import source_files
from asrkit.data.storage.paths import AnyPath, version_of
from asrkit.data.storage.shards import in_threads
from asrkit.errors import UserError
from asrkit.files import atomic_write, write_text
from asrkit.text.normalization import Name, normalize_target
from asrkit.urls import is_url, redacted

log = logging.getLogger(__name__)

# A smaller corpus is read in a moment, and reading it anew notices audio that has gone.
MIN_ROWS_TO_INDEX = 20_000
MIN_BYTES_TO_INDEX = 100_000  # of manifests; it spares a small corpus the cache altogether
MIN_BYTES_OF_SHARDS = 256 * 2**20  # from here on, as at a URL, even few rows are slow to read
DAYS_KEPT = 30
_MAX_PROBLEMS_COUNTED = 1000
_BLOCK, _CHECKSUM_BYTES = 2**20, 4
Pack = Callable[[IO[bytes]], Corpus]  # reads DATA, and writes its rows to the file


def open_corpus(path: str | Path, *, normalize: Sequence[Name] = (), **keys: Any) -> Corpus:
    """Open DATA whose rows all have a transcript and an audio file. `keys` are of `ReadOptions`.

    With `normalize`, its texts, their lengths and its fingerprint are of the normalised text.
    """
    path, options = str(path), begin_reading(strict=True, **keys)
    corpus = _open(path, options, normalize)
    if corpus.skipped:
        log.info("%s: rows marked %s are left out: %s.", path, Skipped.KEY, f"{corpus.skipped:,}")
    return corpus


def _open(path: str, options: ReadOptions, normalize: Sequence[Name]) -> Corpus:
    pack = partial(_pack, path, options, normalize)
    sources = _describe_sources(path, options)  # first, so an edit during the scan shows next time
    size = sum(size for _, size, _ in sources)
    is_slow = size >= MIN_BYTES_OF_SHARDS or any(is_url(name) for name, *_ in sources)
    if size < MIN_BYTES_TO_INDEX and not is_slow:
        return _in_memory(pack)
    # Relative audio paths may be meant from the working directory.
    of_rows = replace(options, cache_size=0, cache_dir=None)
    if not (file := cache_file(".index", Path.cwd(), path, of_rows, sorted(normalize))):
        return _in_memory(pack)
    normalizer = version("whisper-normalizer") if "english" in normalize else None
    stamp = ascii([__version__, sys.version, Utterance._fields, COLUMNS, normalizer, sources])
    small = file.with_suffix(".index-small")  # marks a corpus that ranks may read all at once
    if (corpus := _load(path, file, stamp)) is not None:  # so that ranks verify it side by side
        return corpus
    with file_lock(file):
        if (corpus := _load(path, file, stamp)) is not None:
            return corpus
        if not (small.exists() and small.read_bytes() == stamp.encode()):
            return _build(path, file, None if is_slow else small, stamp, pack)
    return _in_memory(pack)


def open_input(path: str | Path, **keys: Any) -> Corpus:
    """Open something to transcribe: DATA, an audio file or a folder of audio.

    Transcripts may be absent, and bad audio is left to be reported when it is read.
    """
    return _in_memory(partial(_pack, str(path), begin_reading(strict=False, **keys), ()))


def _in_memory(pack: Pack) -> Corpus:
    with io.BytesIO() as blob:
        return replace(pack(blob), blob=blob.read())


def _pack(path: str, options: ReadOptions, normalize: Sequence[Name], blob: IO[bytes]) -> Corpus:
    blocks = scan_in_blocks(path, partial(_block, options, normalize), options)
    with tqdm(
        desc=f"Reading {redacted(path)}", unit=" rows", delay=3, leave=False, disable=None
    ) as bar:
        corpus = Corpus.join(redacted(path), _refuse_problems(blocks, bar), blob)
    if not len(corpus):
        wanted = "utterances" if options.strict else "audio files or utterances"
        raise nothing_in(path, wanted, corpus.skipped)
    blob.seek(0)
    return corpus


def _block(options: ReadOptions, names: Sequence[Name], items: Items) -> Block:
    if names:
        items = (
            x._replace(text=normalize_target(x.text, names)) if isinstance(x, Utterance) else x
            for x in items
        )
    return Block(choose_channels(items, options.channels, strict=options.strict))


def _refuse_problems(blocks: Iterator[Block], bar: tqdm) -> Iterator[Block]:
    for block in blocks:
        if block.problems:
            problems = chain(block.problems, (p for later in blocks for p in later.problems))
            first, *others = islice(problems, _MAX_PROBLEMS_COUNTED + 1)
            count = f"{len(others):,}{' or more' if len(others) == _MAX_PROBLEMS_COUNTED else ''}"
            more = f" Other faults follow ({count}): `asrkit check` lists them all."
            raise UserError(f"{first}{more if others else ''}")
        bar.update(len(block))
        yield block


def _describe_sources(path: str, options: ReadOptions) -> list[tuple[str, int, object]]:
    """Each file's name, size and version."""

    def describe(file: AnyPath) -> tuple[str, int, object] | None:
        with suppress(OSError):
            return str(file), *version_of(file)
        return None

    return [*filter(None, in_threads(describe, source_files(path, options)))]


def _build(path: str, file: Path, small: Path | None, stamp: str, pack: Pack) -> Corpus:
    with tempfile.TemporaryFile(dir=file.parent) as blob:
        try:
            corpus = pack(blob)
        except OSError as error:
            raise UserError(
                f"{file.parent}: cannot write the index of {path} here ({error.strerror}). "
                "Make room, or set ASRKIT_CACHE to another folder."
            ) from error
        if small and len(corpus) < MIN_ROWS_TO_INDEX:
            write_text(small, stamp)
            return replace(corpus, blob=blob.read())
        summary = json.dumps([corpus.fingerprint, corpus.alphabet_rows, corpus.skipped])
        head = f"{stamp}\n{summary}\n{len(corpus)}\n".encode()
        with atomic_write(file) as index:
            if redacted(path) != path:  # its rows may have the same credentials
                os.fchmod(index.fileno(), 0o600)
            checksum = 0
            for part in chain[Any]([head, corpus.columns], iter(partial(blob.read, _BLOCK), b"")):
                index.write(part)
                checksum = zlib.crc32(part, checksum)
            index.write(checksum.to_bytes(_CHECKSUM_BYTES))
    evict_unused(file, DAYS_KEPT)
    log.info("Indexed %s (%s utterances) in %s", path, f"{len(corpus):,}", file.parent)
    return replace(corpus, blob=_FileBlob(file, len(head) + corpus.columns.nbytes))


def _load(path: str, file: Path, stamp: str) -> Corpus | None:
    """None if there is no index, or it is out of date or damaged."""
    with suppress(OSError), file.open("rb") as index:
        if index.readline(len(stamp) + 1) != f"{stamp}\n".encode():
            return None
        if not _is_whole(index):
            log.warning("The index of %s is damaged, and is built again.", path)
            file.unlink()
            return None
        index.seek(len(stamp) + 1)
        summary, rows = json.loads(index.readline()), int(index.readline())
        columns = np.fromfile(index, COLUMNS, rows)
        file.touch()
        return Corpus(redacted(path), columns, _FileBlob(file, index.tell()), *summary)
    return None


def _is_whole(index: IO[bytes]) -> bool:
    end, checksum = index.seek(-_CHECKSUM_BYTES, os.SEEK_END), 0
    index.seek(0)
    while block := index.read(min(_BLOCK, end - index.tell())):
        checksum = zlib.crc32(block, checksum)
    return checksum == int.from_bytes(index.read())


class _FileBlob:
    """An index's blob. It is read, not mapped, so that used rows do not stay in memory."""

    def __init__(self, file: Path, start: int) -> None:
        self.file, self.start = file, start
        # Held open, so that it outlives a rebuild of the index by another run.
        self.descriptor = os.open(file, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def __getitem__(self, span: slice) -> bytes:
        return os.pread(self.descriptor, span.stop - span.start, self.start + span.start)

    def __reduce__(self) -> tuple[Any, ...]:  # for workers that are spawned, not forked
        return type(self), (self.file, self.start)
