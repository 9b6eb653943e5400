"""Open DATA as a `Corpus`. A large one is read once, and kept as an index on disk.

An index is one file: the blob, the columns, a JSON footer, and the footer's length.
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
from asrkit.data.corpus import COLUMNS, Block, Corpus
from asrkit.data.records import Utterance
from asrkit.data.scan import Items, scan_in_blocks, source_files
from asrkit.errors import UserError
from asrkit.files import atomic_write, write_text
from asrkit.text.normalization import Name, normalize_target

log = logging.getLogger(__name__)

# A smaller corpus is read in a moment, and reading it anew notices audio that has gone.
FEWEST_ROWS_TO_INDEX = 20_000
SMALLEST_INDEXED_BYTES = 100_000  # of manifests; it spares a small corpus the cache altogether
DAYS_KEPT = 30
_MOST_FAULTS_COUNTED = 1000
_FOOTER_LENGTH_BYTES = 8
Pack = Callable[[IO[bytes]], Corpus]  # reads DATA, and writes its rows to the file


def open_corpus(
    path: str | Path, *, allow_commands: bool = False, normalize: Sequence[Name] = ()
) -> Corpus:
    """Open DATA whose rows all have a transcript and an audio file.

    With `normalize`, its texts, their lengths and its fingerprint are of the normalised text.
    """
    path = str(path)
    pack = partial(_pack, path, strict=True, allow_commands=allow_commands, normalize=normalize)
    sources = _describe_sources(path)  # first, so that an edit during the scan shows next time
    if sum(size for _, size, *_ in sources) < SMALLEST_INDEXED_BYTES:
        return _in_memory(pack)
    # Relative audio paths may be meant from the working directory.
    file = cache_file(".index", Path.cwd(), path, allow_commands, *sorted(normalize))
    if file is None:
        return _in_memory(pack)
    stamp = [__version__, sys.version, Utterance._fields, str(COLUMNS), sources]
    if "english" in normalize:
        stamp.append(version("whisper-normalizer"))
    stamp = json.loads(json.dumps(stamp))  # as it will be read back
    small = file.with_suffix(".index-small")  # so that ranks need not take turns to read such a one
    with file_lock(file):
        if (corpus := _load(path, file, stamp)) is not None:
            return corpus
        if not (small.exists() and small.read_text() == json.dumps(stamp)):
            return _index(path, file, small, stamp, pack)
    return _in_memory(pack)


def _index(path: str, file: Path, small: Path, stamp: list[Any], pack: Pack) -> Corpus:
    with tempfile.TemporaryFile(dir=file.parent) as blob_file:
        try:
            corpus = pack(blob_file)
        except OSError as error:
            raise UserError(
                f"{file.parent}: cannot write the index of {path} here ({error.strerror}). "
                "Make room, or set ASRKIT_CACHE to another folder."
            ) from error
        if len(corpus) < FEWEST_ROWS_TO_INDEX:
            write_text(small, json.dumps(stamp))
            return replace(corpus, blob=blob_file.read())
        _store(corpus, blob_file, file, stamp)
    evict_unused(file, DAYS_KEPT)
    log.info("Indexed %s (%s utterances) in %s", path, f"{len(corpus):,}", file.parent)
    return replace(corpus, blob=_FileBlob(file))


def open_input(path: str | Path, *, allow_commands: bool = False) -> Corpus:
    """Open something to transcribe: DATA, an audio file or a folder of audio.

    Transcripts may be absent, and bad audio is left to be reported when it is read.
    """
    return _in_memory(partial(_pack, str(path), strict=False, allow_commands=allow_commands))


def _in_memory(pack: Pack) -> Corpus:
    with io.BytesIO() as in_memory:
        corpus = pack(in_memory)
        return replace(corpus, blob=in_memory.read())


def _pack(
    path: str,
    blob_file: IO[bytes],
    *,
    strict: bool,
    allow_commands: bool,
    normalize: Sequence[Name] = (),
) -> Corpus:
    digest = partial(_normalized_block, normalize) if normalize else Block
    blocks = scan_in_blocks(path, digest, strict=strict, allow_commands=allow_commands)
    with tqdm(desc=f"Reading {path}", unit=" rows", delay=3, leave=False, disable=None) as bar:
        corpus = Corpus.join(path, _refuse_problems(blocks, bar), blob_file)
    if not len(corpus):
        wanted = "utterances" if strict else "audio files or utterances"
        raise UserError(f"{path}: there are no {wanted} in it. Check the path.")
    blob_file.seek(0)
    return corpus


def _normalized_block(names: Sequence[Name], items: Items) -> Block:
    return Block(
        item._replace(text=normalize_target(item.text, names))
        if isinstance(item, Utterance)
        else item
        for item in items
    )


def _refuse_problems(blocks: Iterator[Block], bar: tqdm) -> Iterator[Block]:
    for block in blocks:
        if not block.problems:
            bar.update(len(block))
            yield block
            continue
        item, *problems = block.problems
        later = chain(problems, (problem for other in blocks for problem in other.problems))
        more = len(list(islice(later, _MOST_FAULTS_COUNTED)))
        count = f"{more:,}{' or more' * (more == _MOST_FAULTS_COUNTED)}"
        others = f" Other faults follow ({count}): `asrkit check` lists them all."
        raise UserError(f"{item}{others if more else ''}")


def _describe_sources(path: str) -> list[tuple[str, int, int, int]]:
    """The time of the last change too, which `cp -p` and `touch -d` cannot set back."""
    described = []
    for file in source_files(path):
        with suppress(OSError):
            status = file.stat()
            described.append((str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return described


def _store(corpus: Corpus, blob_file: IO[bytes], file: Path, stamp: list[Any]) -> None:
    footer = {
        "stamp": stamp,
        "rows": len(corpus),
        "fingerprint": corpus.fingerprint,
        "alphabet_rows": corpus.alphabet_rows,
    }
    with atomic_write(file) as index:
        shutil.copyfileobj(blob_file, index)
        index.write(corpus.columns.data)
        length = index.write(json.dumps(footer).encode())
        index.write(length.to_bytes(_FOOTER_LENGTH_BYTES))


def _load(path: str, file: Path, stamp: list[Any]) -> Corpus | None:
    """None if there is no index, or it is out of date or damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError), file.open("rb") as index:
        footer_end = index.seek(-_FOOTER_LENGTH_BYTES, os.SEEK_END)
        footer_start = index.seek(footer_end - int.from_bytes(index.read()) % 2**32)
        footer = json.loads(index.read(footer_end - footer_start))
        if footer["stamp"] != stamp:
            return None
        blob_end = index.seek(footer_start - footer["rows"] * COLUMNS.itemsize)
        columns = np.fromfile(index, COLUMNS, footer["rows"])
        if columns["end"][-1] == blob_end:
            file.touch()
            blob = _FileBlob(file)
            return Corpus(path, columns, blob, footer["fingerprint"], footer["alphabet_rows"])
    return None


class _FileBlob:
    """Read by position, not mapped, so that the rows already used do not stay in memory."""

    def __init__(self, file: Path) -> None:
        self.file = file
        # Held open, so that it outlives a rebuild of the index by another run.
        self.descriptor = os.open(file, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def __getitem__(self, span: slice) -> bytes:
        return os.pread(self.descriptor, span.stop - span.start, span.start)

    def __reduce__(self) -> tuple[Any, ...]:  # for workers that are spawned, not forked
        return type(self), (self.file,)
