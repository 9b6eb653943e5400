"""Open DATA as a `Corpus`. A large one is read once, and cached on disk as an index.

An index is one file: a line that identifies its sources, a line of JSON, the columns as a NumPy
array, and the blob.
"""

import io
import json
import logging
import os
import shutil
import sys
import tempfile
import weakref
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
from asrkit.data.channels import Channels, choose_channels
from asrkit.data.corpus import COLUMNS, Block, Corpus
from asrkit.data.records import Items, Utterance
from asrkit.data.scan import scan_in_blocks, source_files
from asrkit.errors import UserError
from asrkit.files import atomic_write, write_text
from asrkit.text.normalization import Name, normalize_target

log = logging.getLogger(__name__)

# A smaller corpus is read in a moment, and reading it anew notices audio that has gone.
MIN_ROWS_TO_INDEX = 20_000
MIN_BYTES_TO_INDEX = 100_000  # of manifests; it spares a small corpus the cache altogether
DAYS_KEPT = 30
_MAX_PROBLEMS_COUNTED = 1000
Pack = Callable[[IO[bytes]], Corpus]  # reads DATA, and writes its rows to the file


def open_corpus(
    path: str | Path,
    *,
    allow_commands: bool = False,
    channels: Channels = "average",
    normalize: Sequence[Name] = (),
) -> Corpus:
    """Open DATA whose rows all have a transcript and an audio file.

    With `normalize`, its texts, their lengths and its fingerprint are of the normalised text.
    """
    path = str(path)
    pack = partial(_pack, path, True, allow_commands, channels, normalize)
    sources = _describe_sources(path)  # first, so that an edit during the scan shows next time
    if sum(size for _, size, *_ in sources) < MIN_BYTES_TO_INDEX:
        return _in_memory(pack)
    # Relative audio paths may be meant from the working directory.
    key = Path.cwd(), path, allow_commands, channels, *sorted(normalize)
    if not (file := cache_file(".index", *key)):
        return _in_memory(pack)
    normalizer = version("whisper-normalizer") if "english" in normalize else None
    stamp = ascii([__version__, sys.version, Utterance._fields, COLUMNS, normalizer, sources])
    small = file.with_suffix(".index-small")  # marks a corpus that ranks may read all at once
    with file_lock(file):
        if (corpus := _load(path, file, stamp)) is not None:
            return corpus
        if not (small.exists() and small.read_text() == stamp):
            return _build(path, file, small, stamp, pack)
    return _in_memory(pack)


def open_input(
    path: str | Path, *, allow_commands: bool = False, channels: Channels = "average"
) -> Corpus:
    """Open something to transcribe: DATA, an audio file or a folder of audio.

    Transcripts may be absent, and bad audio is left to be reported when it is read.
    """
    return _in_memory(partial(_pack, str(path), False, allow_commands, channels, ()))


def _in_memory(pack: Pack) -> Corpus:
    with io.BytesIO() as blob:
        return replace(pack(blob), blob=blob.read())


def _pack(
    path: str,
    strict: bool,
    allow_commands: bool,
    channels: Channels,
    normalize: Sequence[Name],
    blob: IO[bytes],
) -> Corpus:
    pack = partial(_block, strict, channels, normalize)
    blocks = scan_in_blocks(path, pack, strict=strict, allow_commands=allow_commands)
    with tqdm(desc=f"Reading {path}", unit=" rows", delay=3, leave=False, disable=None) as bar:
        corpus = Corpus.join(path, _refuse_problems(blocks, bar), blob)
    if not len(corpus):
        wanted = "utterances" if strict else "audio files or utterances"
        raise UserError(f"{path}: there are no {wanted} in it. Check the path.")
    blob.seek(0)
    return corpus


def _block(strict: bool, channels: Channels, names: Sequence[Name], items: Items) -> Block:
    if names:
        items = (
            x._replace(text=normalize_target(x.text, names)) if isinstance(x, Utterance) else x
            for x in items
        )
    return Block(choose_channels(items, channels, strict=strict))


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


def _describe_sources(path: str) -> list[tuple[str, int, int, int]]:
    """Each file's name, size, mtime and ctime. `cp -p` and `touch -d` cannot set the ctime back."""
    described = []
    for file in source_files(path):
        with suppress(OSError):
            status = file.stat()
            described.append((str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return described


def _build(path: str, file: Path, small: Path, stamp: str, pack: Pack) -> Corpus:
    with tempfile.TemporaryFile(dir=file.parent) as blob:
        try:
            corpus = pack(blob)
        except OSError as error:
            raise UserError(
                f"{file.parent}: cannot write the index of {path} here ({error.strerror}). "
                "Make room, or set ASRKIT_CACHE to another folder."
            ) from error
        if len(corpus) < MIN_ROWS_TO_INDEX:
            write_text(small, stamp)
            return replace(corpus, blob=blob.read())
        with atomic_write(file) as index:
            summary = json.dumps([corpus.fingerprint, corpus.alphabet_rows])
            index.write(f"{stamp}\n{summary}\n".encode())
            np.save(index, corpus.columns)
            blob_start = index.tell()
            shutil.copyfileobj(blob, index)
    evict_unused(file, DAYS_KEPT)
    log.info("Indexed %s (%s utterances) in %s", path, f"{len(corpus):,}", file.parent)
    return replace(corpus, blob=_FileBlob(file, blob_start))


def _load(path: str, file: Path, stamp: str) -> Corpus | None:
    """None if there is no index, or it is out of date or damaged."""
    with suppress(OSError, ValueError, EOFError), file.open("rb") as index:
        if index.readline(len(stamp) + 1) == f"{stamp}\n".encode():
            summary, columns = json.loads(index.readline()), np.load(index)
            if index.tell() + columns["end"][-1] == file.stat().st_size:
                file.touch()
                return Corpus(path, columns, _FileBlob(file, index.tell()), *summary)
    return None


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
